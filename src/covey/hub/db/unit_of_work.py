"""The read cache and pending writes of one transaction.

Writes are buffered until commit, or until a query could observe them. Reads are cached until the transaction
acquires a new lock, since the guarded rows may have changed while it was blocked.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey.hub.db import write_batch
from covey.hub.db.statements import Driver, WriteStatement
from covey.hub.db.write_batch import Key, PendingWrite


class TableCache:
    """The cached rows and query results of one table. Readers get copies of the rows."""

    def __init__(self) -> None:
        self.rows: dict[Key, Any] = {}
        """None for a row that does not exist."""
        self.keys_by_column: dict[str, dict[Any, list[Key]]] = {}
        """For each column and value, the keys of all matching rows."""
        self.query_results: dict[Any, list[Any]] = {}
        self.locked_keys: set[Key] = set()
        self.dirty_keys: set[Key] = set()
        self.written_keys: set[Key] = set()

    def evict_unlocked(self) -> None:
        self.rows = {key: self.rows[key] for key in self.locked_keys if key in self.rows}
        self.keys_by_column, self.query_results = {}, {}


@dataclass
class _Savepoint:
    """A lazy savepoint. SAVEPOINT is only executed if a flush happens before it ends."""

    position: int
    name: str | None = None


class UnitOfWork:
    """Buffers writes, caches reads and tracks savepoints."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.tables: dict[str, TableCache] = defaultdict(TableCache)
        self.pending_writes: list[PendingWrite] = []
        self._savepoints: list[_Savepoint] = []

    def flush_writes(self, final_statement: WriteStatement | None = None) -> Sequence[Any]:
        """Execute all pending writes and then `final_statement`. Return the rows that the latter returns."""
        flushed_count = 0
        for depth, savepoint in enumerate(self._savepoints):
            if savepoint.name is None:
                self._execute_writes(self.pending_writes[flushed_count : savepoint.position])
                self.driver.execute_sql(f"SAVEPOINT mark_{depth}")
                flushed_count, savepoint.name, savepoint.position = savepoint.position, f"mark_{depth}", 0
        if not (self.pending_writes or final_statement):
            return ()
        remaining_writes, self.pending_writes = self.pending_writes[flushed_count:], []
        rows = self._execute_writes(remaining_writes, final_statement)
        for cache in self.tables.values():
            cache.dirty_keys.clear()
        return rows

    def evict_unlocked(self) -> None:
        """Evict all cached data except the rows that this transaction has locked."""
        for cache in self.tables.values():
            cache.evict_unlocked()

    def clear_cache(self) -> None:
        for cache in self.tables.values():
            cache.locked_keys.clear()
            cache.evict_unlocked()

    def begin_savepoint(self) -> None:
        self._savepoints.append(_Savepoint(len(self.pending_writes)))

    def release_savepoint(self) -> None:
        if name := self._savepoints.pop().name:
            self.driver.execute_sql(f"RELEASE SAVEPOINT {name}")

    def rollback_savepoint(self) -> None:
        savepoint = self._savepoints.pop()
        if savepoint.name or len(self.pending_writes) > savepoint.position:
            del self.pending_writes[savepoint.position :]
            self.clear_cache()
        if savepoint.name:
            self.driver.execute_sql(f"ROLLBACK TO SAVEPOINT {savepoint.name}")
            self.driver.execute_sql(f"RELEASE SAVEPOINT {savepoint.name}")

    def _execute_writes(
        self, writes: Sequence[PendingWrite], final_statement: WriteStatement | None = None
    ) -> Sequence[Any]:
        statements = list(write_batch.build_statements(writes, is_postgres=self.driver.is_postgres))
        return self.driver.execute_writes([*statements, final_statement] if final_statement else statements)
