"""The MCP session state that the proxy needs in order to resume on a restarted node."""

import json
import re
from typing import Any

from covey.config.endpoint import MAX_LINE_BYTES

_SETUP_METHODS = ("initialize", "notifications/initialized", "resources/subscribe", "resources/unsubscribe")
_LISTEN_METHOD = "subscriptions/listen"
_REPLAY_ID_PREFIX = "covey-replay"
_ID_PATTERN = re.compile(rb'"id"\s*:\s*(-?\d+|"[^"\\]{0,200}")')

Message = dict[str, Any]


class McpState:
    """The setup messages and pending requests of one MCP session."""

    def __init__(self) -> None:
        self._setup_messages: dict[str, Message] = {}
        self._pending_requests: dict[str | int, Message] = {}

    def record_line(self, from_client: bool, line: bytes) -> None:
        try:
            message = json.loads(line)
            method, request_id = message.get("method"), message.get("id")
            if from_client and method == "notifications/cancelled":
                self._pending_requests.pop(message["params"]["requestId"], None)
            elif from_client and method and request_id is not None:
                self._pending_requests[request_id] = message
            elif from_client and method in _SETUP_METHODS:
                self._setup_messages[method] = message
            elif not from_client and not method:
                request = self._pending_requests.pop(request_id, {})
                if request.get("method") in _SETUP_METHODS and "result" in message:
                    self._setup_messages[request["params"].get("uri") or request["method"]] = request
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            # Not a JSON-RPC message. The node reports the error.
            return

    def build_replay(self) -> list[bytes]:
        """Return the lines that restore this session on a new node."""
        setup_messages = [
            message | {"id": f"{_REPLAY_ID_PREFIX}-{index}"} if "id" in message else message
            for index, message in enumerate(self._setup_messages.values())
        ]
        return [_encode_line(message) for message in [*setup_messages, *self._pending_requests.values()]]

    def is_replay_response(self, line: bytes) -> bool:
        return f'"id":"{_REPLAY_ID_PREFIX}-'.encode() in line[:64]

    def has_pending_call(self) -> bool:
        """Return whether any pending request is not a long poll."""
        return not all(map(_is_long_poll, self._pending_requests.values()))

    def reject_non_idempotent(self, was_stopped: bool) -> list[bytes]:
        """Return error responses for pending calls that may have taken effect and are unsafe to resend."""
        calls = [request for request in self._pending_requests.values() if request["method"] == "tools/call"]
        if not calls:
            return []
        from covey.operations import gdocs, hub, table

        tools = *table.OPERATIONS.values(), *gdocs.TOOLS, *hub.TOOLS
        repeatable = [tool.get_name() for tool in tools if tool.repeatable]
        reason = (
            "The node restarted during this call, which may or may not have taken effect. "
            "Check, with pull_context or list_tasks(mine=true), before you repeat it."
        )
        retryable_calls = [
            call
            for call in calls
            if _get_tool_name(call) in repeatable or (was_stopped and _is_long_poll(call))
        ]
        return [_encode_error(call, reason) for call in calls if call not in retryable_calls]

    def reject_all(self, reason: str) -> list[bytes]:
        return [
            _encode_error(request, reason)
            for request in self._pending_requests.values()
            if request["method"] != _LISTEN_METHOD
        ]


def reject_oversized_line(head: bytes, tail: bytes) -> bytes:
    """Return the error response to an oversized line, of which `head` and `tail` are the two ends."""
    id_match = _ID_PATTERN.search(head[:100]) or _ID_PATTERN.search(tail[-100:])
    reason = f"The call is over {MAX_LINE_BYTES // 2**20} MiB and was not made. Share a file's path instead."
    return _encode_error({"id": id_match and json.loads(id_match[1]), "method": ""}, reason)


def _get_tool_name(request: Message) -> object:
    params = request.get("params")
    return params.get("name") if isinstance(params, dict) else None


def _is_long_poll(request: Message) -> bool:
    if _get_tool_name(request) == "next_task":
        arguments = request["params"].get("arguments")
        return isinstance(arguments, dict) and bool(arguments.get("wait_seconds"))
    if _get_tool_name(request) == "follow_goal":
        arguments = request["params"].get("arguments")
        return isinstance(arguments, dict) and not (arguments.get("accept") or arguments.get("feedback"))
    return request["method"] == _LISTEN_METHOD or _get_tool_name(request) == "await_peer_event"


def _encode_error(request: Message, reason: str) -> bytes:
    if request["method"] == "tools/call":
        result = {"content": [{"type": "text", "text": reason}], "isError": True, "resultType": "complete"}
        return _encode_line({"jsonrpc": "2.0", "id": request["id"], "result": result})
    return _encode_line({"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32603, "message": reason}})


def _encode_line(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"
