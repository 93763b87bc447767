"""Import of a P2PA directory, and export of a node's data."""
