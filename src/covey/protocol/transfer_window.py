"""Sizes the reads of a bulk transfer so that they add little delay to the link's other frames."""

import math

from covey.protocol.frames import MAX_BUNDLE_READ_BYTES

MAX_WINDOW_BYTES = 2 * 1024 * 1024

_MIN_READ_BYTES = 4 * 1024
_MIN_WINDOW_BYTES = 2 * _MIN_READ_BYTES
_TARGET_DELAY_SECONDS = 0.015


class TransferWindow:
    """Delay-based flow control, like LEDBAT's.

    Bytes in flight beyond what the path holds wait in a queue, ahead of any lease or message. That shows as a
    round trip longer than the shortest one, so the window shrinks until the excess is _TARGET_DELAY_SECONDS.
    """

    def __init__(self) -> None:
        self._window_bytes: float = 4 * _MIN_READ_BYTES
        self._pending_bytes = 0
        self._base_seconds = math.inf

    def reserve_read(self, remaining_bytes: int) -> int:
        """Return the length of a read that may start now, or 0 if the window is full."""
        length = min(
            max(int(self._window_bytes) // 4, _MIN_READ_BYTES), MAX_BUNDLE_READ_BYTES, remaining_bytes
        )
        if self._pending_bytes + length > self._window_bytes:
            return 0
        self._pending_bytes += length
        return length

    def release_read(self, length: int) -> None:
        self._pending_bytes -= length

    def record_round_trip(self, length: int, seconds: float) -> None:
        """Adjust the window after a read of `length` bytes was answered in `seconds`."""
        # With the smallest window nothing of ours is queued, so a longer round trip means a longer path.
        is_smallest = self._window_bytes <= _MIN_WINDOW_BYTES and self._pending_bytes <= _MIN_WINDOW_BYTES
        self._base_seconds = seconds if is_smallest else min(self._base_seconds, seconds)
        gain = (self._base_seconds + _TARGET_DELAY_SECONDS) / max(seconds, 1e-6) - 1
        window_bytes = self._window_bytes + length * min(gain, 1)
        self._window_bytes = min(max(window_bytes, _MIN_WINDOW_BYTES), MAX_WINDOW_BYTES)
