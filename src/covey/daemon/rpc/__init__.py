"""The local socket server that serves commands, hooks, the Python API and MCP proxies."""
