"""Remembers the running totals of agents' sessions, since a resumed one reports its earlier usage again."""

import contextlib
import time
from pathlib import Path

import msgspec

from covey.protocol.canonical_json import compute_short_hash
from covey.system.files import replace_path
from covey.worker.drivers.events import UsageReported

SESSION_TOTALS_DIRECTORY = "session-totals"

_RETENTION_SECONDS = 90 * 86_400


class SessionTotals:
    """One small file in `directory` for each session. If one cannot be read, the session counts as new."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._pruned_at = 0.0

    def load_totals(self, session_id: str) -> UsageReported:
        try:
            return msgspec.json.decode(self._get_path(session_id).read_bytes(), type=UsageReported)
        except OSError, msgspec.DecodeError:
            return UsageReported()

    def save_totals(self, session_id: str, totals: UsageReported) -> None:
        path = self._get_path(session_id)
        with contextlib.suppress(OSError):
            self._directory.mkdir(mode=0o700, exist_ok=True)
            path.with_suffix(".tmp").write_bytes(msgspec.json.encode(totals))
            replace_path(path.with_suffix(".tmp"), path)
            if time.time() - self._pruned_at > 86_400:
                self._pruned_at = time.time()
                self._remove_old_files()

    def _get_path(self, session_id: str) -> Path:
        return self._directory / f"{compute_short_hash(session_id.encode(errors='replace'))}.json"

    def _remove_old_files(self) -> None:
        for path in self._directory.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _RETENTION_SECONDS:
                    path.unlink()
