"""Exchanges JSON-RPC messages with a client of the local socket."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from covey.daemon.mcp.jsonrpc import (
    INTERNAL_ERROR,
    INVALID_REQUEST,
    PARSE_ERROR,
    RequestId,
    RpcError,
    RpcMessage,
)
from covey.daemon.rpc.connection import ClientConnection
from covey.operations.mcp import JsonObject
from covey.protocol.canonical_json import encode_compact, parse_json

log = logging.getLogger(__name__)

RequestHandler = Callable[[RequestId, RpcMessage], Awaitable[JsonObject]]


class SocketDispatcher:
    """Reads messages from a client connection and runs each request as a task."""

    def __init__(
        self,
        connection: ClientConnection,
        get_trailer: Callable[[RequestId], bytes],
        on_cancelled: Callable[[RequestId], None],
    ) -> None:
        """`get_trailer` returns the bytes that must follow a request's result on the socket."""
        self._connection = connection
        self._get_trailer = get_trailer
        self._on_cancelled = on_cancelled
        self._peeked: RpcMessage | None = None
        self._request_tasks: dict[asyncio.Task[None], RequestId] = {}
        self._response_callbacks: dict[RequestId | None, Callable[[object], None]] = {}

    async def peek_first_request(self) -> RpcMessage | None:
        while (message := await self._read_message()) and message.id is None:
            pass
        self._peeked = message
        return message

    async def run(self, on_request: RequestHandler, on_notification: Callable[[RpcMessage], None]) -> None:
        """Serve the peeked request and those that follow it, until the client disconnects."""
        loop, message = asyncio.get_running_loop(), self._peeked
        try:
            while message is not None:
                if message.id is not None:
                    # An eager start completes `initialize` before any request that is pipelined after it.
                    coroutine = self._handle_request(message.id, message, on_request)
                    if not (task := asyncio.Task(coroutine, loop=loop, eager_start=True)).done():
                        self._request_tasks[task] = message.id
                        task.add_done_callback(self._request_tasks.pop)
                elif message.method == "notifications/cancelled":
                    self._cancel_request((message.params or {}).get("requestId"))
                else:
                    on_notification(message)
                message = await self._read_message()
        finally:
            for task in self._request_tasks:
                task.cancel()
            await asyncio.gather(*self._request_tasks, return_exceptions=True)

    async def send_notification(self, method: str, params: JsonObject | None = None) -> None:
        self._connection.write(_encode_message(method=method, **({"params": params} if params else {})))
        await self._connection.drain()

    def send_request(self, method: str, on_response: Callable[[object], None]) -> None:
        """Send a request to the client. `on_response` receives its result, or None after an error."""
        # A random ID cannot match the response to a request that an earlier node sent in this session.
        request_id = f"covey-{secrets.token_hex(4)}"
        self._response_callbacks[request_id] = on_response
        self._connection.write(_encode_message(id=request_id, method=method))

    async def _read_message(self) -> RpcMessage | None:
        while line := await self._connection.read_line():
            fields = None
            try:
                message = msgspec.convert(fields := parse_json(line), RpcMessage)
            except ValueError, msgspec.ValidationError:
                if line.strip():
                    self._reject_message(fields)
                continue
            if message.method:
                return message
            if on_response := self._response_callbacks.pop(message.id, None):
                on_response(message.result)
        return None

    async def _handle_request(
        self, request_id: RequestId, request: RpcMessage, on_request: RequestHandler
    ) -> None:
        try:
            result = await on_request(request_id, request)
        except RpcError as error:
            self._write_error(request_id, error)
        except Exception:
            log.exception("%r failed", request.method, extra={"action": "answer"})
            self._write_error(request_id, RpcError(INTERNAL_ERROR, "Internal server error"))
        else:
            self._connection.write(
                _encode_message(id=request_id, result=result) + self._get_trailer(request_id)
            )
        await self._connection.drain()

    def _cancel_request(self, cancelled_id: object) -> None:
        if isinstance(cancelled_id, int | str):
            for task, request_id in list(self._request_tasks.items()):
                if request_id == cancelled_id:
                    task.cancel()
            self._on_cancelled(cancelled_id)

    def _reject_message(self, fields: Any) -> None:
        code, reason = (PARSE_ERROR, "Not JSON") if fields is None else (INVALID_REQUEST, "Not JSON-RPC")
        request_id = fields.get("id") if isinstance(fields, dict) else None
        self._write_error(request_id if type(request_id) in (int, str) else None, RpcError(code, reason))

    def _write_error(self, request_id: RequestId | None, error: RpcError) -> None:
        self._connection.write(_encode_message(id=request_id, error=error.to_json()))


def _encode_message(**fields: object) -> bytes:
    return encode_compact({"jsonrpc": "2.0", **fields}) + b"\n"
