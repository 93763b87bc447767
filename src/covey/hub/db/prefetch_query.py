"""Caches rows of several tables in a transaction. On PostgreSQL that takes one statement."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from covey.hub.db.repository import Repository
from covey.hub.db.statements import InArray, PreparedQuery
from covey.hub.db.transaction import Transaction


class Lookup(NamedTuple):
    """The rows of `repository` whose `column` is among the values of `source`."""

    repository: Repository[Any]
    column: str
    source: str | sa.Column[Any]
    """The name of a parameter, or a column of the rows of an earlier lookup."""


class PrefetchQuery:
    """Reads several lookups, each of a different table, so that later reads of their rows need no query."""

    def __init__(self, *lookups: Lookup) -> None:
        self._lookups = lookups

    def prefetch_rows(self, tx: Transaction, **parameters: Collection[str]) -> None:
        if any(tx.unit_of_work.tables[lookup.repository.table.name].dirty_keys for lookup in self._lookups):
            tx.unit_of_work.flush_writes()
        distinct_values = {name: tuple(set(values)) for name, values in parameters.items()}
        rows_by_table: dict[sa.FromClause, list[Any]] = {}
        for (repository, column, source), raw_rows in zip(
            self._lookups, self._fetch_rows(tx, distinct_values), strict=True
        ):
            rows = rows_by_table[repository.table] = repository.decode_rows(raw_rows)
            values = (
                distinct_values[source]
                if isinstance(source, str)
                else [getattr(row, source.name) for row in rows_by_table[source.table]]
            )
            repository.cache_rows(tx, column, values, rows)

    def _fetch_rows(self, tx: Transaction, values: dict[str, tuple[str, ...]]) -> list[Sequence[Any]]:
        """Return the driver's rows for each lookup."""
        if not tx.driver.has_round_trips:
            return [tx.driver.execute_query(query, **values) for query in self._separate_queries]
        joined_rows = tx.driver.execute_query(self._joined_query, **values)
        results: list[Sequence[Any]] = []
        start = 0
        for lookup in self._lookups:
            columns = lookup.repository.c.keys()
            end, match_index = start + len(columns), start + columns.index(lookup.column)
            results.append([row[start:end] for row in joined_rows if row[match_index] is not None])
            start = end
        return results

    @functools.cached_property
    def _separate_queries(self) -> list[PreparedQuery]:
        return [PreparedQuery(select) for select in self._build_selects()]

    @functools.cached_property
    def _joined_query(self) -> PreparedQuery:
        """Each result row has the columns of one lookup's row, and NULL in those of all other lookups."""
        first, *others = (select.subquery() for select in self._build_selects())
        joined: sa.FromClause = first
        for other in others:
            joined = joined.join(other, sa.false(), full=True)
        return PreparedQuery(sa.select(sa.text("*")).select_from(joined))

    def _build_selects(self) -> list[sa.Select[Any]]:
        selects: dict[sa.FromClause, sa.Select[Any]] = {}
        for repository, column, source in self._lookups:
            values = (
                sa.bindparam(source)
                if isinstance(source, str)
                else selects[source.table].with_only_columns(source).scalar_subquery()
            )
            selects[repository.table] = repository.table.select().where(InArray(repository.c[column], values))
        return list(selects.values())
