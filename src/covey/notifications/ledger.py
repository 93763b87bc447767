"""What each target has received, and the events that only this machine knows of."""

import hashlib
import time
from pathlib import Path

import msgspec

from covey.config.config_file import replace_file
from covey.config.state_directory import StateDirectory
from covey.notifications.message import Notice
from covey.notifications.targets import Target

_DIRECTORY = "notifications"
_DAY_SECONDS = 86_400
_KEY_RETENTION_SECONDS = 30 * _DAY_SECONDS
_MAX_EVENT_COUNT = 100


class TargetState(msgspec.Struct):
    sent_keys: dict[str, int] = {}
    """The digest of each notice's key, and the Unix time at which it was last current."""
    error_message: str = ""
    """Why the latest delivery failed."""

    def select_unsent(self, notices: list[Notice]) -> list[Notice]:
        return [notice for notice in notices if _digest_key(notice) not in self.sent_keys]

    def mark_sent(self, notices: list[Notice]) -> None:
        """Also forget old keys. One that is merely absent is kept, since a hub may be unreachable."""
        now = int(time.time())
        recent = {key: at for key, at in self.sent_keys.items() if now - at < _KEY_RETENTION_SECONDS}
        self.sent_keys, self.error_message = recent | dict.fromkeys(map(_digest_key, notices), now), ""


class TargetLedger:
    """The file of one target. Only the holder of `lock_path` writes it."""

    def __init__(self, state_directory: StateDirectory, target: Target) -> None:
        self._path = Path(state_directory.get_path(_DIRECTORY, f"{target.target_id}.json"))
        self.lock_path = self._path.with_suffix(".lock")

    def read_state(self) -> TargetState:
        return _read_file(self._path, TargetState) or TargetState()

    def write_state(self, state: TargetState) -> None:
        _write_file(self._path, state)


class _StoredEvent(msgspec.Struct):
    created_at: float
    notice: Notice


class EventLog:
    """The last day's notices that cannot be derived from the replica, such as the end of a pool."""

    def __init__(self, state_directory: StateDirectory) -> None:
        self._path = Path(state_directory.get_path(_DIRECTORY, "events.json"))

    def list_notices(self) -> list[Notice]:
        return [event.notice for event in self._read_events()]

    def add_notice(self, notice: Notice) -> None:
        """Replace any notice with the same key."""
        events = [event for event in self._read_events() if event.notice.key != notice.key]
        _write_file(self._path, [*events, _StoredEvent(time.time(), notice)][-_MAX_EVENT_COUNT:])

    def _read_events(self) -> list[_StoredEvent]:
        events = _read_file(self._path, list[_StoredEvent]) or []
        return [event for event in events if time.time() - event.created_at < _DAY_SECONDS]


def _digest_key(notice: Notice) -> str:
    """A key contains a task's id, which must not outlive the task's deletion."""
    return hashlib.sha256(notice.key.encode()).hexdigest()[:16]


def _read_file[Content](path: Path, content_type: type[Content]) -> Content | None:
    """Return None if the file is missing or damaged, which at worst repeats a notification."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=content_type)
    except FileNotFoundError, msgspec.DecodeError:
        return None


def _write_file(path: Path, content: object) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    replace_file(path, msgspec.json.encode(content))
