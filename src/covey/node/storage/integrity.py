"""Detects a damaged or foreign database file without writing to it."""

import contextlib
import os
import sqlite3
from urllib.parse import quote

from covey.errors import CoveyError

_JSON_COLUMNS = {"ops": "body", "document": "text", "journal": "body", "mail": "body", "hub_work": "body"}
_DAMAGE_ERROR_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_PRIMARY_CODE_MASK = 0xFF


class DamagedDatabaseError(CoveyError):
    """The database file at `path` is damaged, truncated or another program's."""

    code = "database_damaged"

    def __init__(self, path: str, cause: object) -> None:
        super().__init__(
            f"{path} is damaged or is not a node's database: {cause}.",
            hint="Run `covey stop`. Then restore the file from a backup, or move it and its -wal file away "
            "to start empty and get the shared state back from your peers.",
            details={"path": path},
        )


def is_damage_error(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK in _DAMAGE_ERROR_CODES


def connect_read_only(path: str) -> sqlite3.Connection:
    reject_empty_file(path)
    # Path.as_uri would import urllib.request, which slows the node's start.
    uri = f"file:{quote(os.fsencode(path), safe='')}?mode=ro"
    return sqlite3.connect(uri, uri=True, isolation_level=None)


def reject_empty_file(path: str) -> None:
    """Raise if `path` has 0 bytes. SQLite would treat it as a new database, and delete its -wal file."""
    if os.path.exists(path) and not os.path.getsize(path):
        raise DamagedDatabaseError(path, "the file is empty")


def read_format_version(database: sqlite3.Connection, path: str) -> int:
    """Return the number of migrations applied to `database`. Raise if another program created it."""
    sql = "SELECT user_version, count(name), count(name) FILTER (WHERE name IN ('ops', 'epochs')) "
    sql += "FROM pragma_user_version LEFT JOIN sqlite_schema"
    version, object_count, own_table_count = database.execute(sql).fetchone()
    if (version or object_count) and not (version and own_table_count == 2):
        raise DamagedDatabaseError(path, "it has other tables")
    return int(version)


def check_database(path: str) -> None:
    """Read every page of the database at `path`, and raise DamagedDatabaseError if one is damaged."""
    try:
        with contextlib.closing(connect_read_only(path)) as database:
            if not read_format_version(database, path):
                return
            (report,) = database.execute("PRAGMA integrity_check(1)").fetchone()
            if report != "ok":
                raise DamagedDatabaseError(path, report.splitlines()[-1])
            # SQLite has no checksums, and accepts a zeroed last page of a long value. JSON contains no NUL.
            for table, column in _JSON_COLUMNS.items():
                if database.execute(f"SELECT 1 FROM {table} WHERE instr({column}, x'00')").fetchone():
                    raise DamagedDatabaseError(path, f"a value in the table {table} contains zeroed bytes")
    except sqlite3.Error as error:
        if is_damage_error(error):
            raise DamagedDatabaseError(path, error) from None
        raise CoveyError(f"{path} cannot be read: {error}.", code="database_unreadable") from None
