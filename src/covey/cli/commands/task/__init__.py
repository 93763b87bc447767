"""`covey task`."""
