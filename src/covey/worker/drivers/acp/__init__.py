"""The driver for agents that implement version 1 of the Agent Client Protocol (ACP)."""
