"""Gives SQLite's query planner fixed statistics for indexes with low selectivity.

SQLite collects none by default, so it rates an index on a task's state as highly as one on its run. The
values are fixed rather than measured, so that a query has the same plan on a new hub as on a large one.
"""

import itertools

import sqlalchemy as sa

from covey.hub.db.repository import metadata

_LOW_CARDINALITY_COLUMNS = {"state", "status", "mode", "role", "queue", "reserved_for", "preferred"}
_ASSUMED_ROW_COUNT = 1_000_000


def write_index_statistics(connection: sa.Connection) -> None:
    statistics = [
        (table.name, index.name, _format_statistic(index))
        for table in metadata.tables.values()
        for index in table.indexes
        if index.columns[0].name in _LOW_CARDINALITY_COLUMNS
    ]
    # Creates sqlite_stat1.
    connection.exec_driver_sql("ANALYZE sqlite_schema")
    connection.exec_driver_sql("DELETE FROM sqlite_stat1")
    connection.exec_driver_sql("INSERT INTO sqlite_stat1 VALUES (?, ?, ?)", statistics)
    # Reloads sqlite_stat1.
    connection.exec_driver_sql("ANALYZE sqlite_schema")


def _format_statistic(index: sa.Index) -> str:
    """Return the total row count, then the rows per distinct value of each column prefix of `index`."""
    rows = itertools.accumulate(
        index.columns,
        lambda rows, column: rows // 100 if column.name in _LOW_CARDINALITY_COLUMNS else 1,
        initial=_ASSUMED_ROW_COUNT,
    )
    return " ".join(map(str, rows))
