"""Seats, the agent registry and message delivery."""
