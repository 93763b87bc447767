"""A clock that stops while the machine sleeps, and that ignores changes to the system clock."""

from collections.abc import Callable

from covey.protocol.hlc import SECOND_MS

MIN_JUMP_MS = 15 * SECOND_MS
"""The node reads the clock every second, so a larger difference between two readings is a jump."""


class UptimeClock:
    """Measures the time for which the node has been running, from readings of the wall clock `now`.

    Sleep, a suspended process and a clock that is set forward all appear as a forward jump. The system's
    monotonic clock is no substitute: on Windows it includes sleep.
    """

    def __init__(self, now: Callable[[], int]) -> None:
        self.on_jump: list[Callable[[int], None]] = []
        """Called with the size of each jump in milliseconds, which is negative if the clock was set back."""
        self._now = now
        self._last_reading = now()
        self._uptime_ms = 0
        self._unreported_jumps: list[int] = []

    def get_uptime_ms(self) -> int:
        reading = self._now()
        elapsed_ms, self._last_reading = reading - self._last_reading, reading
        if abs(elapsed_ms) >= MIN_JUMP_MS:
            self._unreported_jumps.append(elapsed_ms)
        else:
            self._uptime_ms += max(elapsed_ms, 0)
        return self._uptime_ms

    def report_jumps(self) -> None:
        """Call `on_jump` for each jump since the last call."""
        self.get_uptime_ms()
        while self._unreported_jumps:
            jump_ms = self._unreported_jumps.pop(0)
            for notify in self.on_jump:
                notify(jump_ms)
