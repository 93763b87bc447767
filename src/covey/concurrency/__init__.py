"""Asynchronous building blocks that several packages share."""
