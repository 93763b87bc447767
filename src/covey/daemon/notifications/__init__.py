"""Decides when to notify a user, and of what."""
