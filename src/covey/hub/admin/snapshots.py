"""Exports and restores all rows and blobs of a hub, in a form portable between SQLite and PostgreSQL."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from covey.errors import CoveyError
from covey.hub.admin.retention import BLOB_REFERENCE_COLUMNS, claim_blob_namespace, schedule_recurring_jobs
from covey.hub.core.hub import Hub
from covey.hub.db import changes, schema
from covey.hub.db.blob_namespace import NAMESPACE_FACTS
from covey.hub.db.engine import is_deadlock
from covey.hub.db.write_probe import PROBE_FACT

Row = Sequence[Any]

_ROW_BATCH_SIZE = 200
_COPY_CONCURRENCY = 8


class SchemaLayout(Struct):
    """The migration revision and the columns of a database."""

    revision: str
    columns: dict[str, dict[str, str]]
    """For each table, each column's Python type."""


class Snapshot(Struct):
    """The schema, rows and blobs of a hub, read lazily."""

    layout: SchemaLayout
    read_rows: Callable[[str], Iterable[Row]]
    file_names: Sequence[str]
    read_file: Callable[[str], bytes]


class CopyCounts(Struct):
    """The number of rows and files copied."""

    row_count: int
    file_count: int


@contextlib.contextmanager
def open_snapshot(hub: Hub, *, skip_lost_files: bool = False) -> Iterator[Snapshot]:
    """Yield a consistent snapshot of `hub` without blocking writers.

    Missing blobs are an error unless `skip_lost_files` is set.
    """
    with _open_transaction(hub, write=False) as connection:
        yield _read_snapshot(hub, connection, skip_lost_files)


def _read_snapshot(hub: Hub, connection: sa.Connection, skip_lost_files: bool) -> Snapshot:
    names = {
        name for column in BLOB_REFERENCE_COLUMNS for name in connection.scalars(sa.select(column)) if name
    }
    missing_names = names - hub.blob_store.list_readable_blobs()
    if missing_names and not skip_lost_files:
        raise CoveyError(
            f"{len(missing_names)} of the hub's {len(names)} files are not in {hub.blob_store.location}.",
            code="file_missing",
            hint="Check the hub_files setting or, if they are permanently lost, add --skip-lost-files.",
        )
    return _build_snapshot(connection, sorted(names - missing_names), hub.blob_store.read_blob)


def _build_snapshot(
    connection: sa.Connection, file_names: Sequence[str], read_file: Callable[[str], bytes]
) -> Snapshot:
    tables, layout = _reflect_schema(connection)

    def read_rows(name: str) -> Iterator[Row]:
        query = tables[name].select().execution_options(yield_per=_ROW_BATCH_SIZE)
        if name == "facts":
            query = query.where(tables[name].c.id.not_in([*NAMESPACE_FACTS, PROBE_FACT]))
        with connection.execute(query) as result:
            yield from map(tuple, result)

    return Snapshot(layout, read_rows, file_names, read_file)


@contextlib.contextmanager
def migrate_snapshot(snapshot: Snapshot) -> Iterator[Snapshot]:
    """Yield `snapshot` at the latest revision. An older one is migrated in a temporary SQLite database."""
    revision, revisions = snapshot.layout.revision, schema.list_revisions()
    if revision not in revisions:
        raise CoveyError(
            f"The backup was made by a newer Covey (revision {revision}).",
            code="backup_too_new",
            hint="Upgrade Covey to restore it.",
        )
    if revision == revisions[-1]:
        yield snapshot
        return
    with (
        tempfile.TemporaryDirectory() as directory,
        sa.create_engine(
            sa.URL.create("sqlite", database=f"{directory}/hub.db"),
            poolclass=sa.NullPool,
            hide_parameters=True,
        ).connect() as connection,
    ):
        try:
            schema.upgrade_schema(connection, revision)
            tables, layout = _reflect_schema(connection)
            _require_layout(snapshot, layout)
            for name, table in tables.items():
                _insert_rows(connection, table, snapshot.read_rows(name))
            schema.upgrade_schema(connection)
        except sa.exc.DBAPIError as error:
            raise CoveyError(
                f"Cannot migrate the data in {directory}: {error.orig}.", code="migration_failed"
            ) from None
        yield _build_snapshot(connection, snapshot.file_names, snapshot.read_file)


def _require_layout(snapshot: Snapshot, expected: SchemaLayout) -> None:
    for name, columns in expected.columns.items():
        if list(snapshot.layout.columns.get(name, {}).items()) != list(columns.items()):
            raise CoveyError(
                f"The table {name} has different columns in the source and in the target database "
                f"(revision {expected.revision}).",
                code="database_schema_mismatch",
                hint="Use a source whose schema was not edited, and a new target database.",
            )


def is_empty_hub(hub: Hub) -> bool:
    """Return whether `hub` has only the rows that initialisation creates."""
    with _open_transaction(hub, write=False) as connection:
        tables, _ = _reflect_schema(connection)
        max_row_counts = {"users": 1, "transfers": 1, "nodes": 0, "runs": 0, "orgs": 0, "templates": 0}
        return all(
            len(connection.execute(tables[name].select().limit(2)).all()) <= max_rows
            for name, max_rows in max_row_counts.items()
        )


