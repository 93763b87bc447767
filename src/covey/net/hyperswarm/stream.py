"""One Hyperswarm connection. Each has its own flow control, so a slow peer blocks no other."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

from covey.net.hyperswarm.messages import WINDOW_BYTES, MessageKind, OpenedMessage, encode_message


class HyperswarmStream:
    """A message stream to one peer, multiplexed over the bridge's pipes with credit-based flow control."""

    transport = "hyperswarm"

    def __init__(self, stream_id: int, opened: OpenedMessage, send: Callable[[bytes], None]) -> None:
        self.peer_key = opened.key
        self.dialled = opened.dialled
        self._stream_id = stream_id
        self._send = send
        self._messages: deque[bytes] = deque()
        self._unread_data = b""
        self._consumed_bytes = 0
        self._credit_bytes = WINDOW_BYTES
        self._is_open = True
        self._readable, self._writable, self._ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def peek(self) -> bytes:
        """Return the next transport message without consuming it."""
        if self._unread_data:
            return self._unread_data
        while self._is_open and not self._messages:
            self._readable.clear()
            await self._readable.wait()
        return self._messages[0] if self._messages else b""

    def unread(self, data: bytes) -> None:
        self._unread_data = data + self._unread_data

    async def read(self) -> bytes:
        if data := self._unread_data:
            self._unread_data = b""
            return data
        if not await self.peek():
            return b""
        self._consumed_bytes += len(message := self._messages.popleft())
        if self._consumed_bytes >= WINDOW_BYTES // 4:
            self._send(encode_message(MessageKind.CREDIT, self._stream_id, self._consumed_bytes))
            self._consumed_bytes = 0
        return message

    async def write(self, frames: list[bytes]) -> None:
        # One message for each frame: P2PA decodes every message alone, and would mangle a split character.
        for frame in frames:
            while self._is_open and self._credit_bytes <= 0:
                self._writable.clear()
                await self._writable.wait()
            if not self._is_open:
                raise ConnectionError("The stream has ended.")
            self._credit_bytes -= len(frame)
            self._send(encode_message(MessageKind.DATA, self._stream_id, frame))

    async def close(self) -> None:
        self._messages.clear()
        if self._is_open:
            self._mark_closed()
            self._send(encode_message(MessageKind.CLOSE, self._stream_id))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), 1)

    def feed_message(self, message: bytes) -> None:
        if self._is_open:
            self._messages.append(message)
            self._readable.set()

    def add_credit(self, size: int) -> None:
        self._credit_bytes += size
        self._writable.set()

    def feed_eof(self) -> None:
        self._mark_closed()
        self._ended.set()

    def _mark_closed(self) -> None:
        self._is_open = False
        self._readable.set()
        self._writable.set()
