"""shared_context.md: a human-readable report of the node's state."""
