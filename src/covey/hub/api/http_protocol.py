"""uvicorn's HTTP/1.1 protocol, with a fix for Upgrade requests, and detection of lost responses.

It overrides private methods, so pyproject.toml pins the minor versions of uvicorn and httptools. uvicorn's
h11 protocol needs no fix, but costs about a fifth more CPU time for each write request.
"""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Any, cast

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from covey.system.sockets import confirm_receipt

CONNECTION_KEY = "covey.connection"
"""The key of a request's `HubHttpProtocol` in its ASGI scope."""

_receipt_checks: set[asyncio.Task[None]] = set()


class HubHttpProtocol(HttpToolsProtocol):
    """Reads the body of a request that has an Upgrade header.

    Java's client and `curl --http2` send that header by default, and httptools then treats the body as
    another protocol.
    """

    _upgrade_offset: int | None = None
    _on_response_lost: Callable[[], Awaitable[None]] | None = None
    _is_closed = False

    def watch_response(self, on_lost: Callable[[], Awaitable[None]]) -> None:
        """Run `on_lost` if the connection ends before the client has read the current request's response."""
        self._on_response_lost = on_lost
        if self._is_closed:
            self._start_receipt_check(on_lost, None)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        # A further request proves that the client has read the last response.
        self._on_response_lost = None
        cast("dict[str, Any]", self.scope)[CONNECTION_KEY] = self

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        if on_lost := self._on_response_lost:
            duplicate = None
            if exc is None and self.cycle.response_complete:
                with contextlib.suppress(OSError):
                    descriptor = self.transport.get_extra_info("socket").fileno()
                    duplicate = socket.socket(fileno=socket.dup(descriptor))
            self._start_receipt_check(on_lost, duplicate)
        super().connection_lost(exc)

    def _start_receipt_check(
        self, on_lost: Callable[[], Awaitable[None]], connection: socket.socket | None
    ) -> None:
        async def check_receipt() -> None:
            if connection is None or not await confirm_receipt(connection):
                await on_lost()

        _receipt_checks.add(task := self.loop.create_task(check_receipt()))
        task.add_done_callback(_receipt_checks.discard)
        if connection:
            # The task may be cancelled before it starts.
            task.add_done_callback(lambda _: connection.close())

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        while self._upgrade_offset is not None:
            data, self._upgrade_offset = (
                self._build_head_without_upgrade() + data[self._upgrade_offset :],
                None,
            )
            self.parser = HttpRequestParser(self)
            super().data_received(data)

    def _should_upgrade(self) -> bool:
        return self.parser.get_method() != b"CONNECT"

    def handle_websocket_upgrade(self) -> None:
        (self._upgrade_offset,) = cast("HttpParserUpgrade", sys.exception()).args

    def _build_head_without_upgrade(self) -> bytes:
        request_line = b"%s %s HTTP/%s" % (
            self.parser.get_method(),
            self.url,
            self.scope["http_version"].encode(),
        )
        header_lines = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([request_line, *header_lines, b"", b""])
