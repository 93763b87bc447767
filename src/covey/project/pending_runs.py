"""The repository runs that were started in a clone on this machine, and have not been delivered to it."""

import contextlib
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from covey.config.config_file import replace_file
from covey.config.state_directory import PENDING_RUNS_DIRECTORY, StateDirectory


class Delivery(msgspec.Struct, frozen=True):
    """What to do with a run's commit once it is accepted."""

    directory: str
    should_merge: bool = False
    environment: dict[str, str] = {}
    """The variables with which set-up and the check run. It has no secrets."""


class PendingRun:
    """The stored delivery of the run `run_id`. A command that follows the run holds its lock."""

    def __init__(self, state_directory: StateDirectory, run_id: str) -> None:
        self.run_id = run_id
        self._path = Path(state_directory.get_path(PENDING_RUNS_DIRECTORY, f"{run_id}.json"))
        self._lock = FileLock(self._path.with_suffix(".lock"), timeout=0)

    def read_delivery(self) -> Delivery | None:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=Delivery)
        except OSError, msgspec.MsgspecError:
            return None

    def write_delivery(self, delivery: Delivery) -> None:
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        replace_file(self._path, msgspec.json.encode(delivery))

    def discard_delivery(self) -> None:
        self._path.unlink(missing_ok=True)
        self.release_lock()
        with contextlib.suppress(OSError):
            Path(self._lock.lock_file).unlink()

    def try_lock(self) -> bool:
        """Return whether this instance now holds the lock."""
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(Timeout):
            self._lock.acquire()
        return self._lock.is_locked

    def release_lock(self) -> None:
        self._lock.release(force=True)
