"""Deletes the files of a run at its owner's request, and lists the deletion for its workers' machines."""

import asyncio

from covey.hub.admin import retention
from covey.hub.conversions import MINUTE
from covey.hub.core import jobs
from covey.hub.core.hub import Hub
from covey.hub.db.tables import (
    STAGING_PREFIX,
    Job,
    Run,
    RunDeletion,
    artifacts,
    assignments,
    nodes,
    run_deletions,
    runs,
    traces,
)
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error
from covey.hub.identity.authentication import Caller
from covey.hub.runs import permissions
from covey.protocol.run_names import is_run_name

JOB_KIND = "erase_files"
_TRASH_MS = 5 * MINUTE
"""How long a blob stays in the trash. A request that uploaded the same content has committed by then."""


def delete_run_files(tx: Transaction, caller: Caller, name: str) -> None:
    """Delete the bundles, diffs and other files of the ended run with the id or short name `name`."""
    run, _ = permissions.find_task(tx, caller, _resolve_run_id(tx, caller, name), lock=True)
    permissions.require_owner(caller, run)
    if run.status in ("running", "awaiting_acceptance"):
        raise ApiError(409, "run_not_ended", "The run has not ended.", "Cancel or accept it first.")
    node_ids = {assignment.node_id for assignment in assignments.find_rows(tx, run_id=run.id)}
    worker_user_ids = (node.user_id for node in nodes.find_rows(tx, id=sorted(node_ids)) if node.user_id)
    for user_id in sorted({run.user_id, *worker_user_ids}):
        run_deletions.insert_if_absent(tx, RunDeletion(user_id, run.id, tx.now))
        tx.notifications[user_id] = tx.now
    # A retry would need the files.
    runs.update_row(tx, run, interrupted={})
    traces.delete_rows(tx, traces.c.run_id == run.id)
    if blob_names := sorted({row.sha256 for row in artifacts.find_rows(tx, run_id=run.id) if row.sha256}):
        _delete_artifacts(tx, run)
        jobs.schedule_job(tx, JOB_KIND, JOB_KIND, tx.now, blob_names, jobs.BLOB_SWEEP_QUEUE)


async def erase_blobs(hub: Hub, job: Job) -> None:
    """Trash the unreferenced blobs in `job.detail`, and delete them when `job` is next due."""
    store, blob_names = hub.blob_store, set(job.detail)
    referenced = await hub.run_transaction_async(retention.find_referenced_blobs, write=False)
    if job.attempts == 1:
        for name in blob_names - referenced:
            await asyncio.to_thread(store.trash_blob, name)
        await hub.run_transaction_async(lambda tx: jobs.postpone_job(tx, job, _TRASH_MS))
        return
    for name in blob_names:
        await asyncio.to_thread(store.restore_blob if name in referenced else store.purge_blob, name)
    await hub.run_transaction_async(lambda tx: jobs.finish_job(tx, job))


def _resolve_run_id(tx: Transaction, caller: Caller, name: str) -> str:
    if is_run_name(name):
        matches = runs.find_rows(tx, runs.c.id.endswith(name[-8:]), user_id=caller.user.id)
    else:
        matches = runs.find_rows(tx, id=name)
    if len(matches) != 1:
        raise build_not_found_error("run", name)
    return matches[0].id


def _delete_artifacts(tx: Transaction, run: Run) -> None:
    """Delete the rows of the files of `run`, and the staged uploads from which they were made."""
    run_files = artifacts.table.alias()
    blob_names = run_files.select().with_only_columns(run_files.c.sha256).where(run_files.c.run_id == run.id)
    artifacts.delete_rows(
        tx,
        artifacts.c.run_id.startswith(STAGING_PREFIX),
        artifacts.c.created_at <= run.ended_at,
        artifacts.c.sha256.in_(blob_names),
    )
    artifacts.delete_rows(tx, artifacts.c.run_id == run.id)
