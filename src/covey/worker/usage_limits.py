"""The pause that a usage limit imposes on every job of one account."""

import contextlib
import threading
import time
from pathlib import Path

import msgspec

from covey.concurrency.backoff import compute_backoff
from covey.config.config_file import replace_file
from covey.worker.outcome import MAX_BACKOFF_SECONDS

_MIN_PAUSE_SECONDS = 1


class _Pause(msgspec.Struct, frozen=True):
    """Both are Unix times."""

    started_at: float = 0
    ends_at: float = 0


class AccountLimit:
    """Shared with this machine's other workers through the file at `path`, unless that is None. Thread-safe.

    A pause that began before this worker did is ignored, since the user may have raised the limit meanwhile.
    """

    def __init__(self, path: Path | None, initial_delay_seconds: float) -> None:
        self._path = path
        self._initial_delay_seconds = max(initial_delay_seconds, _MIN_PAUSE_SECONDS)
        self._created_at = time.time()
        self._paused_until = self._announced_end = 0.0
        self._consecutive_pauses = 0
        self._lock = threading.RLock()

    def read_pause_end(self) -> float | None:
        """Return the Unix time at which the pause ends, or None if there is no pause."""
        with self._lock:
            if self._path:
                with contextlib.suppress(OSError, msgspec.MsgspecError):
                    pause = msgspec.json.decode(self._path.read_bytes(), type=_Pause)
                    if pause.started_at >= self._created_at:
                        self._paused_until = max(self._paused_until, pause.ends_at)
            return self._paused_until if self._paused_until > time.time() else None

    def start_pause(self, reset_time: float | None) -> None:
        """Pause until `reset_time`, or else for a delay that doubles each time."""
        with self._lock:
            # Jobs that were running when the limit began all report the same one.
            if self.read_pause_end() and reset_time is None:
                return
            self._consecutive_pauses += 1
            delay = compute_backoff(
                self._consecutive_pauses, self._initial_delay_seconds, MAX_BACKOFF_SECONDS
            )
            self._paused_until = max(self._paused_until, reset_time or time.time() + delay)
            if self._path:
                # Without the file, each other worker only discovers the limit for itself.
                with contextlib.suppress(OSError):
                    self._path.parent.mkdir(mode=0o700, exist_ok=True)
                    content = msgspec.json.encode(_Pause(time.time(), self._paused_until))
                    replace_file(self._path, content, durable=False)

    def claim_announcement(self, pause_end: float) -> bool:
        """Return True once for each `pause_end`, to the job that is to log it."""
        with self._lock:
            is_new, self._announced_end = pause_end != self._announced_end, pause_end
            return is_new

    def reset_backoff(self) -> None:
        with self._lock:
            self._consecutive_pauses = 0


def format_pause_end(pause_end: float) -> str:
    time_format = "%H:%M:%S" if pause_end - time.time() < 43_200 else "%a %H:%M"
    return time.strftime(time_format, time.localtime(pause_end))
