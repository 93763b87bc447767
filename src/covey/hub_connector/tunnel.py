"""Tunnels HTTP between this machine and a peer's hub. Each TCP connection maps to one QUIC stream."""

import asyncio
import contextlib
import re
import socket
from collections.abc import Awaitable
from typing import TYPE_CHECKING, cast

import h11

from covey.hubclient.fields import Correction, ErrorBody
from covey.node.node import Node
from covey.protocol.canonical_json import encode_compact

if TYPE_CHECKING:
    from covey.net.iroh_transport import IrohStream, QuicStream

# Each handshake message is one byte, so it cannot be fragmented. The client sends no address: the server has
# only one target.
_HUB_REQUEST, _GRANTED, _REFUSED = b"H", b"+", b"-"
_HANDSHAKE_TIMEOUT_SECONDS = 10
_READ_BYTES = 64 * 1024
_LOCAL_HOST = re.compile(rb"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")


class _TunnelError(Exception):
    """A rejected request, with the HTTP response to send."""

    def __init__(self, status: int, code: str, message: str, hint: str) -> None:
        body = encode_compact(ErrorBody(code, Correction(message, hint)))
        head = f"HTTP/1.1 {status} \r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.response = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


class TunnelClient:
    """A loopback listener that forwards HTTP connections to a peer's hub."""

    def __init__(self, node: Node, peer_key: str, port: int = 0) -> None:
        """Listen on loopback at `port`, or at any free port if that one is in use."""
        try:
            self._listener = socket.create_server(("127.0.0.1", port))
        except OSError:
            self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._node, self._peer_key = node, peer_key
        self._forwarding_tasks: set[asyncio.Task[None]] = set()
        self._server = asyncio.create_task(asyncio.start_server(self._accept_connection, sock=self._listener))

    async def close(self) -> None:
        (await self._server).close()
        for task in self._forwarding_tasks:
            task.cancel()
        await asyncio.gather(*self._forwarding_tasks, return_exceptions=True)

    def _accept_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._forwarding_tasks.add(task := asyncio.create_task(self._forward_connection(reader, writer)))
        task.add_done_callback(self._forwarding_tasks.discard)

    async def _forward_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        parser = h11.Connection(h11.SERVER)
        with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
            try:
                if not isinstance(first_request := await _read_next_event(parser, reader), h11.Request):
                    return
                _check_host_and_origin(first_request)
                stream = await self._open_stream()
                try:
                    await _run_until_first_completes(
                        _forward_requests(first_request, parser, reader, stream),
                        _copy_stream_to_socket(stream, writer),
                    )
                finally:
                    await stream.close()
            except _TunnelError as error:
                writer.write(error.response)
                writer.write_eof()
                # Drain the request, because closing with an unread body would reset the connection.
                async with asyncio.timeout(1):
                    while await reader.read(_READ_BYTES):
                        pass

    async def _open_stream(self) -> QuicStream:
        peers, session = self._node.peers, self._node.replication.peer_manager.sessions.get(self._peer_key)
        if self._peer_key not in peers.paired:
            raise _TunnelError(
                502, "not_paired", "The hub's node is no longer a peer.", "Pair with it again."
            )
        label = peers.paired[self._peer_key].label
        not_linked_error = _TunnelError(
            502,
            "not_linked",
            f"The hub is on {label}, which is not connected over iroh.",
            "See `covey status`.",
        )
        if session is None or session.connection.stream.transport != "iroh":
            raise not_linked_error
        stream, response = None, b""
        try:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_SECONDS):
                stream = await cast("IrohStream", session.connection.stream).open_stream()
                await stream.write([_HUB_REQUEST])
                response = await stream.read()
        except OSError:
            raise not_linked_error from None
        finally:
            if stream and response != _GRANTED:
                await stream.close()
        if response == _REFUSED:
            hint = "Run `covey hub share` there."
            raise _TunnelError(502, "not_shared", f"{label} shares no hub with this node.", hint)
        if response != _GRANTED:
            raise _TunnelError(502, "hub_down", f"The hub on {label} is not running.", "Try again later.")
        return stream


async def serve_tunnel_stream(stream: QuicStream, hub_address: tuple[str, int] | None) -> None:
    """Forward `stream` to `hub_address`, the only address that the peer may reach. If it is None, refuse."""
    try:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_SECONDS):
                if await stream.read() != _HUB_REQUEST or hub_address is None:
                    return await stream.write([_REFUSED])
                reader, writer = await asyncio.open_connection(*hub_address)
            with contextlib.closing(writer):
                await stream.write([_GRANTED])
                await _run_until_first_completes(
                    _copy_stream_to_socket(stream, writer), _copy_socket_to_stream(reader, stream)
                )
    finally:
        await stream.close()


def _check_host_and_origin(request: h11.Request) -> None:
    """Reject cross-origin and DNS-rebinding requests, so that no web page can reach the hub through this
    port.
    """
    host = dict(request.headers).get(b"host", b"").lower()
    if not _LOCAL_HOST.fullmatch(host):
        raise _TunnelError(403, "host_not_allowed", "The tunnel answers only to localhost.", "Use 127.0.0.1.")
    if any(name == b"origin" and value.lower() != b"http://" + host for name, value in request.headers):
        raise _TunnelError(
            403, "origin_not_allowed", "The request came from another site.", "Call it directly."
        )


async def _read_next_event(parser: h11.Connection, reader: asyncio.StreamReader) -> h11.Event:
    while not isinstance(event := parser.next_event(), h11.Event):
        parser.receive_data(await reader.read(_READ_BYTES))
    return event


async def _forward_requests(
    event: h11.Event, parser: h11.Connection, reader: asyncio.StreamReader, stream: QuicStream
) -> None:
    """Validate every request on a connection, and re-encode it so that both ends agree on its framing."""
    while isinstance(event, h11.Request):
        _check_host_and_origin(event)
        encoder = h11.Connection(h11.CLIENT)
        while True:
            if encoded := encoder.send(event):
                await stream.write([encoded])
            if isinstance(event, h11.EndOfMessage):
                break
            event = await _read_next_event(parser, reader)
        # Responses bypass the parser, so it cannot advance to the next request. Start a new one.
        trailing_data, parser = parser.trailing_data[0], h11.Connection(h11.SERVER)
        if trailing_data:
            parser.receive_data(trailing_data)
        event = await _read_next_event(parser, reader)


async def _copy_stream_to_socket(stream: QuicStream, writer: asyncio.StreamWriter) -> None:
    while (chunk := await stream.read()) and not writer.is_closing():
        writer.write(chunk)
        await writer.drain()


async def _copy_socket_to_stream(reader: asyncio.StreamReader, stream: QuicStream) -> None:
    while chunk := await reader.read(_READ_BYTES):
        await stream.write([chunk])


async def _run_until_first_completes(*directions: Awaitable[None]) -> None:
    tasks = [asyncio.ensure_future(direction) for direction in directions]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
