"""MCP over the local socket, for a proxy that serves an agent on stdio."""

from typing import Any

from covey.config import endpoint
from covey.daemon.mcp.dispatcher import SocketDispatcher
from covey.daemon.mcp.jsonrpc import RequestId, RpcMessage
from covey.daemon.mcp.recent_mail import RecentMail
from covey.daemon.mcp.sessions import META_PREFIX, HandshakeSession, StatelessSession
from covey.daemon.rpc.connection import ClientConnection
from covey.node.node import Node
from covey.protocol.canonical_json import encode_compact
from covey.tools.registry import OperationRegistry


async def serve_mcp(operations: OperationRegistry, connection: ClientConnection) -> None:
    """Attach the client on `connection` to a seat and serve MCP until it disconnects."""
    receipts = _MailReceipts(operations.node, connection)
    dispatcher = SocketDispatcher(connection, receipts.pop_trailer, receipts.on_cancelled)
    if (first_request := await dispatcher.peek_first_request()) is None:
        return
    connection.get_caller(_get_client_name(first_request))
    # The first request selects the protocol: the `initialize` handshake, or the later stateless version.
    is_stateless = first_request.method != "initialize" and f"{META_PREFIX}protocolVersion" in _get_meta(
        first_request
    )
    session_type = StatelessSession if is_stateless else HandshakeSession
    await session_type(operations, dispatcher, connection.get_caller, receipts.track_mail).run()


class _MailReceipts:
    """Tracks the results that contain mail, which stays unread until the proxy has forwarded them."""

    def __init__(self, node: Node, connection: ClientConnection) -> None:
        self._unwritten: dict[RequestId, list[int]] = {}
        self._recent_mail = RecentMail(node, connection.get_caller)

    def track_mail(self, request_id: RequestId, seqs: list[int]) -> None:
        self._unwritten[request_id] = seqs
        self._recent_mail.record_result(request_id, seqs)

    def pop_trailer(self, request_id: RequestId) -> bytes:
        seqs = self._unwritten.pop(request_id, None)
        return endpoint.MAIL_LINE_PREFIX + encode_compact(seqs) + b"\n" if seqs else b""

    def on_cancelled(self, request_id: RequestId) -> None:
        self._unwritten.pop(request_id, None)
        self._recent_mail.restore_cancelled(request_id)


def _get_meta(request: RpcMessage) -> dict[str, Any]:
    meta = (request.params or {}).get("_meta")
    return meta if isinstance(meta, dict) else {}


def _get_client_name(first_request: RpcMessage) -> str:
    client = (first_request.params or {}).get("clientInfo") or _get_meta(first_request).get(
        f"{META_PREFIX}clientInfo"
    )
    return str(client.get("name", "")) if isinstance(client, dict) else ""
