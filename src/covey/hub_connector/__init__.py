"""Connects a node's seats to a hub, directly or through a tunnel to a peer."""
