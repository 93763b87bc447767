"""Transports and discovery, which provide authenticated byte streams."""
