"""`covey top`."""
