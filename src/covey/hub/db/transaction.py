"""The transaction object that every hub operation receives."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sqlalchemy import Connection

from covey.config.hub_settings import HubSettings
from covey.hub.db.blob_store import BlobStore
from covey.hub.db.pending_uploads import PendingUploads
from covey.hub.db.statements import Driver, PreparedQuery
from covey.hub.db.unit_of_work import UnitOfWork


class Transaction:
    """A database transaction with a fixed timestamp, `now`.

    Counter increments and events are buffered until commit, when their rows are locked in a fixed order. So
    rows that many runs share are locked only briefly, and cannot deadlock.
    """

    def __init__(
        self,
        connection: Connection,
        now: int,
        settings: HubSettings,
        blob_store: BlobStore | PendingUploads,
        get_services: Callable[[], Mapping[type, Any]],
    ) -> None:
        self.now, self.settings, self.blob_store = now, settings, blob_store
        self._get_services = get_services
        self.driver = Driver(connection)
        self.unit_of_work = UnitOfWork(self.driver)
        self.increments: Counter[tuple[str, str]] = Counter()
        self.events: list[Any] = []
        # The earliest due time of each topic to notify after commit.
        self.notifications: dict[str, int] = {}
        self.counted_node_ids: set[str] = set()
        # Values that are computed once per transaction.
        self.cache: dict[object, Any] = {}

    @property
    def connection(self) -> Connection:
        """The raw connection. Each access flushes pending writes and clears the read cache, so do not store
        it.
        """
        self.unit_of_work.flush_writes()
        self.unit_of_work.clear_cache()
        return self.driver.connection

    def get_service[Service](self, service_type: type[Service]) -> Service:
        """Return the instance of `service_type` that the hub was assembled with."""
        service: Service = self._get_services()[service_type]
        return service

    def fetch_rows(self, query: PreparedQuery, **values: Any) -> list[Any]:
        """Return the rows of `query` as tuples."""
        return self.fetch_cached(query, values, list)

    def fetch_cached(
        self, query: PreparedQuery, values: dict[str, Any], convert: Callable[[Any], list[Any]]
    ) -> list[Any]:
        """Run `query`, caching a single-table result until that table is written. Do not mutate the rows."""
        caches = [self.unit_of_work.tables[name] for name in query.tables]
        cache_key = query, *values.values()
        if (cached_rows := caches[0].query_results.get(cache_key)) is not None:
            return cached_rows
        if any(cache.dirty_keys for cache in caches):
            self.unit_of_work.flush_writes()
        rows = convert(self.driver.execute_query(query, **values))
        if query.locks:
            self.unit_of_work.evict_unlocked()
        elif len(caches) == 1:
            caches[0].query_results[cache_key] = rows
        return rows

    @contextlib.contextmanager
    def begin_savepoint(self) -> Iterator[None]:
        """Roll back only this block if it raises."""
        increments, event_count = dict(self.increments), len(self.events)
        self.unit_of_work.begin_savepoint()
        try:
            yield
        except BaseException:
            self.increments = Counter(increments)
            del self.events[event_count:]
            self.unit_of_work.rollback_savepoint()
            raise
        self.unit_of_work.release_savepoint()

    @contextlib.contextmanager
    def isolate_errors(self) -> Iterator[None]:
        """A savepoint that also recovers from database errors, at the cost of a few extra statements."""
        with self.begin_savepoint():
            self.unit_of_work.flush_writes()
            yield
            self.unit_of_work.flush_writes()
