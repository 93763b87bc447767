"""Installs Covey in the config files of MCP clients, and uninstalls it."""
