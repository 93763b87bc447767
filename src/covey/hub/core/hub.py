"""The state of one hub process, and the transaction runner that every operation uses."""

import asyncio
import functools
import secrets
import time
from collections.abc import Callable, Iterable

from sqlalchemy.exc import DBAPIError

from covey.config.hub_settings import HubSettings
from covey.config.state_directory import StateDirectory
from covey.hub import hooks
from covey.hub.core import commit, embeddings
from covey.hub.core.notifier import TopicNotifier
from covey.hub.db import blob_namespace
from covey.hub.db.blob_store import BlobStore
from covey.hub.db.engine import Database, OpenMode, is_deadlock
from covey.hub.db.pending_uploads import PendingUploads, UploadRequiredError
from covey.hub.db.tables import Fact, facts
from covey.hub.db.transaction import Transaction

_MAX_DEADLOCK_RETRIES = 4


def get_time_ms() -> int:
    return time.time_ns() // 1_000_000


class Hub:
    """Owns the database, blob store and notifier. Construct it with `server.assembly.create_hub`.

    Construction opens the database as `mode` says, and calls `seed_database` if it is new. `load_services` is
    called when a transaction first requests a service.
    """

    def __init__(
        self,
        state_directory: StateDirectory,
        settings: HubSettings,
        clock: Callable[[], int],
        *,
        load_services: Callable[[], Iterable[object]],
        seed_database: Callable[[Transaction], None],
        mode: OpenMode,
    ) -> None:
        self.state_directory, self.settings, self.clock = state_directory, settings, clock
        self._get_services = functools.cache(lambda: {type(service): service for service in load_services()})
        self.notifier = TopicNotifier()
        self.is_stopping = False
        if mode == "create" and not settings.hub_database:
            state_directory.ensure_exists()
        self.blob_store = BlobStore(settings.hub_files or str(state_directory.get_path("hub", "files")))
        self.database = Database(
            settings.hub_database or f"sqlite:///{state_directory.get_path('hub', 'hub.db')}"
        )
        try:
            self.database.prepare(mode)
            if mode != "read":
                self.run_transaction(lambda tx: self._initialize_database(tx, seed_database))
            self.run_transaction(lambda tx: blob_namespace.load_namespaces(tx, self.blob_store), write=False)
        except BaseException:
            self.close()
            raise

    def run_transaction[Result](
        self,
        operation: Callable[[Transaction], Result],
        *,
        write: bool = True,
        pending_uploads: PendingUploads | None = None,
    ) -> Result:
        """Run `operation` atomically. It may be retried, so it must have no side effects outside the
        database.
        """
        retries_left = _MAX_DEADLOCK_RETRIES
        while True:
            try:
                return self._attempt_transaction(operation, write, pending_uploads)
            except DBAPIError as error:
                # Retry only a deadlock. After any other error the commit may have succeeded.
                if not (is_deadlock(error) and retries_left):
                    raise self.database.translate_error(error, write=write) from error.orig
                retries_left -= 1

    async def run_transaction_async[Result](
        self, operation: Callable[[Transaction], Result], *, write: bool = True
    ) -> Result:
        """Run `operation` on a database thread. Remote or numerous blob writes happen between attempts."""
        executor = self.database.write_executor if write else self.database.read_executor
        pending_uploads = PendingUploads(self.blob_store) if write else None
        while True:
            try:
                return await asyncio.get_running_loop().run_in_executor(
                    executor,
                    lambda: self.run_transaction(operation, write=write, pending_uploads=pending_uploads),
                )
            except UploadRequiredError:
                assert pending_uploads
                await pending_uploads.upload_pending()

    def close(self) -> None:
        self.database.close()
        if embeddings.active_embedder:
            embeddings.active_embedder.cancel_pending()

    def _initialize_database(self, tx: Transaction, seed_database: Callable[[Transaction], None]) -> None:
        if facts.insert_if_absent(tx, Fact("hub_id", f"hub_{secrets.token_hex(8)}")):
            seed_database(tx)
        blob_namespace.create_namespace(tx, self.database, self.blob_store)

    def _attempt_transaction[Result](
        self, operation: Callable[[Transaction], Result], write: bool, pending_uploads: PendingUploads | None
    ) -> Result:
        with hooks.defer_audit_records(), self.database.begin_transaction(write=write) as connection:
            tx = Transaction(
                connection,
                self.clock(),
                self.settings,
                pending_uploads or self.blob_store,
                self._get_services,
            )
            result = operation(tx)
            commit.prepare_commit(tx)
            if pending_uploads:
                pending_uploads.require_uploaded()
        self.notifier.publish_topics(tx.notifications | {event.stream: tx.now for event in tx.events})
        return result
