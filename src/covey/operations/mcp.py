"""What Covey tells an MCP client about itself. The node and the MCP proxy both answer from this module."""

import functools
from typing import Any

from covey import __version__
from covey.operations.arguments import build_input_schema
from covey.operations.base import Operation
from covey.operations.table import INSTRUCTIONS, OPERATIONS

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
"""The protocol versions whose sessions start with `initialize`, oldest first."""
STATELESS_VERSIONS = ("2026-07-28",)
"""The protocol versions in which each request names its version."""
SERVER_INFO = {"name": "covey", "version": __version__}

JsonObject = dict[str, Any]


def build_initialize_result(requested_version: str) -> JsonObject:
    """Return the result of `initialize`, in `requested_version` if it is supported."""
    is_supported = requested_version in HANDSHAKE_VERSIONS
    return {
        "protocolVersion": requested_version if is_supported else HANDSHAKE_VERSIONS[-1],
        "capabilities": {
            "resources": {"listChanged": False, "subscribe": True},
            "tools": {"listChanged": True},
        },
        "serverInfo": SERVER_INFO,
        "instructions": INSTRUCTIONS,
    }


def build_discovery_result() -> JsonObject:
    return {
        "supportedVersions": STATELESS_VERSIONS,
        "capabilities": {
            "resources": {"listChanged": True, "subscribe": True},
            "tools": {"listChanged": True},
        },
        "instructions": INSTRUCTIONS,
    }


@functools.cache
def build_tool_list(*optional: type[Operation[Any]]) -> list[JsonObject]:
    """Return the definitions of the standard tools, followed by those of `optional`."""
    return [
        {
            "name": operation.get_name(),
            "description": operation.get_description(),
            "inputSchema": build_input_schema(operation),
        }
        for operation in (*OPERATIONS.values(), *optional)
    ]
