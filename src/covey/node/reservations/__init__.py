"""File reservations: their index, their lifecycle and the paths that they cover."""
