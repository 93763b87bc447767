"""Deletes rows and blobs after their configured retention periods."""

import asyncio
import logging
from typing import Any

import sqlalchemy as sa

from covey.hub.conversions import DAY, HOUR
from covey.hub.core import jobs
from covey.hub.core.hub import Hub
from covey.hub.core.ledger import get_daily_spending_counter
from covey.hub.db import blob_namespace, tables
from covey.hub.db.repository import Condition, Repository
from covey.hub.db.tables import (
    Job,
    artifacts,
    blobs,
    counts,
    events,
    idempotency_records,
    runs,
    sealed_jobs,
    tokens,
    traces,
)
from covey.hub.db.transaction import Transaction

log = logging.getLogger("covey.hub.retention")

BLOB_REFERENCE_COLUMNS = (
    artifacts.c.sha256,
    blobs.c.hash,
    blobs.c.result_hash,
    sealed_jobs.c.tool_hash,
    sealed_jobs.c.manifest_hash,
)
"""Every column that references a blob. Unreferenced blobs are deleted."""

SWEEP_INTERVAL_MS = DAY
"""The lease of the blob sweep, which is never finished. It is the minimum time between sweeps."""

DELETE_BATCH_SIZE = 2000
_MIN_BLOB_AGE_MS = HOUR


def delete_expired_rows(tx: Transaction, job: Job) -> None:
    cutoff = tx.now - tx.settings.hub_event_days * DAY
    expired_counters = [get_daily_spending_counter(tx.now - days * DAY) for days in range(2, 30)]
    _delete_batch(
        tx,
        job,
        (events, events.c.created_at < cutoff),
        (idempotency_records, idempotency_records.c.created_at < cutoff),
        (counts, counts.c.name.in_(expired_counters)),
    )


def delete_expired_files(tx: Transaction, job: Job) -> None:
    """A run's files are retained while its answer awaits acceptance."""
    files_cutoff = tx.now - tx.settings.hub_file_days * DAY
    sealed_cutoff = tx.now - tx.settings.hub_sealed_days * DAY

    def ended_before(run_id: sa.ColumnElement[str], cutoff: int) -> Condition:
        return sa.exists().where(
            runs.c.id == run_id, runs.c.ended_at < cutoff, runs.c.status != "awaiting_acceptance"
        )

    expired = sealed_jobs.table.update().where(
        sealed_jobs.c.tool_hash.is_not(None), ended_before(sealed_jobs.c.id, sealed_cutoff)
    )
    tx.connection.execute(expired.values(tool_hash=None, manifest_hash=None))
    _delete_batch(
        tx,
        job,
        (artifacts, (artifacts.c.created_at < files_cutoff) & ended_before(artifacts.c.run_id, files_cutoff)),
        (
            artifacts,
            artifacts.c.run_id.startswith(tables.STAGING_PREFIX) & (artifacts.c.created_at < tx.now - DAY),
        ),
        (traces, (traces.c.created_at < files_cutoff) & ended_before(traces.c.run_id, files_cutoff)),
        (blobs, ended_before(blobs.c.run_id, sealed_cutoff)),
        (tokens, tokens.c.expires_at < tx.now - tx.settings.hub_event_days * DAY),
    )


def _delete_batch(tx: Transaction, job: Job, *targets: tuple[Repository[Any], Condition]) -> None:
    """Delete in batches, rescheduling `job` after a full one, so that requests run between batches."""
    for repository, condition in targets:
        key = list(repository.table.primary_key)
        batch_keys = sa.select(*key).where(condition).limit(DELETE_BATCH_SIZE).correlate(None)
        if repository.delete_rows(tx, sa.tuple_(*key).in_(batch_keys)) == DELETE_BATCH_SIZE:
            jobs.schedule_job(tx, job.kind, job.kind, tx.now)
            return


def schedule_recurring_jobs(tx: Transaction) -> None:
    """Insert the recurring timers and the blob sweep, unless they exist."""
    jobs.schedule_recurring_timers(tx)
    queue = jobs.BLOB_SWEEP_QUEUE
    tables.jobs.insert_if_absent(tx, Job(queue, queue, "sweep_files", queue, tx.now + HOUR))


def claim_blob_namespace(hub: Hub) -> None:
    """Make sure that `hub` writes and deletes only in a namespace of its own. Call it before either."""

    def claim_namespace(tx: Transaction) -> None:
        schedule_recurring_jobs(tx)
        if blob_namespace.claim_namespace(tx, hub.database, hub.blob_store):
            # The sweep copies the inherited blobs, which their owner may delete at any time.
            tables.jobs.update_row(tx, tables.jobs.require_row(tx, jobs.BLOB_SWEEP_QUEUE), due_at=tx.now)

    hub.run_transaction(claim_namespace)


def find_referenced_blobs(tx: Transaction) -> set[str]:
    return {
        name for column in BLOB_REFERENCE_COLUMNS for name in tx.connection.scalars(sa.select(column)) if name
    }


async def sweep_blobs(hub: Hub) -> None:
    """Copy inherited blobs, delete or restore the blobs in the trash, then trash unreferenced blobs."""
    store = hub.blob_store
    trashed = await asyncio.to_thread(store.list_blobs, trashed=True)
    live = await asyncio.to_thread(store.list_blobs)
    referenced = await hub.run_transaction_async(find_referenced_blobs, write=False)
    old_names = {name for name, written_at in live.items() if written_at < hub.clock() - _MIN_BLOB_AGE_MS}
    uncopied_names = referenced - live.keys() - trashed.keys() if store.inherited_namespaces else set()
    for action, names in (
        (store.copy_inherited_blob, uncopied_names),
        (store.restore_blob, trashed.keys() & referenced),
        (store.purge_blob, deleted := trashed.keys() - referenced),
        (store.trash_blob, old_names - referenced),
    ):
        for name in names:
            await asyncio.to_thread(action, name)
    log.info(
        "Deleted %d files and copied %d inherited files",
        len(deleted),
        len(uncopied_names),
        extra={"action": "sweep_files", "files": len(deleted)},
    )
