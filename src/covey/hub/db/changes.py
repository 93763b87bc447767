"""Change tracking for nodes, so that a process can cache them all and reload only those that changed.

A commit gives its changed nodes a version above every committed version. It takes no shared lock, so versions
can commit out of order, and a reader must reread a short window.
"""

import time

import sqlalchemy as sa

from covey.hub.db.statements import PreparedQuery, WriteStatement
from covey.hub.db.tables import node_changes, nodes
from covey.hub.db.transaction import Transaction

ALL_NODES = ""

_SELECT_AFTER = PreparedQuery(
    node_changes.table.select().where(node_changes.c.number > sa.bindparam("after"))
)
_SELECT_LATEST = PreparedQuery(sa.select(sa.func.coalesce(sa.func.max(node_changes.c.number), 0)))
_UPSERT_VERSION = (
    "INSERT INTO node_changes (node_id, number) "
    "SELECT value, (SELECT coalesce(max(number), 0) + 1 FROM node_changes) FROM {} WHERE true "
    "ON CONFLICT (node_id) DO UPDATE SET number = CASE WHEN excluded.number > node_changes.number "
    "THEN excluded.number ELSE node_changes.number + 1 END"
)


def get_changed_node_ids(tx: Transaction) -> set[str]:
    """Return the nodes whose row or counters `tx` changed, excluding event stream counters.

    Counter changes of a non-listening node are also excluded: they rarely affect ranking, and are reloaded
    with its next change.
    """
    counted_ids = {
        name
        for name in tx.counted_node_ids
        if not (node := nodes.get_cached_row(tx, name)) or node.is_listener
    }
    return counted_ids.union(node_id for (node_id,) in tx.unit_of_work.tables[nodes.table.name].written_keys)


def build_version_statement(tx: Transaction) -> WriteStatement | None:
    """Return the statement that gives a new version to each node that `tx` changed, if there is any."""
    if not (changed_ids := get_changed_node_ids(tx)):
        return None
    id_source = "json_array_elements_text($1::json)" if tx.driver.is_postgres else "json_each(?)"
    return WriteStatement.bind_json(_UPSERT_VERSION.format(id_source), sorted(changed_ids))


def invalidate_all_nodes(connection: sa.Connection) -> None:
    """Make every process reload all nodes, as is required after a restore."""
    table = node_changes.table
    connection.execute(table.delete())
    # Versions increase by one per commit, so the time in microseconds exceeds any version that a process has
    # seen.
    connection.execute(table.insert().values(node_id=ALL_NODES, number=time.time_ns() // 1000))


def read_changes_after(tx: Transaction, version: int) -> dict[str, int]:
    return dict(tx.driver.execute_query(_SELECT_AFTER, after=version))


def get_latest_version(tx: Transaction) -> int:
    version: int = tx.driver.execute_query(_SELECT_LATEST)[0][0]
    return version
