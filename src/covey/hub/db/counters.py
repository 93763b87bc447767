"""Running totals (balances, loads, stream positions), so that no request has to aggregate history."""

from collections import Counter
from collections.abc import Collection, Iterable

import sqlalchemy as sa

from covey.hub.db.statements import InArray, PreparedQuery, WriteStatement
from covey.hub.db.tables import counts
from covey.hub.db.transaction import Transaction

Totals = Counter[tuple[str, str]]

STREAM = "stream"
"""The counter that numbers a stream's events."""

_SELECT_COUNTERS = PreparedQuery(
    counts.table.select().where(
        InArray(counts.c.name, sa.bindparam("names")), InArray(counts.c.subject, sa.bindparam("subjects"))
    )
)
_SELECT_SUM = PreparedQuery(
    sa.select(sa.func.sum(counts.c.value)).where(counts.c.name == sa.bindparam("name"))
)
_INCREMENT = (
    "INSERT INTO counts (name, subject, value) {} ON CONFLICT (name, subject) "
    "DO UPDATE SET value = counts.value + excluded.value RETURNING name, subject, value"
)
_INCREMENT_POSTGRES = _INCREMENT.format(
    "SELECT r->>0, r->>1, (r->>2)::bigint FROM jsonb_array_elements($1::jsonb) r"
)
_INCREMENT_SQLITE = _INCREMENT.format(
    "SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]') "
    "FROM json_each(?) WHERE true"
)


def increment_counter(tx: Transaction, name: str, subject: str, delta: int = 1) -> None:
    """Add `delta` to the counter `name` of `subject`. The row is written at commit."""
    key = name, subject
    tx.increments[key] = tx.increments.get(key, 0) + delta
    if name != STREAM and subject.startswith("node_"):
        tx.counted_node_ids.add(subject)


def read_counter(tx: Transaction, name: str, subject: str) -> int:
    row = counts.get_row(tx, name, subject)
    return (row.value if row else 0) + tx.increments[name, subject]


def read_counters(tx: Transaction, names: Collection[str], subjects: Collection[str]) -> Totals:
    totals = _build_totals(tx.fetch_rows(_SELECT_COUNTERS, names=tuple(names), subjects=tuple(subjects)))
    for key in ((name, subject) for name in names for subject in subjects) if tx.increments else ():
        if key in tx.increments:
            totals[key] += tx.increments[key]
    return totals


def read_stored_counters(tx: Transaction, names: Collection[str], subjects: Collection[str]) -> Totals:
    """Read counters without the pending increments of `tx`."""
    return _build_totals(
        tx.driver.execute_query(_SELECT_COUNTERS, names=tuple(names), subjects=tuple(subjects))
    )


def sum_counter(tx: Transaction, name: str) -> int:
    return int(tx.fetch_rows(_SELECT_SUM, name=name)[0][0] or 0)


def flush_with_counters(tx: Transaction) -> Totals:
    """Execute the pending writes and then the increments of `tx`. Return the new value of each changed
    counter, whose row stays locked until commit.
    """
    changes = [(*key, delta) for key, delta in sorted(tx.increments.items()) if delta]
    sql = _INCREMENT_POSTGRES if tx.driver.is_postgres else _INCREMENT_SQLITE
    statement = WriteStatement.bind_json(sql, changes, returns_rows=True) if changes else None
    return _build_totals(tx.unit_of_work.flush_writes(statement))


def _build_totals(rows: Iterable[tuple[str, str, int]]) -> Totals:
    return Counter({(name, subject): value for name, subject, value in rows})
