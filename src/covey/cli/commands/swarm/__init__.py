"""`covey swarm`."""
