"""Replication with peers, over streams that a transport has authenticated."""
