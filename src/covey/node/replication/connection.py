"""A peer's stream and its send queue. Queued data is sent only after the store has committed."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import Protocol

from covey.node.storage.database import Store, StoreError
from covey.protocol.frames import ByeFrame, Frame, encode_frame, encode_op_frame
from covey.protocol.snapshots import split_into_batches

OPS_FRAME_BYTES = 64 * 1024
"""Small enough that merging one frame does not delay the receiver's agents."""

_BURST_GAP_SECONDS = 0.002
_COALESCE_SECONDS = 0.005
_HIGH_WATER_BYTES = 512 * 1024
_MAX_QUEUED_BYTES = 16 * 1024 * 1024


class Stream(Protocol):
    """An ordered byte stream whose transport has proved the peer's key."""

    peer_key: str
    dialled: bool
    transport: str

    async def read(self) -> bytes:
        """The next bytes, or none once the stream has ended."""

    def unread(self, data: bytes) -> None:
        """Make the next `read` return `data`, unless it is empty."""

    async def write(self, frames: list[bytes]) -> None:
        """Raises OSError if the stream has ended."""

    async def close(self) -> None:
        """Briefly let what was written arrive, then end the stream. A pending `read` returns."""


class Connection:
    """Buffers the frames for one stream, coalescing ops and applying backpressure."""

    def __init__(self, stream: Stream, store: Store, now: int) -> None:
        self.stream = stream
        self.peer_key = stream.peer_key
        self.opened_at = now
        self.close_reason: str | None = None
        self.on_drained: Callable[[], None] | None = None
        self.bytes_sent = self.bytes_received = self.ops_received = 0
        self._store = store
        self._lines: list[bytes] = []
        self._ops: list[bytes] = []
        self._queued_bytes = 0
        self._bulk_lines: deque[bytes] = deque()
        self._bulk_bytes = 0
        self._has_work = asyncio.Event()
        self._has_frame = asyncio.Event()
        self._last_op_at = -math.inf
        self._in_burst = False
        self._deadline: asyncio.Timeout | None = None

    @property
    def has_capacity(self) -> bool:
        """Whether the queue is below its high-water mark. Catch-up and mail pause while this is false."""
        return self._queued_bytes < _HIGH_WATER_BYTES and self.close_reason is None

    def send_frame(self, frame: Frame) -> None:
        self.send_line(encode_frame(frame))

    def send_line(self, line: bytes) -> None:
        if self._reserve_bytes(len(line)):
            self._frame_ops()
            self._lines.append(line)
            self._has_frame.set()

    def send_bulk_frame(self, frame: Frame) -> None:
        """Queue `frame` behind all other frames, even later ones. It does not affect `has_capacity`."""
        if self._bulk_bytes > _MAX_QUEUED_BYTES:
            self.close("slow-consumer")
        if self.close_reason is None:
            self._bulk_lines.append(line := encode_frame(frame))
            self._bulk_bytes += len(line)
            self._has_work.set()

    def send_op(self, body: bytes) -> None:
        """Queue an op for a Covey peer. Consecutive ops share a frame."""
        if self._reserve_bytes(len(body)):
            now = asyncio.get_running_loop().time()
            if not self._ops:
                self._in_burst = now - self._last_op_at < _BURST_GAP_SECONDS
            self._last_op_at = now
            self._ops.append(body)

    def close(self, reason: str, *, bye: ByeFrame | None = None) -> None:
        """End the connection. Without a `bye`, what is still queued is dropped."""
        if self.close_reason is not None:
            return
        self.close_reason = reason
        self._bulk_lines.clear()
        self._frame_ops()
        self._lines = [*self._lines, encode_frame(bye)] if bye else []
        self._has_work.set()
        self._has_frame.set()
        if self._deadline is not None:
            self._deadline.reschedule(asyncio.get_running_loop().time() + (1 if bye else 0))

    def clear_queue(self) -> None:
        self._lines, self._ops = [], []

    async def write_until_closed(self) -> None:
        try:
            async with asyncio.timeout(1 if self.close_reason else None) as self._deadline:
                while self.close_reason is None or self._lines:
                    await self._has_work.wait()
                    await self._coalesce_burst()
                    await self._write_queue()
        except OSError, StoreError:
            self.close_reason = self.close_reason or "disconnected"
        finally:
            self._deadline = None
            await self.stream.close()

    async def _coalesce_burst(self) -> None:
        """Delay briefly during a burst, so that several ops share a packet and the peer's commit."""
        loop = asyncio.get_running_loop()
        if self._in_burst and self._ops and not self._lines and self.has_capacity:
            self._has_frame.clear()
            timer = loop.call_later(_COALESCE_SECONDS, self._has_frame.set)
            await self._has_frame.wait()
            timer.cancel()

    async def _write_queue(self) -> None:
        self._has_work.clear()
        self._frame_ops()
        lines, self._lines, size = self._lines, [], self._queued_bytes
        await self._store.wait_for_commit()
        if self._bulk_lines:
            lines.append(self._bulk_lines.popleft())
            self._bulk_bytes -= len(lines[-1])
        if self._bulk_lines:
            self._has_work.set()
        if lines:
            await self.stream.write(lines)
        self.bytes_sent += sum(map(len, lines))
        self._queued_bytes -= size
        if self.on_drained and self.has_capacity:
            self.on_drained()

    def _reserve_bytes(self, size: int) -> bool:
        # Only responses to a peer that never reads can grow the queue this far.
        if self._queued_bytes > _MAX_QUEUED_BYTES:
            self.close("slow-consumer")
        if self.close_reason is not None:
            return False
        self._queued_bytes += size
        self._has_work.set()
        return True

    def _frame_ops(self) -> None:
        if self._ops:
            self._lines += [
                encode_op_frame("ops", batch) for batch in split_into_batches(self._ops, OPS_FRAME_BYTES)
            ]
            self._ops = []
