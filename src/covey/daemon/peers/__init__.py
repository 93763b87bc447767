"""Peer discovery, admission and connection management over iroh and Hyperswarm."""
