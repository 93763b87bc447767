"""Typed access to a table whose rows are structs. The struct defines the columns."""

import functools
import operator
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from types import NoneType, UnionType
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import astuple, replace
from sqlalchemy.dialects import postgresql, sqlite

from covey.hub.conversions import encode_json
from covey.hub.db.statements import InArray, PreparedQuery, sanitize_text
from covey.hub.db.transaction import Transaction
from covey.hub.db.write_batch import Key, PendingWrite, TableSchema
from covey.protocol.canonical_json import parse_json

Condition = sa.ColumnElement[bool]

metadata = sa.MetaData()
_ANY_ROW: Key = ()
_INSERT_BY_DIALECT: dict[str, Any] = {"sqlite": sqlite.insert, "postgresql": postgresql.insert}


class _TextType(sa.TypeDecorator[str]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and sanitize_text(value)


class _JsonType(sa.TypeDecorator[Any]):
    impl = sa.Text
    cache_ok = True

    def __init__(self, value_type: Any) -> None:
        super().__init__()
        self.value_type = value_type
        self._decode = msgspec.json.Decoder(value_type).decode

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        return encode_json(value).decode()

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return self.decode_value(value)

    def decode_values(self, values: Collection[str]) -> list[Any]:
        """A faster `decode_value` for a whole column."""
        try:
            return list(map(self._decode, values))
        except msgspec.DecodeError:
            return list(map(self.decode_value, values))

    def decode_value(self, value: str) -> Any:
        try:
            return self._decode(value)
        # msgspec rejects lone surrogates.
        except msgspec.DecodeError:
            return msgspec.convert(parse_json(value), self.value_type)


_SCALAR_TYPES: dict[Any, Any] = {str: _TextType, int: sa.BigInteger, float: sa.Double, bool: sa.Boolean}


def _build_column(field: msgspec.structs.FieldInfo) -> sa.Column[Any]:
    member_types = typing.get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
    scalar = _SCALAR_TYPES.get(member_types[0])
    nullable = bool(scalar) and NoneType in member_types
    return sa.Column(field.name, scalar or _JsonType(field.type), nullable=nullable)


def _build_index(table_name: str, definition: str) -> sa.Index:
    columns, _, condition = definition.partition(" WHERE ")
    name = f"{table_name}_by_{columns.replace(' ', '_')}"
    if not condition:
        return sa.Index(name, *columns.split())
    return sa.Index(
        name, *columns.split(), postgresql_where=sa.text(condition), sqlite_where=sa.text(condition)
    )


class Repository[Row: msgspec.Struct]:
    """Reads and writes one table through the transaction's unit of work.

    `key` and each of `indexes` are space-separated column names. An index may end in a WHERE clause. Reads
    return copies, and see all earlier writes of their transaction.
    """

    def __init__(self, name: str, row_type: type[Row], key: str = "id", indexes: Sequence[str] = ()) -> None:
        self._name, self._row_type, self._key_columns = name, row_type, tuple(key.split())
        self.table = sa.Table(
            name,
            metadata,
            *(_build_column(field) for field in msgspec.structs.fields(row_type)),
            sa.PrimaryKeyConstraint(*self._key_columns),
            *(_build_index(name, index) for index in indexes),
        )
        self.c = self.table.c
        column_types = [column.type for column in self.c]
        self._schema = TableSchema(
            self.table, self._key_columns, [c.name for c in self.c if isinstance(c.type, _JsonType)]
        )
        self._text_columns = frozenset(column.name for column in self.c if isinstance(column.type, _TextType))
        self._get_texts = operator.attrgetter(*self._text_columns, self._key_columns[0])
        self._get_key = _make_tuple_getter(self._key_columns)
        self._decoders: list[tuple[int, Callable[[Any], Iterable[Any]]]] = [
            *(
                (position, column_type.decode_values)
                for position, column_type in enumerate(column_types)
                if isinstance(column_type, _JsonType)
            ),
            *(
                (position, functools.partial(map, bool))
                for position, column_type in enumerate(column_types)
                if isinstance(column_type, sa.Boolean)
            ),
        ]
        # Building a statement costs more than running it, so each is cached.
        self._get_select = functools.cache(self._build_select)
        self._get_query = functools.cache(self._build_query)
        self._get_skip_locked_query = functools.cache(self._build_skip_locked_query)
        self._get_insert_if_absent = functools.cache(self._build_insert_if_absent)

    def get_row(self, tx: Transaction, *key: object, lock: bool = False) -> Row | None:
        """Return the row with primary key `key`, or None. With `lock`, lock it until commit."""
        cache = tx.unit_of_work.tables[self._name]
        if key not in cache.rows or (lock and key not in cache.locked_keys):
            if key in cache.dirty_keys or _ANY_ROW in cache.dirty_keys:
                tx.unit_of_work.flush_writes()
            rows = self._fetch_rows(
                tx, self._get_query(self._key_columns, (), "", False, lock), self._key_columns, key
            )
            if lock:
                self._record_locks(tx, rows)
            cache.rows[key] = rows[0] if rows else None
        row: Row | None = cache.rows[key]
        return row and replace(row)

    def get_rows_by_id(self, tx: Transaction, ids: Iterable[str]) -> dict[str, Row]:
        """Return the rows that exist among `ids`, by id. Those that are not cached take one query."""
        (column,), distinct_ids = self._key_columns, dict.fromkeys(ids)
        self.prefetch_rows(tx, column, [key for key in distinct_ids if not self.is_cached(tx, column, key)])
        return {key: row for key in distinct_ids if (row := self.get_row(tx, key))}

    def get_cached_row(self, tx: Transaction, *key: object) -> Row | None:
        """Return the row with primary key `key` if `tx` has cached it. Do not mutate it."""
        return tx.unit_of_work.tables[self._name].rows.get(key)

    def require_row(self, tx: Transaction, *key: object, lock: bool = False) -> Row:
        """Return a row that must exist because another row references it. Raise LookupError otherwise."""
        row = self.get_row(tx, *key, lock=lock)
        if row is None:
            raise LookupError(f"{self.table.name} has no row {key}")
        return row

    def lock_in_order(self, tx: Transaction, *key: object) -> Row | None:
        """Lock the row with `key`, blocking only if it sorts after all rows already locked.

        Return None if the row is missing or cannot be locked. Transactions that block in one order cannot
        deadlock.
        """
        cache = tx.unit_of_work.tables[self._name]
        if key in cache.locked_keys or all(locked_key < key for locked_key in cache.locked_keys):
            return self.get_row(tx, *key, lock=True)
        if cache.dirty_keys:
            tx.unit_of_work.flush_writes()
        if not (rows := self._fetch_rows(tx, self._get_skip_locked_query(), self._key_columns, key)):
            return None
        self._record_locks(tx, rows)
        cache.rows[key] = rows[0]
        return replace(rows[0])

    def find_rows(
        self, tx: Transaction, *where: Condition, order: str = "", limit: int | None = None, **filters: Any
    ) -> list[Row]:
        """Return the rows that match `where` and `filters`. A list of strings in `filters` matches any of
        them.

        `order` is space-separated column names, where a leading minus sorts descending.
        """
        if not where and (rows := self._find_cached(tx, filters, order)) is not None:
            return rows[:limit]
        list_columns = tuple(name for name, value in filters.items() if type(value) is list)
        if where:
            where += tuple(self.c[name].in_(filters.pop(name)) for name in list_columns)
            return self.select_rows(
                tx, self._get_select(tuple(filters), (), order).where(*where).limit(limit), filters
            )
        values = filters | {name: tuple(filters[name]) for name in list_columns} if list_columns else filters
        query = self._get_query(tuple(filters), list_columns, order, limit is not None, False)
        return self.select_rows(tx, query, values if limit is None else values | {"_limit": limit})

    def select_rows(
        self, tx: Transaction, query: PreparedQuery | sa.Executable, values: dict[str, Any] | None = None
    ) -> list[Row]:
        """Run `query`, which selects whole rows. It may lock them only if it is a PreparedQuery with `locks`
        set.
        """
        if isinstance(query, PreparedQuery):
            return [replace(row) for row in tx.fetch_cached(query, values or {}, self.decode_rows)]
        return [self._row_type(*row) for row in _execute_statement(tx, query, values).all()]

    def prefetch_rows(
        self, tx: Transaction, column: str, values: Iterable[str], *, lock: bool = False
    ) -> list[Row]:
        """Read and cache the rows whose `column` is in `values`, so that later lookups need no query.

        With `lock`, rows are locked in primary key order.
        """
        cache, distinct_values = tx.unit_of_work.tables[self._name], tuple(set(values))
        if self._key_columns == (column,) and all((value,) in cache.locked_keys for value in distinct_values):
            return [self.require_row(tx, value) for value in distinct_values]
        if not distinct_values:
            return []
        if cache.dirty_keys:
            tx.unit_of_work.flush_writes()
        query = self._get_query(
            (column,), (column,), " ".join(self._key_columns) if lock else "", False, lock
        )
        rows = self._fetch_rows(tx, query, (column,), (distinct_values,))
        if lock:
            self._record_locks(tx, rows)
        self.cache_rows(tx, column, distinct_values, rows)
        return [replace(row) for row in rows]

    def cache_rows(self, tx: Transaction, column: str, values: Collection[str], rows: Iterable[Row]) -> None:
        """Cache `rows` as all the rows whose `column` is in `values`."""
        cache = tx.unit_of_work.tables[self._name]
        self.mark_absent(tx, column, values)
        for row in rows:
            cache.rows[key := self._get_key(row)] = row
            if self._key_columns != (column,):
                cache.keys_by_column[column].setdefault(getattr(row, column), []).append(key)

    def is_cached(self, tx: Transaction, column: str, value: str) -> bool:
        """Return whether `tx` has cached all the rows whose `column` equals `value`."""
        cache = tx.unit_of_work.tables[self._name]
        if self._key_columns == (column,):
            return (value,) in cache.rows
        return value in cache.keys_by_column.get(column, ())

    def mark_absent(self, tx: Transaction, column: str, values: Collection[str]) -> None:
        """Cache that no row has any of `values` in `column`, as for a newly generated id."""
        cache = tx.unit_of_work.tables[self._name]
        if self._key_columns == (column,):
            cache.rows |= {(value,): None for value in values}
        else:
            cache.keys_by_column.setdefault(column, {}).update({value: [] for value in values})

    def count_rows(self, tx: Transaction, *where: Condition) -> int:
        row_count: int = _execute_statement(
            tx, sa.select(sa.func.count()).select_from(self.table).where(*where)
        ).scalar_one()
        return row_count

    def insert_rows(self, tx: Transaction, *rows: Row) -> None:
        cache, pending_writes = tx.unit_of_work.tables[self._name], tx.unit_of_work.pending_writes
        cache.query_results.clear()
        for source_row in rows:
            row = self._sanitize_row(source_row)
            cache.rows[key := self._get_key(row)] = row
            cache.locked_keys.add(key)
            cache.dirty_keys.add(key)
            cache.written_keys.add(key)
            for column, groups in cache.keys_by_column.items():
                if (group := groups.get(getattr(row, column))) is not None:
                    group.append(key)
            pending_writes.append(PendingWrite(self._schema, "insert", key, astuple(row)))

    def append_rows(self, tx: Transaction, rows: Iterable[Row]) -> None:
        """A cheaper `insert_rows` that skips the cache, for hub-generated rows that are rarely read back."""
        self._invalidate_cache(tx)
        tx.unit_of_work.pending_writes += [
            PendingWrite(self._schema, "insert", _ANY_ROW, astuple(row)) for row in rows
        ]

    def insert_if_absent(self, tx: Transaction, row: Row) -> bool:
        """Insert `row` and return True, unless its key exists. Blocks on a concurrent insert of that key."""
        insert = self._get_insert_if_absent(tx.driver.dialect.name)
        is_new = bool(_execute_statement(tx, insert, msgspec.structs.asdict(row)).all())
        if is_new:
            tx.unit_of_work.tables[self._name].evict_unlocked()
            tx.unit_of_work.tables[self._name].written_keys.add(self._get_key(row))
        else:
            tx.unit_of_work.evict_unlocked()
        return is_new

    def update_row(self, tx: Transaction, row: Row, **changes: Any) -> None:
        """Apply `changes` to the database and to `row`."""
        if not changes:
            return
        cache, key = tx.unit_of_work.tables[self._name], self._get_key(row)
        cached_row = cache.rows.get(key)
        # The key may be raw client text, so sanitise it to its stored form.
        if cached_row is None:
            key = tuple(sanitize_text(part) if type(part) is str else part for part in key)
            cached_row = cache.rows.get(key)
        for name, value in changes.items():
            setattr(row, name, value)
            if value and name in self._text_columns:
                changes[name] = value = sanitize_text(value)
            if cached_row:
                setattr(cached_row, name, value)
            cache.keys_by_column.pop(name, None)
        cache.query_results.clear()
        cache.dirty_keys.add(key)
        cache.written_keys.add(key)
        tx.unit_of_work.pending_writes.append(PendingWrite(self._schema, "update", key, changes))

    def delete_rows(self, tx: Transaction, *where: Condition) -> int:
        return tx.connection.execute(self.table.delete().where(*where)).rowcount

    def delete_unlocked(self, tx: Transaction, column: str, value: str) -> None:
        """Delete the rows whose `column` equals `value`, skipping those locked by another transaction."""
        self._invalidate_cache(tx)
        tx.unit_of_work.pending_writes.append(PendingWrite(self._schema, "discard", (column, value), None))

    def decode_rows(self, raw_rows: Iterable[Sequence[Any]]) -> list[Row]:
        """Convert the driver's `raw_rows` to structs."""
        if not (columns := list[Iterable[Any]](zip(*raw_rows, strict=True))):
            return []
        for index, decode in self._decoders:
            columns[index] = decode(columns[index])
        return list(map(self._row_type, *columns, strict=True))

    def _invalidate_cache(self, tx: Transaction) -> None:
        """Make the next read of this table query the database."""
        cache = tx.unit_of_work.tables[self._name]
        cache.locked_keys.clear()
        cache.evict_unlocked()
        cache.dirty_keys.add(_ANY_ROW)

    def _fetch_rows(
        self, tx: Transaction, query: PreparedQuery, names: Sequence[str], values: Key
    ) -> list[Row]:
        return self.decode_rows(tx.driver.execute_query(query, **dict(zip(names, values, strict=True))))

    def _record_locks(self, tx: Transaction, rows: list[Row]) -> None:
        tx.unit_of_work.evict_unlocked()
        tx.unit_of_work.tables[self._name].locked_keys.update(map(self._get_key, rows))

    def _find_cached(self, tx: Transaction, filters: dict[str, Any], order: str) -> list[Row] | None:
        cache = tx.unit_of_work.tables[self._name]
        if not cache.keys_by_column or list in map(type, filters.values()):
            return None
        for column, value in filters.items():
            if (keys := cache.keys_by_column.get(column, {}).get(value)) is not None:
                rows = [replace(cache.rows[key]) for key in keys]
                if len(filters) > 1:
                    rows = [row for row in rows if all(getattr(row, n) == v for n, v in filters.items())]
                for name in reversed(order.split()) if len(rows) > 1 else ():
                    rows.sort(key=operator.attrgetter(name.lstrip("-")), reverse=name[0] == "-")
                return rows
        return None

    def _sanitize_row(self, source_row: Row) -> Row:
        row = replace(source_row)
        text = "".join(filter(None, self._get_texts(row)))
        if "\0" in text or not text.isascii():
            for name in self._text_columns:
                setattr(row, name, (value := getattr(row, name)) and sanitize_text(value))
        return row

    def _build_select(
        self, filters: tuple[str, ...], list_columns: tuple[str, ...], order: str
    ) -> sa.Select[Any]:
        query = self.table.select().where(
            *(
                InArray(self.c[n], sa.bindparam(n)) if n in list_columns else self.c[n] == sa.bindparam(n)
                for n in filters
            )
        )
        return query.order_by(*(self.c[n[1:]].desc() if n[0] == "-" else self.c[n] for n in order.split()))

    def _build_query(
        self, filters: tuple[str, ...], list_columns: tuple[str, ...], order: str, has_limit: bool, lock: bool
    ) -> PreparedQuery:
        query = self._get_select(filters, list_columns, order).limit(
            sa.bindparam("_limit") if has_limit else None
        )
        return PreparedQuery(query.with_for_update() if lock else query, locks=lock)

    def _build_skip_locked_query(self) -> PreparedQuery:
        return PreparedQuery(
            self._get_select(self._key_columns, (), "").with_for_update(skip_locked=True), locks=True
        )

    def _build_insert_if_absent(self, dialect: str) -> Any:
        return (
            _INSERT_BY_DIALECT[dialect](self.table)
            .on_conflict_do_nothing()
            .returning(self.c[self._key_columns[0]])
        )


def _execute_statement(
    tx: Transaction, statement: sa.Executable, values: dict[str, Any] | None = None
) -> sa.Result[Any]:
    tx.unit_of_work.flush_writes()
    return tx.driver.connection.execute(statement, values)


def _make_tuple_getter(names: Sequence[str]) -> Callable[[Any], Key]:
    getter = operator.attrgetter(*names)
    return getter if len(names) > 1 else lambda row: (getter(row),)
