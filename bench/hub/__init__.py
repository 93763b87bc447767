"""The hub's benchmark."""
