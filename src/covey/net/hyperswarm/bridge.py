"""The Node.js child process that runs Hyperswarm for a node."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Protocol, cast

import msgspec

from covey.net.hyperswarm.messages import (
    EXIT_NOT_INSTALLED,
    HEADER,
    MessageKind,
    OpenedMessage,
    PolicyMessage,
    StartMessage,
    encode_message,
)
from covey.net.hyperswarm.stream import HyperswarmStream

_SCRIPT_PATH = Path(__file__).with_name("bridge.cjs")


class NotInstalledError(OSError):
    """Node.js cannot resolve the `hyperswarm` package."""


class BridgeListener(Protocol):
    """Receives the events of a `Bridge`."""

    def on_stream(self, stream: HyperswarmStream) -> None: ...

    def on_found(self, keys: list[str]) -> None:
        """A lookup has ended. These keys are announced under the discovery key."""

    def on_refused(self, key: str) -> None: ...

    def on_online(self, is_online: bool) -> None: ...


class Bridge:
    """Sends commands to the bridge process and demultiplexes its output into streams and events."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._stdin = cast(asyncio.StreamWriter, process.stdin)
        self._stdout = cast(asyncio.StreamReader, process.stdout)
        self._streams: dict[int, HyperswarmStream] = {}
        self._policy: PolicyMessage | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def start_process(
        cls, start_message: StartMessage, modules_directory: str
    ) -> AsyncIterator[Bridge]:
        """Run the bridge for the duration of the context. `modules_directory` is searched after NODE_PATH.

        `start_message` holds the private key, so it is sent by pipe, where `ps` cannot show it.
        """
        search_path = os.pathsep.join(filter(None, [os.environ.get("NODE_PATH"), modules_directory]))
        bridge = cls(
            await asyncio.create_subprocess_exec(
                shutil.which("node") or "node",
                str(_SCRIPT_PATH),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=os.environ | {"NODE_PATH": search_path},
            )
        )
        try:
            bridge._send_message(encode_message(MessageKind.START, value=start_message))
            yield bridge
        finally:
            await bridge._stop_process()

    def set_policy(self, policy: PolicyMessage) -> None:
        if policy != self._policy:
            self._policy = policy
            self._send_message(encode_message(MessageKind.POLICY, value=policy))

    def dial(self, key: str) -> None:
        """Dial `key` once, unless it is connected or being dialed. Success is reported as a new stream."""
        self._send_message(encode_message(MessageKind.DIAL, value=key))

    def start_lookup(self) -> None:
        self._send_message(encode_message(MessageKind.LOOK_UP))

    async def dispatch_events(self, listener: BridgeListener) -> None:
        """Pass events to `listener` until the process exits, then raise `NotInstalledError` or
        `ConnectionError`.
        """
        error_message = ""
        try:
            with contextlib.suppress(asyncio.IncompleteReadError):
                while True:
                    kind, stream_id, size = HEADER.unpack(await self._stdout.readexactly(HEADER.size))
                    if kind > MessageKind.CLOSE:
                        raise ConnectionError("something else in Node.js writes to its standard output")
                    body = await self._stdout.readexactly(size)
                    if kind == MessageKind.FAULT:
                        error_message = msgspec.json.decode(body)
                    else:
                        self._dispatch_message(kind, stream_id, body, listener)
        finally:
            while self._streams:
                self._streams.popitem()[1].feed_eof()
        if (status := await self._process.wait()) == EXIT_NOT_INSTALLED:
            raise NotInstalledError("Node.js cannot find the hyperswarm package")
        raise ConnectionError(error_message or f"Node.js ended with status {status}")

    def _dispatch_message(self, kind: int, stream_id: int, body: bytes, listener: BridgeListener) -> None:
        match kind:
            case MessageKind.DATA:
                self._streams[stream_id].feed_message(body)
            case MessageKind.CREDIT if stream_id in self._streams:
                self._streams[stream_id].add_credit(int(body))
            case MessageKind.CLOSE:
                self._streams.pop(stream_id).feed_eof()
            case MessageKind.OPENED:
                stream = HyperswarmStream(
                    stream_id, msgspec.json.decode(body, type=OpenedMessage), self._send_message
                )
                self._streams[stream_id] = stream
                listener.on_stream(stream)
            case MessageKind.FOUND:
                listener.on_found(msgspec.json.decode(body))
            case MessageKind.REFUSED:
                listener.on_refused(msgspec.json.decode(body))
            case MessageKind.ONLINE:
                listener.on_online(msgspec.json.decode(body))

    def _send_message(self, message: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(message)

    async def _stop_process(self) -> None:
        self._stdin.close()
        try:
            await asyncio.wait_for(self._process.wait(), 1)
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
