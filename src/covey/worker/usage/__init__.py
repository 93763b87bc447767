"""Counts the tokens and cost of a worker's attempts, and enforces the limits on them."""
