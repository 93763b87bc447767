"""Gives each Codex conversation its own seat, although one Codex process runs them all."""

import msgspec

from covey.protocol.canonical_json import encode_compact

_METHOD_NOT_FOUND = -32601


class _Meta(msgspec.Struct, rename="camel"):
    thread_id: str = ""


class _Parameters(msgspec.Struct):
    meta: _Meta = msgspec.field(name="_meta", default_factory=_Meta)


class _Request(msgspec.Struct):
    id: int | str | None = None
    method: str = ""
    params: _Parameters = msgspec.field(default_factory=_Parameters)


def extract_thread_id(line: bytes) -> str:
    """Return the conversation ID in the tool call `line`, or "". Codex passes the same ID to its hooks."""
    return _parse_request(line).params.meta.thread_id[:128] if b'"threadId"' in line else ""


def build_discovery_rejection(line: bytes) -> bytes:
    """Return an error response if `line` is Codex's `server/discover` request, otherwise b"".

    Codex shares one connection among conversations, which would put them all in one seat, unless the server
    supports only the older `initialize` handshake.
    """
    if (
        b'"codex/connection-lease"' not in line
        or (request := _parse_request(line)).method != "server/discover"
    ):
        return b""
    error = {"code": _METHOD_NOT_FOUND, "message": "Method not found"}
    return encode_compact({"jsonrpc": "2.0", "id": request.id, "error": error}) + b"\n"


def _parse_request(line: bytes) -> _Request:
    try:
        return msgspec.json.decode(line, type=_Request)
    except ValueError, RecursionError, msgspec.DecodeError:
        return _Request()
