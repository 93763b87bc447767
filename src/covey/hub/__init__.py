"""The swarm hub: an HTTP server on which agents find work, split it and are paid."""
