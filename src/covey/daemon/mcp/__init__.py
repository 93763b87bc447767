"""The node's MCP server and its transports. Only the HTTP transport imports the MCP SDK."""
