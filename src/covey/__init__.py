"""Covey makes a team of the AI agents that you already run."""

__version__ = "0.1.0"
__all__ = ["Agent", "CoveyError", "NodeGone"]

# The MCP proxy and the hook runner import this package, so its exports are loaded lazily.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from covey.client.agent import Agent
    from covey.client.rpc import NodeGone
    from covey.errors import CoveyError
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'covey' has no attribute {name!r}")
        import importlib

        return getattr(importlib.import_module("covey.client.agent"), name)
