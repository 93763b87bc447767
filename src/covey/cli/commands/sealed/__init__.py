"""`covey sealed`."""
