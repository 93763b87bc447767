"""Detects whether any process is serving a database."""

import contextlib
import glob
import secrets
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock, Timeout

from covey.hub.core.hub import Hub


def get_listener_name(hub: Hub) -> str:
    """Return the notification channel's name. On PostgreSQL it is also the `application_name` of its
    connections.
    """
    return f"covey_{hub.blob_store.namespace}"


@contextlib.contextmanager
def hold_serving_lock(hub: Hub) -> Iterator[None]:
    """Hold a lock file next to an SQLite database. The operating system releases it however the process
    exits.
    """
    if not hub.database.is_sqlite:
        yield
        return
    # Called for its side effect: it removes the lock files of killed servers.
    is_database_served(hub)
    path = f"{hub.database.url.database}.serving-{secrets.token_hex(4)}"
    with FileLock(path):
        yield
    Path(path).unlink(missing_ok=True)


def is_database_served(hub: Hub) -> bool:
    if not hub.database.is_sqlite:
        query = sa.text("SELECT count(*) FROM pg_stat_activity WHERE application_name = :name")
        parameters = {"name": get_listener_name(hub)}
        return bool(hub.run_transaction(lambda tx: tx.connection.scalar(query, parameters), write=False))
    for path in glob.glob(f"{glob.escape(hub.database.url.database or '')}.serving-*"):
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            return True
        Path(path).unlink(missing_ok=True)
    return False
