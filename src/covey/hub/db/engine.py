"""Connection setup for SQLite and PostgreSQL."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa

from covey.config.extras import make_missing_extra_error
from covey.errors import CoveyError
from covey.hub.db import schema
from covey.hub.db.errors import (
    DatabaseCorruptError,
    DatabaseIntegrityError,
    DiskFullError,
    SchemaMismatchError,
    StoreUnavailableError,
)
from covey.hub.db.planner_statistics import write_index_statistics

OpenMode = Literal["read", "write", "create"]
"""`read` changes nothing. `write` migrates an existing hub. `create` also initialises a missing one."""

_READER_COUNT = 4
_POSTGRES_WRITER_COUNT = 8
_MIGRATION_LOCK_ID = 0x636F766579
_DEADLOCK_SQLSTATE = "40P01"
# Each holds SQLite's primary result codes and PostgreSQL's SQLSTATEs.
_DISK_FULL_CODES = {sqlite3.SQLITE_FULL, "53100"}
_CORRUPTION_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, "XX001", "XX002"}
_BAD_STATEMENT_CODES = {sqlite3.SQLITE_ERROR, "42703", "42P01"}
_READ_ONLY_SQLSTATE = "25006"
# Unless the URL overrides them, these detect an unreachable server in seconds rather than minutes.
_POSTGRES_DEFAULTS = {
    "application_name": "covey",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
}


class Database:
    """A connection pool, with separate thread pools for reads and writes. Construction does no I/O."""

    def __init__(self, url: str) -> None:
        self.url = parsed_url = _parse_url(url)
        self.name = parsed_url.set(drivername=parsed_url.get_backend_name(), query={}).render_as_string()
        self.is_sqlite = parsed_url.get_backend_name() == "sqlite"
        self.path = Path(parsed_url.database or "") if self.is_sqlite else None
        self.integrity_error: DatabaseIntegrityError | None = None
        """The latest corruption or schema mismatch that a transaction has met."""
        self.has_write_failed = False
        writer_count = 1 if self.is_sqlite else _POSTGRES_WRITER_COUNT
        try:
            self._engine = sa.create_engine(
                parsed_url, pool_size=writer_count + _READER_COUNT, pool_use_lifo=True, hide_parameters=True
            )
        except ImportError:
            raise make_missing_extra_error("PostgreSQL", "postgres") from None
        sa.event.listen(self._engine, "connect", _configure_sqlite if self.is_sqlite else _configure_postgres)
        self.write_executor = ThreadPoolExecutor(writer_count, "hub-write")
        self.read_executor = ThreadPoolExecutor(_READER_COUNT, "hub-read")

    @contextlib.contextmanager
    def begin_transaction(self, *, write: bool) -> Iterator[sa.Connection]:
        with self._engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield connection
            except Exception:
                if not (self.is_sqlite or connection.invalidated):
                    _roll_back_postgres(connection.connection.driver_connection)
                raise

    def get_connect_arguments(self) -> dict[str, Any]:
        """Return keyword arguments for the driver's `connect`."""
        return dict(self._engine.dialect.create_connect_args(self.url)[1])

    def prepare(self, mode: OpenMode) -> None:
        """Check that this is a hub's database before anything is written, then act as `mode` says."""
        try:
            if self.path:
                self._prepare_file(self.path, mode)
            with self._connect_unconfigured() as connection:
                revision = schema.read_revision(connection, self.name)
                if revision == schema.list_revisions()[-1]:
                    schema.verify_schema(connection)
            if revision is None and mode != "create":
                raise self._build_not_found_error()
            if mode != "read":
                self._apply_migrations()
        except (sa.exc.DBAPIError, sqlite3.Error, OSError) as error:
            cause = getattr(error, "orig", error)
            if isinstance(error, sa.exc.DBAPIError) and _get_error_code(error) in _CORRUPTION_CODES:
                raise DatabaseCorruptError(f"{self.name} is corrupt or is not a database: {cause}.") from None
            raise CoveyError(
                f"Cannot use the database {self.name}: {cause}", code="store_unavailable"
            ) from None

    def translate_error(self, error: sa.exc.DBAPIError, *, write: bool) -> Exception:
        """Record `error` and return a StoreUnavailableError. Return `error` if it is a programming error."""
        code = _get_error_code(error)
        if code in _CORRUPTION_CODES:
            self.integrity_error = DatabaseCorruptError(f"The hub's database is corrupt: {error.orig}.")
            return self.integrity_error
        if code in _BAD_STATEMENT_CODES:
            return self.check_schema() or error
        if not (
            error.connection_invalidated
            or isinstance(error, sa.exc.OperationalError)
            or code == _READ_ONLY_SQLSTATE
        ):
            return error
        self.has_write_failed |= write and not is_deadlock(error)
        error_class = DiskFullError if code in _DISK_FULL_CODES else StoreUnavailableError
        return error_class("database", error.orig, may_have_committed=not is_deadlock(error))

    def check_schema(self) -> SchemaMismatchError | None:
        """Return the current schema mismatch, if any, and update `integrity_error` to match."""
        try:
            with self.begin_transaction(write=False) as connection:
                schema.verify_schema(connection)
        except SchemaMismatchError as mismatch:
            self.integrity_error = mismatch
            return mismatch
        except sa.exc.DBAPIError as error:
            raise StoreUnavailableError("database", error.orig) from None
        if isinstance(self.integrity_error, SchemaMismatchError):
            self.integrity_error = None
        return None

    def close(self) -> None:
        self.write_executor.shutdown()
        self.read_executor.shutdown()
        self._engine.dispose()

    def _prepare_file(self, path: Path, mode: OpenMode) -> None:
        """Create the SQLite file if `mode` allows it. Reject an empty file, which SQLite would accept."""
        if path.exists() and path.stat().st_size:
            return
        if not path.exists():
            if mode != "create":
                raise self._build_not_found_error()
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Imported lazily: filelock is slow to import, and an existing database does not need it.
        from filelock import FileLock

        # The file is also empty while another process is creating it.
        with FileLock(f"{path}.lock"):
            if not path.exists():
                path.touch(mode=0o600)
                with contextlib.closing(sqlite3.connect(path)) as connection:
                    _configure_sqlite(connection, None)
            elif not path.stat().st_size:
                raise CoveyError(
                    f"{path} has 0 bytes, so it was truncated or is not a hub's database.",
                    code="database_corrupt",
                    hint="Delete it, then restore a backup or start a new hub.",
                )

    def _connect_unconfigured(self) -> sa.Connection:
        """Connect without the pool's pragmas, because `journal_mode` would modify another program's file."""
        arguments = {"timeout": 30} if self.is_sqlite else {}
        return sa.create_engine(self.url, poolclass=sa.NullPool, connect_args=arguments).connect()

    def _apply_migrations(self) -> None:
        with self.begin_transaction(write=True) as connection:
            if not self.is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK_ID)))
            try:
                with connection.begin_nested():
                    schema.upgrade_schema(connection)
            except (sa.exc.DBAPIError, sa.exc.NoSuchTableError, KeyError) as error:
                if (
                    isinstance(error, sa.exc.DBAPIError)
                    and _get_error_code(error) not in _BAD_STATEMENT_CODES
                ):
                    raise
                cause = getattr(error, "orig", error)
                raise SchemaMismatchError([f"what a migration needs ({cause})"]) from None
            schema.verify_schema(connection)
            if self.is_sqlite:
                write_index_statistics(connection)

    def _build_not_found_error(self) -> CoveyError:
        return CoveyError(
            f"There is no hub in {self.name}.",
            code="hub_not_found",
            hint="Check the database URL, or create a hub with `covey hub serve`.",
        )


