"""Clients of the node's local socket: the Python API, the MCP proxy and the hook runner."""
