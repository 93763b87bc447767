"""Batches a transaction's writes into one statement per table and set of columns."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from covey.hub.conversions import encode_json
from covey.hub.db.statements import WriteStatement

Key = tuple[Any, ...]
_POSTGRES_CASTS = {int: "numeric", float: "float8", bool: "boolean"}


class TableSchema:
    """The table metadata needed to build write statements."""

    def __init__(self, table: sa.Table, key: Sequence[str], json_columns: Iterable[str]) -> None:
        self.table, self.name, self.key, self.json_columns = (
            table,
            table.name,
            tuple(key),
            frozenset(json_columns),
        )
        self.columns = tuple(table.c.keys())
        self.column_indexes = {name: index for index, name in enumerate(self.columns)}


class PendingWrite(NamedTuple):
    """One buffered insert, update or delete."""

    schema: TableSchema
    kind: Literal["insert", "update", "discard"]
    key: Key
    """For a discard: a column, and the value that it has in the rows to delete."""
    values: Any
    """A new row as a tuple, or the changed columns as a dict."""


def build_statements(writes: Sequence[PendingWrite], *, is_postgres: bool) -> Iterator[WriteStatement]:
    """Yield statements with the same effect as running `writes` in order, sorted by table and key."""
    for schema, table_writes in sorted(_group_by_table(writes).items(), key=lambda pair: pair[0].name):
        for column, values in table_writes.discards.items():
            yield WriteStatement.bind_json(_build_delete_sql(schema, column, is_postgres), list(values))
        if table_writes.inserts:
            yield _build_write(schema, schema.columns, table_writes.inserts[::-1], True, is_postgres)
        updates_by_columns: dict[tuple[str, ...], list[list[Any]]] = defaultdict(list)
        for key, changes in sorted(table_writes.updates.items()):
            updates_by_columns[tuple(changes)].append([*changes.values(), *key])
        for columns, rows in updates_by_columns.items():
            yield _build_write(schema, columns, rows, False, is_postgres)


class _TableWrites:
    def __init__(self) -> None:
        self.discards: dict[str, set[str]] = defaultdict(set)
        self.inserts: list[list[Any]] = []
        self.updates: dict[Key, dict[str, Any]] = {}


def _group_by_table(writes: Sequence[PendingWrite]) -> dict[TableSchema, _TableWrites]:
    """Iterate in reverse, so that later updates and deletes are folded into each inserted row."""
    tables: dict[TableSchema, _TableWrites] = defaultdict(_TableWrites)
    for schema, kind, key, values in reversed(writes):
        table = tables[schema]
        if kind == "update":
            table.updates[key] = values | table.updates.get(key, {})
        elif kind == "discard":
            table.discards[key[0]].add(key[1])
        else:
            row = list(values)
            for name, value in table.updates.pop(key, {}).items():
                row[schema.column_indexes[name]] = value
            if not (
                table.discards and any(row[schema.column_indexes[c]] in v for c, v in table.discards.items())
            ):
                table.inserts.append(row)
    return tables


def _build_write(
    schema: TableSchema, columns: tuple[str, ...], rows: list[list[Any]], is_insert: bool, is_postgres: bool
) -> WriteStatement:
    for index, name in enumerate(columns):
        if name in schema.json_columns:
            for row in rows:
                row[index] = encode_json(row[index]).decode()
    if is_postgres:
        return WriteStatement.bind_json(_build_postgres_sql(schema, columns, is_insert), rows)
    return WriteStatement(_build_sqlite_sql(schema, columns, is_insert), rows)


@functools.cache
def _build_sqlite_sql(schema: TableSchema, columns: tuple[str, ...], is_insert: bool) -> str:
    if is_insert:
        return (
            f"INSERT INTO {schema.name} ({_join_columns(columns)}) VALUES ({', '.join('?' * len(columns))})"
        )
    changes, where = ([f'"{name}" = ?' for name in names] for names in (columns, schema.key))
    return f"UPDATE {schema.name} SET {', '.join(changes)} WHERE {' AND '.join(where)}"


@functools.cache
def _build_postgres_sql(schema: TableSchema, columns: tuple[str, ...], is_insert: bool) -> str:
    """PostgreSQL receives the rows as one JSON array, which is far cheaper than one parameter per value."""

    def build_field(index: int, name: str) -> str:
        column_type = schema.table.c[name].type
        is_text = isinstance(column_type, sa.TypeDecorator)
        cast = "text" if is_text else _POSTGRES_CASTS[column_type.python_type]
        return f"(r->>{index})::{cast}" + ("::bigint" if cast == "numeric" else "")

    source = "FROM jsonb_array_elements($1::jsonb) AS given(r)"
    fields = [build_field(index, name) for index, name in enumerate(columns)]
    if is_insert:
        return f"INSERT INTO {schema.name} ({_join_columns(columns)}) SELECT {', '.join(fields)} {source}"
    changes = [f'"{name}" = {value}' for name, value in zip(columns, fields, strict=True)]
    keys = [(name, build_field(index, name)) for index, name in enumerate(schema.key, len(columns))]
    # ANY prevents a hash join, which would scan the whole table under a plan cached while it was small.
    where = [f'"{name}" = ANY(ARRAY[{value}])' for name, value in keys]
    return f"UPDATE {schema.name} SET {', '.join(changes)} {source} WHERE {' AND '.join(where)}"


@functools.cache
def _build_delete_sql(schema: TableSchema, column: str, is_postgres: bool) -> str:
    if not is_postgres:
        return f'DELETE FROM {schema.name} WHERE "{column}" IN (SELECT value FROM json_each(?))'
    condition = f'"{column}" = ANY(ARRAY(SELECT json_array_elements_text($1::json)))'
    unlocked_rows = f"SELECT ctid FROM {schema.name} WHERE {condition} FOR UPDATE SKIP LOCKED"
    return f"DELETE FROM {schema.name} WHERE ctid = ANY(ARRAY({unlocked_rows}))"


def _join_columns(columns: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in columns)
