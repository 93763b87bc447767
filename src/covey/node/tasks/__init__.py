"""Tasks: the backlog, the ready queue, leases and results."""
