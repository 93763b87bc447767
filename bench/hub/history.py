"""Builds a large history by copying the rows of one real bounty inside the database."""

import sqlalchemy as sa

from covey.hub.db import tables

BATCH_SIZE = 20_000
# All suffixes have the same number of digits, so the ids sort in order.
_FIRST_SUFFIX = 10**8
_RUN_ID_COLUMNS = {
    tables.runs: "id",
    tables.tasks: "run_id",
    tables.assignments: "run_id",
    tables.submissions: "run_id",
    tables.transfers: "run_id",
    tables.counts: "subject",
    tables.jobs: "subject",
    tables.outcomes: "id",
    tables.memories: "source_id",
}


def add_copies(hub, run_id, count):
    """Add `count` copies of the run `run_id`. Events are omitted, as they would be after `hub_event_days`."""

    def read_template(tx):
        rows = {
            repository: repository.find_rows(tx, **{column_name: run_id})
            for repository, column_name in _RUN_ID_COLUMNS.items()
        }
        memory_ids = [row.id for row in rows[tables.memories]]
        return rows | {tables.memory_terms: tables.memory_terms.find_rows(tx, memory_id=memory_ids)}

    rows = hub.run_transaction(read_template)
    ids = {row.id for table_rows in rows.values() for row in table_rows if hasattr(row, "id")}
    ids |= {row.asset_id for row in rows[tables.submissions]}
    for start in range(0, count, BATCH_SIZE):
        numbers = range(_FIRST_SUFFIX + start, _FIRST_SUFFIX + min(start + BATCH_SIZE, count))
        hub.run_transaction(
            lambda tx, numbers=numbers: _insert_copies(tx, rows, ids, numbers, _FIRST_SUFFIX + count)
        )
    hub.run_transaction(
        lambda tx: None if hub.database.is_sqlite else tx.connection.exec_driver_sql("ANALYZE")
    )


def _insert_copies(tx, rows, ids, numbers, last):
    first = sa.select(sa.literal(numbers[0], sa.BigInteger).label("n")).cte(recursive=True)
    series = first.union_all(sa.select(first.c.n + 1).where(first.c.n < numbers[-1]))

    def build_field(column, value):
        literal = sa.literal(value, column.type)
        if column.name == "created_at":
            return literal - (last - series.c.n) * 100
        return (
            literal.concat(sa.cast(series.c.n, sa.Text))
            if isinstance(value, str) and value in ids
            else literal
        )

    for repository, table_rows in rows.items():
        for row in table_rows:
            copies = sa.select(*(build_field(column, getattr(row, column.name)) for column in repository.c))
            tx.connection.execute(repository.table.insert().from_select(list(repository.c), copies))
