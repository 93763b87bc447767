"""The SQLite database, with group commit.

Writes join one open transaction, which commits on the event loop's next iteration. Code that sends anything
to an agent or a peer first awaits `wait_for_commit()`. If a commit fails, every component reloads from disk.
"""

import asyncio
import contextlib
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from covey.errors import CoveyError
from covey.node.storage.integrity import (
    DamagedDatabaseError,
    connect_read_only,
    is_damage_error,
    read_format_version,
    reject_empty_file,
)
from covey.node.storage.migrations import MIGRATIONS

_LAZY_COMMIT_SECONDS = 0.05
# Slightly more than the 1,000 pages at which SQLite restarts the write-ahead log.
_WAL_BYTES = 1_020 * (4096 + 24)

log = logging.getLogger(__name__)


class StoreError(CoveyError):
    """A change could not be saved, and was rolled back."""

    code = "storage_failed"


class Store:
    """A SQLite connection with group commit, and callbacks around each commit and rollback."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.before_commit: list[Callable[[], None]] = []
        self.after_commit: list[Callable[[], None]] = []
        self.after_rollback: list[Callable[[], None]] = []
        self.last_error = ""
        """Why the last commit failed, if it did."""
        self.damage_message = ""
        """Describes damage that was found in the file. Unlike `last_error`, no later commit clears it."""
        self._db = database
        self._waiters: list[asyncio.Future[None]] = []
        self._has_pending_write = False
        self._commit_handle: asyncio.Handle | None = None

    @classmethod
    def open(cls, path: str) -> Store:
        """Open the database at `path`, creating or migrating it. Any other file is left unchanged."""
        reject_empty_file(path)
        database = sqlite3.connect(path, isolation_level=None, cached_statements=256)
        with _remove_if_left_empty(path), _close_on_error(database, path):
            version = _read_supported_version(database, path)
            database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON;")
            _apply_migrations(database, version)
        return cls(database)

    @classmethod
    def open_read_only(cls, path: str) -> Store:
        """Open the database at `path` without changing it. An older format is migrated in a copy."""
        with _close_on_error(connect_read_only(path), path) as database:
            if (version := _read_supported_version(database, path)) == len(MIGRATIONS):
                return cls(database)
            with _close_on_error(sqlite3.connect("", isolation_level=None), path) as copy:
                database.backup(copy)
                _apply_migrations(copy, version)
        database.close()
        return cls(copy)

    def read(self, sql: str, *arguments: object) -> sqlite3.Cursor:
        return self._db.execute(sql, arguments)

    def read_value(self, sql: str, *arguments: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        row = self._db.execute(sql, arguments).fetchone()
        return row and row[0]

    def write(self, sql: str, *arguments: object) -> int:
        """Execute a write that must not be exposed until it commits. Return the number of rows changed."""
        row_count = self._execute(sql, arguments)
        if not self._has_pending_write:
            self._has_pending_write = True
            self._cancel_scheduled_commit()
            self._commit_handle = asyncio.get_running_loop().call_soon(self.commit)
        return row_count

    def write_lazily(self, sql: str, *arguments: object) -> int:
        """Execute a write whose loss only causes repeated work, such as a cursor. `wait_for_commit` ignores
        it.
        """
        row_count = self._execute(sql, arguments)
        if self._commit_handle is None:
            self._commit_handle = asyncio.get_running_loop().call_later(_LAZY_COMMIT_SECONDS, self.commit)
        return row_count

    def get_counter(self, name: str) -> int:
        return int(self.read_value("SELECT value FROM meta WHERE name = ?", name) or 0)

    def set_counter(self, name: str, value: int) -> None:
        self.write_lazily("INSERT OR REPLACE INTO meta VALUES (?, ?)", name, value)

    async def wait_for_commit(self) -> None:
        if self._has_pending_write:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def commit(self) -> None:
        try:
            for prepare in self.before_commit:
                prepare()
            self._db.commit()
        except StoreError:
            return
        except Exception as error:
            self.roll_back(error)
            return
        self.last_error = ""
        for waiter in self._end_transaction():
            waiter.set_result(None)
        for notify in self.after_commit:
            notify()

    def roll_back(self, cause: Exception) -> StoreError:
        is_disk_error = isinstance(cause, sqlite3.OperationalError)
        log.error("Changes were undone: %s", cause, exc_info=not is_disk_error, extra={"action": "roll_back"})
        hint = (
            "Check that the node's disk has free space" if is_disk_error else "The node's log has the details"
        )
        error = StoreError(f"Nothing was saved: {cause}. {hint}, then try again.")
        self.last_error = f"The node's last write failed: {cause}. {hint}."
        if is_damage_error(cause):
            path = self.read_value("SELECT file FROM pragma_database_list")
            self.damage_message = str(DamagedDatabaseError(path, cause))
        self._db.rollback()
        for waiter in self._end_transaction():
            waiter.set_exception(error)
        for reload in self.after_rollback:
            reload()
        return error

    @property
    def rows_changed(self) -> int:
        return self._db.total_changes

    def get_used_bytes(self) -> int:
        """Return the size of the pages in use. The file never shrinks, but freed pages are reused."""
        pages = self.read_value("PRAGMA page_count") - self.read_value("PRAGMA freelist_count")
        return int(pages * self.read_value("PRAGMA page_size"))

    def preallocate_wal(self) -> None:
        """Grow the write-ahead log to its working size. Syncing an overwrite is faster than an append."""
        path = self.read_value("SELECT file FROM pragma_database_list") + "-wal"
        if not self._db.in_transaction and os.path.exists(path):
            # SQLite takes no locks on this file, and ignores frames that have no valid checksum.
            with contextlib.suppress(OSError), open(path, "ab") as log_file:
                log_file.write(bytes(max(0, _WAL_BYTES - log_file.tell())))
                log_file.flush()
                os.fsync(log_file.fileno())

    def close(self) -> None:
        self.commit()
        self._cancel_scheduled_commit()
        self._db.close()

    def _execute(self, sql: str, arguments: Sequence[object]) -> int:
        try:
            if not self._db.in_transaction:
                self._db.execute("BEGIN IMMEDIATE")
            return self._db.execute(sql, arguments).rowcount
        except sqlite3.Error as error:
            raise self.roll_back(error) from error

    def _end_transaction(self) -> list[asyncio.Future[None]]:
        self._cancel_scheduled_commit()
        waiters, self._waiters, self._has_pending_write = self._waiters, [], False
        return [waiter for waiter in waiters if not waiter.done()]

    def _cancel_scheduled_commit(self) -> None:
        if self._commit_handle is not None:
            self._commit_handle.cancel()
            self._commit_handle = None


@contextlib.contextmanager
def _close_on_error(database: sqlite3.Connection, path: str) -> Iterator[sqlite3.Connection]:
    """Yield `database`. If the block fails, close it and raise a CoveyError that names `path`."""
    try:
        yield database
    except CoveyError:
        database.close()
        raise
    except sqlite3.Error as error:
        database.close()
        if is_damage_error(error):
            raise DamagedDatabaseError(path, error) from None
        raise CoveyError(
            f"{path} cannot be opened: {error}.",
            code="database_unreadable",
            hint="Check its permissions, and that the disk has free space.",
        ) from None


@contextlib.contextmanager
def _remove_if_left_empty(path: str) -> Iterator[None]:
    """Remove a new file that a full disk left empty, which the next start would report as truncated."""
    try:
        yield
    finally:
        if os.path.exists(path) and not os.path.getsize(path):
            os.unlink(path)


def _read_supported_version(database: sqlite3.Connection, path: str) -> int:
    if (version := read_format_version(database, path)) > len(MIGRATIONS):
        raise CoveyError(
            f"{path} was written by a newer Covey.", code="database_too_new", hint="Upgrade Covey to open it."
        )
    return version


def _apply_migrations(database: sqlite3.Connection, version: int) -> None:
    for step, script in enumerate(MIGRATIONS[version:], version + 1):
        database.executescript(f"BEGIN; {script}; PRAGMA user_version={step}; COMMIT;")


def get_key_range(prefix: str) -> tuple[str, str]:
    """Return the bounds of `prefix` for `key >= ? AND key < ?`. Keys are ASCII."""
    return prefix, prefix + "\x7f"
