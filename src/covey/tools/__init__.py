"""The handlers that execute each operation on a node."""
