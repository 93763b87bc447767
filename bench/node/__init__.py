"""Benchmarks of the node, through MCP stdio. See docs/internals/benchmarks.md."""