def is_deadlock(error: sa.exc.DBAPIError) -> bool:
    return getattr(error.orig, "sqlstate", None) == _DEADLOCK_SQLSTATE


def _parse_url(url: str) -> sa.URL:
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):
        parsed_url = sa.make_url(url)
        if parsed_url.get_backend_name() in ("postgres", "postgresql"):
            return parsed_url.set(
                drivername="postgresql+psycopg", query=_POSTGRES_DEFAULTS | dict(parsed_url.query)
            )
        if parsed_url.drivername == "sqlite" and parsed_url.database and parsed_url.database != ":memory:":
            return parsed_url.set(database=os.path.expanduser(parsed_url.database))
    raise CoveyError(
        "The database URL must be sqlite:///PATH or postgresql://USER@HOST/NAME.", code="invalid_database_url"
    )


def _get_error_code(error: sa.exc.DBAPIError) -> int | str | None:
    extended_code = getattr(error.orig, "sqlite_errorcode", None)
    return extended_code & 0xFF if extended_code else getattr(error.orig, "sqlstate", None)


def _configure_postgres(connection: Any, _: object) -> None:
    """Set an idle timeout, so that a frozen hub process cannot hold its locks indefinitely."""
    connection.execute("SET idle_in_transaction_session_timeout = '120s'")
    # A prepared statement keeps its plan, and a sequential scan looks cheap while the table is small.
    connection.execute("SET enable_seqscan = off")
    connection.execute("SET jit = off")
    connection.commit()


def _roll_back_postgres(connection: Any) -> None:
    """Roll back through libpq, because psycopg's own `rollback` discards every prepared statement.

    Otherwise each rejected request, such as a lost claim, would make the next requests plan theirs again.
    If this fails, the transaction is still open, and SQLAlchemy rolls it back or discards the connection.
    """
    with contextlib.suppress(connection.Error):
        connection.pgconn.exec_(b"ROLLBACK")


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # Transactions are begun explicitly.
    connection.isolation_level = None
    for pragma in ("busy_timeout=30000", "journal_mode=WAL", "synchronous=FULL", "fullfsync=ON"):
        connection.execute(f"PRAGMA {pragma}")
