"""A node: its storage, agents, tasks, reservations and replication to peers."""
