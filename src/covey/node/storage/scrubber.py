"""Removes the bytes of deleted rows from the database file and its write-ahead log.

`secure_delete` zeroes a row as it is deleted, and truncating the log removes the earlier versions of its
page. SQLite can still leave a copy of a row in the unused space of a page that it rebalanced, which only
VACUUM removes.
"""

import logging
import sqlite3
from collections.abc import Callable

from covey.node.storage.database import Store

_SCRUB_COUNTER = "needs_scrub"
_CHECKPOINT_AND_VACUUM, _VACUUM = 2, 1
# VACUUM rewrites about 100 MB a second, so this limits it to 1% of the time.
_VACUUM_INTERVAL_MS_PER_BYTE = 0.001
_MAX_BYTES_WHILE_IN_USE = 64_000_000
"""VACUUM blocks the node, so a larger database waits until no agent is attached."""
_MAX_DEFERRAL_MS = 24 * 3_600_000
"""A worker that runs as a service is always attached."""
_RETRY_INTERVAL_MS = 60_000

log = logging.getLogger(__name__)


def request_scrub(store: Store) -> None:
    """Record, in the open transaction, that it deletes content that must not stay in the files."""
    store.set_counter(_SCRUB_COUNTER, _CHECKPOINT_AND_VACUUM)


class Scrubber:
    """Carries out the requests of `request_scrub`, including those from before a crash."""

    def __init__(self, store: Store, get_uptime_ms: Callable[[], int], is_in_use: Callable[[], bool]) -> None:
        self._store = store
        self._get_uptime_ms = get_uptime_ms
        self._is_in_use = is_in_use
        self._vacuum_due_at = 0.0
        self._deferral_deadline: int | None = None
        store.read("PRAGMA secure_delete=ON")

    def scrub_if_requested(self) -> None:
        if not (remaining_work := self._store.get_counter(_SCRUB_COUNTER)):
            return
        self._store.commit()
        try:
            if self._vacuum_if_due() and self._truncate_wal():
                self._store.set_counter(_SCRUB_COUNTER, 0)
            elif remaining_work == _CHECKPOINT_AND_VACUUM and self._truncate_wal():
                self._store.set_counter(_SCRUB_COUNTER, _VACUUM)
        except sqlite3.Error as error:
            log.warning("Deleted data is still in the database file: %s", error, extra={"action": "scrub"})

    def _vacuum_if_due(self) -> bool:
        uptime_ms, used_bytes = self._get_uptime_ms(), self._store.get_used_bytes()
        if uptime_ms < self._vacuum_due_at:
            return False
        if used_bytes > _MAX_BYTES_WHILE_IN_USE and self._is_in_use():
            self._deferral_deadline = self._deferral_deadline or uptime_ms + _MAX_DEFERRAL_MS
            if uptime_ms < self._deferral_deadline:
                return False
        self._deferral_deadline = None
        interval_ms = used_bytes * _VACUUM_INTERVAL_MS_PER_BYTE
        self._vacuum_due_at = uptime_ms + interval_ms + _RETRY_INTERVAL_MS
        self._store.read("VACUUM")
        self._vacuum_due_at = self._get_uptime_ms() + interval_ms
        return True

    def _truncate_wal(self) -> bool:
        """Return False, without waiting, if another process is reading the log."""
        timeout_ms = self._store.read_value("PRAGMA busy_timeout")
        self._store.read_value("PRAGMA busy_timeout=0")
        try:
            return not self._store.read_value("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self._store.read_value(f"PRAGMA busy_timeout={timeout_ms}")
