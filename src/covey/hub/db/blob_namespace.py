"""Decides which prefix of the blob store a database owns, and may therefore delete from.

The namespace is stored in the database, so a copy made with `cp` or `pg_dump` starts with the original's. The
database therefore also stores its own identity. If that differs when a hub is served, the database is a copy:
it takes a new namespace, and keeps read access to the old one until a sweep has copied its blobs.
"""

import logging
import secrets

import sqlalchemy as sa

from covey.hub.db.blob_store import BlobStore
from covey.hub.db.engine import Database
from covey.hub.db.tables import Fact, facts
from covey.hub.db.transaction import Transaction

log = logging.getLogger("covey.hub")

_NAMESPACE_FACT, _OWNER_FACT, _INHERITED_FACT = "shelf", "namespace_owner", "inherited_namespaces"
NAMESPACE_FACTS = (_NAMESPACE_FACT, _OWNER_FACT, _INHERITED_FACT)
"""The facts that describe one database rather than the hub's data. A backup omits them."""

# Without an owner fact, only the database in the default layout is certain to be the original.
_DEFAULT_OWNER = "hub.db"


def create_namespace(tx: Transaction, database: Database, store: BlobStore) -> None:
    """Give a new `database` its namespace."""
    if facts.insert_if_absent(tx, Fact(_NAMESPACE_FACT, secrets.token_hex(8))):
        _write_fact(tx, _OWNER_FACT, _compute_owner(tx, database, store))


def load_namespaces(tx: Transaction, store: BlobStore) -> None:
    """Point `store` at the namespaces that the database records."""
    store.namespace = facts.require_row(tx, _NAMESPACE_FACT).value
    store.inherited_namespaces = _read_fact(tx, _INHERITED_FACT, "").split()


def claim_namespace(tx: Transaction, database: Database, store: BlobStore) -> bool:
    """Give `database` a new namespace if it is a copy, and return whether it was."""
    namespace = facts.require_row(tx, _NAMESPACE_FACT, lock=True).value
    owner = _compute_owner(tx, database, store)
    is_copy = owner != _read_fact(tx, _OWNER_FACT, _DEFAULT_OWNER)
    if is_copy:
        log.warning(
            "%s was copied, moved or upgraded. It will copy its files from %s/%s and never delete from there",
            database.name,
            store.location,
            namespace,
            extra={"action": "new_namespace"},
        )
        _write_fact(tx, _NAMESPACE_FACT, secrets.token_hex(8))
        _write_fact(tx, _INHERITED_FACT, f"{namespace} {_read_fact(tx, _INHERITED_FACT, '')}")
        _write_fact(tx, _OWNER_FACT, owner)
    load_namespaces(tx, store)
    return is_copy


def _compute_owner(tx: Transaction, database: Database, store: BlobStore) -> str:
    """Return a value that every process serving `database` computes alike, and a copy's process does not."""
    if database.path is None:
        query = sa.text(
            "SELECT concat_ws(':', system_identifier, pg_database.oid, 'facts'::regclass::oid) "
            "FROM pg_control_system(), pg_database WHERE datname = current_database()"
        )
        return str(tx.connection.scalar(query))
    path = database.path.resolve()
    # A directory that holds both the database and its blobs can be moved or copied as a whole.
    if store.directory and store.directory.resolve().parent == path.parent:
        return path.name
    return f"{path}:{path.stat().st_ino}"


def _read_fact(tx: Transaction, name: str, default: str) -> str:
    fact = facts.get_row(tx, name)
    return fact.value if fact else default


def _write_fact(tx: Transaction, name: str, value: str) -> None:
    if not facts.insert_if_absent(tx, fact := Fact(name, value)):
        facts.update_row(tx, fact, value=value)
