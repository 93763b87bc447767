"""Schema migrations, applied in order at startup."""
