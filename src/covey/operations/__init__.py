"""Each agent operation: its name, arguments, description and result. MCP, the CLI and Python share them."""
