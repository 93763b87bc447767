"""QUIC streams between Ed25519 keys, using iroh."""

import asyncio
import contextlib
import ctypes
import importlib
from collections.abc import Callable, Iterable
from typing import Any

from covey.net.addresses import filter_direct_addresses, is_loopback

# Imported dynamically because its type stubs are incomplete.
iroh: Any = importlib.import_module("iroh")

ALPN = b"covey/1"

_READ_CHUNK_BYTES = 64 * 1024
_HANDSHAKE_TIMEOUT_SECONDS = 10


def _write_in_one_copy(builder: Any, value: bytes) -> None:
    with builder._reserve(len(value)):
        ctypes.memmove(
            ctypes.addressof(builder.rbuf.data.contents) + builder.rbuf.len, bytes(value), len(value)
        )


# The bindings copy outgoing bytes one at a time in Python. This is private, hence the exact version pin.
iroh.iroh_ffi._UniffiRustBufferBuilder.write = _write_in_one_copy


class QuicStream:
    """One bidirectional stream of an iroh connection."""

    def __init__(self, stream: Any) -> None:
        self._incoming, self._outgoing = stream.recv(), stream.send()
        self._unread_data = b""

    def unread(self, data: bytes) -> None:
        self._unread_data = data + self._unread_data

    async def read(self) -> bytes:
        """iroh loses the bytes of a cancelled read, so a stream must be closed after one."""
        if data := self._unread_data:
            self._unread_data = b""
            return data
        try:
            return bytes(await self._incoming.read(_READ_CHUNK_BYTES))
        except iroh.IrohError:
            return b""

    async def write(self, frames: list[bytes]) -> None:
        try:
            await self._outgoing.write_all(b"".join(frames))
        except iroh.IrohError as error:
            raise ConnectionError(error.message()) from None

    async def close(self) -> None:
        """Close the stream but not its connection. Data already written is still delivered."""
        for close_half in (self._outgoing.finish, lambda: self._incoming.stop(0)):
            with contextlib.suppress(iroh.IrohError, TimeoutError):
                async with asyncio.timeout(0.5):
                    await close_half()


class IrohStream(QuicStream):
    """A connection's first stream. It carries replication, and closing it closes the connection."""

    transport = "iroh"

    def __init__(self, connection: Any, stream: Any, *, dialled: bool) -> None:
        super().__init__(stream)
        self.peer_key: str = connection.remote_id().to_bytes().hex()
        self.dialled = dialled
        self._connection = connection

    @property
    def peer_addresses(self) -> list[str]:
        return filter_direct_addresses(path.remote_addr for path in self._connection.paths())

    async def open_stream(self) -> QuicStream:
        try:
            return QuicStream(await self._connection.open_bi())
        except iroh.IrohError as error:
            raise ConnectionError(error.message()) from None

    async def accept_stream(self) -> QuicStream | None:
        """The next stream that the peer opens, or None once the connection has ended."""
        try:
            return QuicStream(await self._connection.accept_bi())
        except iroh.IrohError:
            return None

    async def close(self) -> None:
        # Closing immediately after a write would drop the data.
        with contextlib.suppress(iroh.IrohError, TimeoutError):
            async with asyncio.timeout(0.5):
                await self._outgoing.finish()
                await self._outgoing.stopped()
        self._connection.close(0, b"")


class IrohTransport:
    """A bound iroh endpoint that dials and accepts connections."""

    def __init__(self, endpoint: Any, network: str, relay_url: str) -> None:
        self._endpoint = endpoint
        self._is_local = network == "local"
        self._relay_url = relay_url or None
        self.port = int(endpoint.bound_sockets()[0].rpartition(":")[2])

    @classmethod
    async def bind(cls, seed: bytes, port: int, *, network: str, relay_url: str = "") -> IrohTransport:
        """Listen on `port`, or on an ephemeral port if it is in use."""
        error_message = ""
        relay_url = "" if network == "local" else relay_url
        v4, v6 = ("127.0.0.1", "[::1]") if network == "local" else ("0.0.0.0", "[::]")
        # An address family that is not specified is bound on every interface, so omit IPv6 only as a last
        # resort.
        with_v6 = [[f"{v4}:{port_number}", f"{v6}:{port_number}"] for port_number in (port, 0)]
        for sockets in [*with_v6, [f"{v4}:{port}"], [f"{v4}:0"]]:
            try:
                builder = iroh.EndpointBuilder()
                if network == "internet":
                    builder.apply_n0()
                else:
                    builder.apply_minimal()
                    builder.relay_mode(iroh.RelayMode.disabled())
                if relay_url:
                    builder.relay_mode(iroh.RelayMode.custom_from_urls([relay_url]))
                builder.secret_key(seed)
                builder.alpns([ALPN])
                for socket in sockets:
                    builder.bind_addr(socket)
                return cls(await builder.bind(), network, relay_url)
            except iroh.IrohError as error:
                error_message = error.message()
        raise OSError(f"iroh could not start: {error_message}")

    def get_reachability(self) -> object:
        """Return a value that changes when iroh finds another public address or relay, as after an outage."""
        endpoint_address = self._endpoint.addr()
        return endpoint_address.relay_url(), sorted(endpoint_address.direct_addresses())

    async def dial(self, peer_key: str, addresses: Iterable[str]) -> IrohStream:
        allowed = [
            address
            for address in filter_direct_addresses(addresses)
            if is_loopback(address) or not self._is_local
        ]
        try:
            peer = iroh.EndpointId.from_bytes(bytes.fromhex(peer_key))
            target = iroh.EndpointAddr(peer, self._relay_url, allowed)
            connection = await self._endpoint.connect(target, ALPN)
            return IrohStream(connection, await connection.open_bi(), dialled=True)
        except iroh.IrohError as error:
            raise ConnectionError(error.message()) from None

    async def accept_forever(
        self, should_accept: Callable[[str], bool], on_stream: Callable[[IrohStream], object]
    ) -> None:
        async with asyncio.TaskGroup() as handshakes:
            while incoming := await self._endpoint.accept_next():
                handshakes.create_task(self._accept_connection(incoming, should_accept, on_stream))

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._endpoint.close(), 0.25)

    async def _accept_connection(
        self, incoming: Any, should_accept: Callable[[str], bool], on_stream: Callable[[IrohStream], object]
    ) -> None:
        with contextlib.suppress(iroh.IrohError, TimeoutError):
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_SECONDS):
                connection = await (await incoming.accept()).connect()
                if should_accept(connection.remote_id().to_bytes().hex()):
                    on_stream(IrohStream(connection, await connection.accept_bi(), dialled=False))
                else:
                    connection.close(1, b"")
