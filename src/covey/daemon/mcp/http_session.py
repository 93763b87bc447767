"""An agent connected over HTTP: its seat, its idle timeout and the delivery of mail in its responses."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types import RequestId
from starlette import types as asgi
from starlette.requests import Request

from covey.concurrency.notifier import Notifier, compute_deadline, get_loop_time
from covey.config.endpoint import MAX_LINE_BYTES
from covey.daemon.mcp.recent_mail import RecentMail
from covey.daemon.mcp.sdk_server import SdkServer
from covey.errors import CoveyError
from covey.git.checkout import Checkout
from covey.node.agents.seats import Attachment
from covey.protocol.ops import Actor
from covey.tools.call_context import Caller
from covey.tools.mail import acknowledge_messages, restore_unread_messages
from covey.tools.registry import OperationRegistry

RECONNECT_TIMEOUT_SECONDS = 30
"""A live client whose event stream has dropped opens another within this time."""


class RpcEnvelope(msgspec.Struct):
    """The fields of a JSON-RPC message that seat assignment needs. The SDK validates the rest."""

    method: str = ""
    id: RequestId | None = None
    params: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)

    @classmethod
    def from_bytes(cls, body: bytes) -> RpcEnvelope:
        try:
            return msgspec.json.decode(body, type=cls)
        except ValueError, msgspec.DecodeError, RecursionError:
            return cls()


class _Cancellation(msgspec.Struct, rename="camel"):
    request_id: RequestId


class HttpAgent:
    """One agent's seat and MCP sessions. The seat is detached when its sessions end or time out."""

    def __init__(
        self,
        operations: OperationRegistry,
        requested_seat: str,
        seat: str,
        working_directory: str,
        checkout: Checkout | None,
    ) -> None:
        """`requested_seat` is the name in the agent's URL, or "" if there is none."""
        node = operations.node
        seat = node.agents.seats.attach_seat(seat, Attachment(working_directory=working_directory)).name
        self.caller = Caller(
            actor=Actor(node.id, seat), working_directory=working_directory, checkout=checkout
        )
        self.requested_seat = requested_seat
        self.requested_directory = working_directory
        self.sessions: set[str] = set()
        self.is_detached = False
        self._node = node
        self._server = SdkServer(operations, lambda: self.caller, self._track_mail)
        self._transport = StreamableHTTPSessionManager(
            self._server.server,
            json_response=True,
            max_request_body_size=MAX_LINE_BYTES,
            json_cancel_on_disconnect=True,
        )
        self._ready = asyncio.Event()
        self._open_exchanges: list[_Exchange] = []
        self._idle_deadline = compute_deadline(node.settings.lease_idle_seconds)
        self._deadline_changed = Notifier()
        self._has_been_served = False
        self._recent_mail = RecentMail(node, lambda: self.caller)

    @property
    def is_busy(self) -> bool:
        return any(not exchange.disconnected.is_set() for exchange in self._open_exchanges)

    async def run_until_detached(self) -> None:
        """Run the transport until the agent detaches. If the node stops first, the seat stays available to
        resume.
        """
        with contextlib.closing(self._server):
            async with self._transport.run():
                self._ready.set()
                while not self.is_detached and (self.is_busy or get_loop_time() < self._idle_deadline):
                    await self._deadline_changed.wait(
                        max(self._idle_deadline, compute_deadline(1 if self.is_busy else 0))
                    )
                self._detach_seat()

    async def handle_request(
        self, request: Request, body: bytes, message: RpcEnvelope, send: asgi.Send
    ) -> None:
        exchange = _Exchange(request, body, message.id, send)
        if message.method == "initialize":
            exchange.on_session = self.sessions.add
        self._open_exchanges.append(exchange)
        self._idle_deadline = compute_deadline(self._node.settings.lease_idle_seconds)
        if message.method == "notifications/cancelled":
            self._on_cancelled(message)
        disconnect_task = asyncio.create_task(exchange.watch_for_disconnect())
        try:
            await self._ready.wait()
            await self._transport.handle_request(request.scope, exchange.receive, exchange.send)
        finally:
            disconnect_task.cancel()
            self._open_exchanges.remove(exchange)
            if exchange.mail:
                settle_mail = acknowledge_messages if exchange.was_delivered else restore_unread_messages
                with contextlib.suppress(CoveyError):
                    settle_mail(self._node, self.caller, exchange.mail)
            self._finish_exchange(request, exchange)

    def _finish_exchange(self, request: Request, exchange: _Exchange) -> None:
        succeeded = 200 <= exchange.status < 300
        self._has_been_served |= succeeded
        if (request.method == "DELETE" and succeeded) or (exchange.status == 404 and exchange.session):
            self.sessions.discard(exchange.session)
            if not self.sessions:
                self._detach_seat()
        elif not (self._has_been_served or self._open_exchanges):
            self._detach_seat()
        idle_timeout = self._node.settings.lease_idle_seconds
        if request.method == "GET" and succeeded:
            self._idle_deadline = compute_deadline(min(idle_timeout, RECONNECT_TIMEOUT_SECONDS))
            self._deadline_changed.notify_all()
        elif exchange.was_delivered:
            self._idle_deadline = compute_deadline(idle_timeout)

    def _detach_seat(self) -> None:
        if not self.is_detached:
            self.is_detached = True
            self._deadline_changed.notify_all()
            with contextlib.suppress(CoveyError):
                self._node.agents.seats.detach_seat(self.caller.seat)

    def _track_mail(self, request_id: RequestId, seqs: list[int]) -> None:
        exchanges = [
            exchange for exchange in self._open_exchanges if exchange.id == request_id and not exchange.mail
        ]
        if not exchanges:
            restore_unread_messages(self._node, self.caller, seqs)
            return
        exchanges[0].mail = seqs
        self._recent_mail.record_result(request_id, seqs)

    def _on_cancelled(self, message: RpcEnvelope) -> None:
        with contextlib.suppress(msgspec.DecodeError):
            cancellation = msgspec.json.decode(message.params, type=_Cancellation)
            self._recent_mail.restore_cancelled(cancellation.request_id)


class _Exchange:
    """One request and its response, as the SDK receives and sends them."""

    def __init__(self, request: Request, body: bytes, request_id: RequestId | None, send: asgi.Send) -> None:
        self.id = request_id
        self.session = request.headers.get("mcp-session-id", "")
        self.on_session: Callable[[str], None] | None = None
        """Called with a new session's ID before the client receives it."""
        self.status = 0
        self.mail: list[int] = []
        self.disconnected = asyncio.Event()
        self.was_delivered = False
        self._body: bytes | None = body
        self._receive = request.receive
        self._send = send

    async def watch_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.disconnected.set()

    async def receive(self) -> asgi.Message:
        body, self._body = self._body, None
        if body is not None:
            return {"type": "http.request", "body": body}
        await self.disconnected.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: asgi.Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            session = dict(message.get("headers", ())).get(b"mcp-session-id")
            if self.on_session and session and self.status == 200:
                self.on_session(session.decode())
        elif not message.get("more_body"):
            self.was_delivered = self.status == 200 and not self.disconnected.is_set()
        await self._send(message)
