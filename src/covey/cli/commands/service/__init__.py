"""`covey service`."""
