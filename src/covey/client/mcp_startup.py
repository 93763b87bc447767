"""Answers Codex's first MCP requests while the node is starting.

Codex waits 1 s for a server that is not `required`, and then calls its model without that server's tools.
"""

import json

from covey.config import endpoint
from covey.config.state_directory import StateDirectory
from covey.operations import gdocs, hub
from covey.operations.codex import build_discovery_rejection
from covey.operations.mcp import JsonObject, build_initialize_result, build_tool_list


def build_startup_response(line: bytes, state_directory: StateDirectory) -> bytes | None:
    """Return the response to `line`, b"" if it needs none, or None if only the node can handle it."""
    if rejection := build_discovery_rejection(line):
        return rejection
    try:
        message = json.loads(line)
    except ValueError, RecursionError:
        return None
    match message:
        case {"method": "initialize", "id": request_id, "params": {"protocolVersion": str(version)}}:
            return _encode_result(request_id, build_initialize_result(version))
        case {"method": "notifications/initialized"}:
            return b""
        case {"method": "tools/list", "id": request_id}:
            # Codex may keep its first list for the whole session, so that must have the optional tools too.
            names = endpoint.read_optional_tool_names(state_directory)
            optional_tools = [tool for tool in (*gdocs.TOOLS, *hub.TOOLS) if tool.get_name() in names]
            return _encode_result(request_id, {"tools": build_tool_list(*optional_tools)})
    return None


def _encode_result(request_id: object, result: JsonObject) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "result": result}).encode() + b"\n"