def restore_snapshot(
    hub: Hub,
    snapshot: Snapshot,
    save_replaced: Callable[[Snapshot], object] | None = None,
    *,
    is_backup: bool,
) -> CopyCounts:
    """Replace the data of `hub` with `snapshot`, which must be at the latest revision.

    Blobs are copied first and rows in one transaction, so a failure leaves the hub unchanged. `save_replaced`
    receives the previous data within that transaction, so that it misses no write. `is_backup` means that
    clients may have read events that are newer than `snapshot`.
    """
    with _open_transaction(hub, write=False) as connection:
        _require_layout(snapshot, _reflect_schema(connection)[1])
    claim_blob_namespace(hub)

    def copy_file(name: str) -> None:
        if hub.blob_store.write_blob(snapshot.read_file(name)) != name:
            raise CoveyError(
                f"The file {name} is damaged: its contents have another hash.", code="backup_corrupt"
            )

    with ThreadPoolExecutor(_COPY_CONCURRENCY) as executor:
        list(executor.map(copy_file, snapshot.file_names, buffersize=_COPY_CONCURRENCY))
    with _open_transaction(hub, write=True) as connection:
        if not hub.database.is_sqlite:
            _lock_tables(connection, schema.HUB_TABLES.values())
        if save_replaced:
            save_replaced(_read_snapshot(hub, connection, skip_lost_files=True))
        row_count = _replace_rows(connection, snapshot)
        if is_backup:
            connection.execute(_ADVANCE_CLIENT_STREAMS, {"value": hub.clock()})
    hub.run_transaction(schedule_recurring_jobs)
    return CopyCounts(row_count, len(snapshot.file_names))


def _replace_rows(connection: sa.Connection, snapshot: Snapshot) -> int:
    tables, _ = _reflect_schema(connection)
    facts, counts = tables["facts"], tables["counts"]
    namespace_rows = connection.execute(facts.select().where(facts.c.id.in_(NAMESPACE_FACTS))).all()
    positions = connection.execute(counts.select().where(counts.c.name == "stream")).mappings().all()
    row_count = 0
    for name, table in tables.items():
        connection.execute(table.delete())
        row_count += _insert_rows(connection, table, snapshot.read_rows(name))
    _insert_rows(connection, facts, namespace_rows)
    # Clients hold these sequence numbers as cursors, and would skip new events that reused them.
    if positions:
        connection.execute(_UPSERT_MAX_COUNT, [dict(position) for position in positions])
    changes.invalidate_all_nodes(connection)
    return row_count


_UPSERT_MAX_COUNT = sa.text(
    "INSERT INTO counts (name, subject, value) VALUES (:name, :subject, :value) ON CONFLICT (name, subject) "
    "DO UPDATE SET value = excluded.value WHERE excluded.value > counts.value"
)


# No stream averages one event a millisecond, so the epoch time in ms exceeds every client's cursor.
_ADVANCE_CLIENT_STREAMS = sa.text(
    "INSERT INTO counts (name, subject, value) SELECT 'stream', id, :value "
    "FROM (SELECT id FROM nodes UNION SELECT id FROM users) AS subjects WHERE true "
    "ON CONFLICT (name, subject) DO UPDATE SET value = excluded.value WHERE excluded.value > counts.value"
)


def _lock_tables(connection: sa.Connection, tables: Iterable[sa.Table]) -> None:
    """Lock all `tables`, retrying on deadlock, since requests lock tables in any order."""
    names = ", ".join(connection.dialect.identifier_preparer.quote(table.name) for table in tables)
    while True:
        try:
            with connection.begin_nested():
                connection.exec_driver_sql(f"LOCK TABLE {names}")
            return
        except sa.exc.DBAPIError as error:
            if not is_deadlock(error):
                raise


def _insert_rows(connection: sa.Connection, table: sa.Table, rows: Iterable[Row]) -> int:
    names, row_count = table.columns.keys(), 0
    # COPY is ten times as fast as INSERT.
    if connection.dialect.name == "postgresql":
        driver: Any = connection.connection.driver_connection
        quote = connection.dialect.identifier_preparer.quote
        statement = f"COPY {quote(table.name)} ({', '.join(map(quote, names))}) FROM STDIN"
        with driver.cursor() as cursor, cursor.copy(statement) as copy:
            for row in rows:
                copy.write_row(row)
                row_count += 1
        return row_count
    for batch in itertools.batched(rows, _ROW_BATCH_SIZE, strict=False):
        connection.execute(table.insert(), [dict(zip(names, row, strict=True)) for row in batch])
        row_count += len(batch)
    return row_count


def _reflect_schema(connection: sa.Connection) -> tuple[dict[str, sa.Table], SchemaLayout]:
    """Reflect only the hub's tables. Reflection makes JSON columns copy as undecoded text."""
    metadata = sa.MetaData()
    metadata.reflect(
        connection, only=lambda name, _: name in schema.HUB_TABLES or name == schema.REVISION_TABLE
    )
    tables = dict(metadata.tables)
    revision = connection.execute(tables.pop(schema.REVISION_TABLE).select()).scalar_one()
    columns = {
        name: {column.name: column.type.python_type.__name__ for column in table.columns}
        for name, table in tables.items()
    }
    return tables, SchemaLayout(revision, columns)


@contextlib.contextmanager
def _open_transaction(hub: Hub, *, write: bool) -> Iterator[sa.Connection]:
    """Open a transaction on a dedicated connection, which has no idle timeout."""
    engine = sa.create_engine(hub.database.url, poolclass=sa.NullPool, hide_parameters=True)
    driver_error = engine.dialect.loaded_dbapi.Error
    try:
        with engine.begin() as connection:
            if hub.database.is_sqlite:
                connection.exec_driver_sql("PRAGMA busy_timeout=30000")
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            elif not write:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield connection
    except (sa.exc.DBAPIError, driver_error) as error:
        cause = getattr(error, "orig", error)
        raise CoveyError(
            f"Cannot use the database {hub.database.name}: {cause}", code="store_unavailable"
        ) from None
