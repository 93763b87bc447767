"""Sealed job execution: workers queue blobs for the job's runner, which fetches them and submits results."""

from collections import Counter

import sqlalchemy as sa

from covey.hub import events
from covey.hub.conversions import DAY, MINUTE
from covey.hub.core import event_log
from covey.hub.db.repository import Condition
from covey.hub.db.tables import (
    HUB_NODE_ID,
    Blob,
    Job,
    Run,
    Runner,
    SealedJob,
    Task,
    blobs,
    runners,
    runs,
    sealed_jobs,
    sealed_keys,
    submissions,
    tasks,
)
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error
from covey.hub.identity.authentication import Caller
from covey.hub.modes import sealed
from covey.hub.modes.base import ROOT_KEY, Command, WorkResult, make_task_id
from covey.hub.modes.registry import get_mode
from covey.hub.runs import engine, permissions, results, settlement, transitions
from covey.hub.runs.lifecycle import ACTIVE_STATES
from covey.hub.sealed import submission
from covey.hubclient import sealed as api

RUNNER_ONLINE_TTL_MS = 2 * MINUTE
_RUNNER_RETENTION_MS = 30 * DAY
_HAS_NO_RESULT = blobs.c.result_hash.is_(None)


def trigger_blob(tx: Transaction, caller: Caller, request: api.Execute) -> Blob:
    """Queue `request.blob_id` for its runner. A repeated trigger neither runs nor charges again."""
    if (unlocked_blob := blobs.get_row(tx, request.blob_id)) is None:
        raise build_not_found_error("blob", request.blob_id)
    run, task = permissions.find_task(
        tx, caller, make_task_id(unlocked_blob.run_id, unlocked_blob.part or ROOT_KEY), lock=True
    )
    job, blob = _authorize_trigger(tx, caller, run, task), blobs.require_row(tx, unlocked_blob.id)
    if request.tool_id != submission.format_tool_id(job):
        raise build_not_found_error("tool", request.tool_id)
    if blob.position is None:
        raise ApiError(
            409, "key_unavailable", f"The manifest does not list {blob.id}.", "Trigger a blob that it lists."
        )
    if blob.triggered_at is None:
        if (
            blobs.count_rows(tx, blobs.c.waits_for == job.runner_id, blobs.c.run_id == run.id)
            >= api.MAX_CONCURRENT_RUNS
        ):
            error_message = (
                f"The job has reached the limit of {api.MAX_CONCURRENT_RUNS} concurrent executions."
            )
            raise ApiError(
                429,
                "too_many_executions",
                error_message,
                "Retry after retry_after_ms.",
                details={"retry_after_ms": 1000},
            )
        _enqueue_blobs(tx, caller, run, job, blobs.c.id == blob.id)
    return blob


def trigger_task_blobs(tx: Transaction, caller: Caller, task_id: str) -> Task:
    """Queue every blob of `task_id`, which is a subtask or the job's root task."""
    run, task = permissions.find_task(tx, caller, task_id, lock=True)
    if get_mode(run) is not sealed.MODE:
        raise build_not_found_error(sealed.MODE.name, task_id)
    _enqueue_blobs(tx, caller, run, _authorize_trigger(tx, caller, run, task), _build_task_condition(task))
    if task.key == ROOT_KEY and (open_subtasks := tasks.find_rows(tx, run_id=run.id, state="open")):
        engine.advance_run(
            tx, run, Command(None, sealed.PublisherTriggered([subtask.key for subtask in open_subtasks]))
        )
    return task


def get_progress(tx: Transaction, task: Task) -> api.Triggered:
    total, remaining_count = (
        blobs.count_rows(tx, _build_task_condition(task)),
        blobs.count_rows(tx, _build_task_condition(task), _HAS_NO_RESULT),
    )
    return api.Triggered(total - remaining_count, total, remaining_count == 0)


def register_runner(tx: Transaction, caller: Caller, key: api.RunnerKey) -> Runner:
    """Register or refresh a runner.

    `key` belongs to the first user who registers it, so no other user can receive that runner's orders.
    """
    runner = Runner(
        api.compute_sha256(key.public_key),
        key.public_key.hex(),
        caller.user.id,
        caller.node_id,
        key.listed,
        tx.now,
    )
    if not runners.insert_if_absent(tx, runner):
        runner = runners.require_row(tx, runner.id)
        if runner.user_id != caller.user.id:
            raise ApiError(
                409,
                "runner_taken",
                "Another user has registered this runner's key.",
                "Use that user's token.",
            )
        runners.update_row(tx, runner, node_id=caller.node_id, listed=key.listed, seen_at=tx.now)
    return runner


def require_runner(tx: Transaction, caller: Caller, runner_id: str | None) -> None:
    """Raise a 403 error unless `caller` registered `runner_id`."""
    runner = runners.get_row(tx, runner_id)
    if not (runner and (runner.user_id, runner.node_id) == (caller.user.id, caller.node_id)):
        raise ApiError(
            403,
            "not_runner",
            "This operation requires the job's runner.",
            "Register the runner with this credential.",
        )


def list_running_job_ids(tx: Transaction, runner_id: str) -> set[str]:
    # Use a subquery: with a join, SQLite would scan every running run to find the few sealed ones.
    status = sa.select(runs.c.status).where(runs.c.id == sealed_keys.c.id).scalar_subquery()
    running = sa.select(sealed_keys.c.id).where(sealed_keys.c.runner_id == runner_id, status == "running")
    return set(tx.connection.scalars(running))


def list_queued_blobs(tx: Transaction, poll: api.RunnerPoll, running_job_ids: set[str]) -> list[Blob]:
    """Return up to `poll.room` blobs queued for the runner, excluding those in `poll.busy`."""
    conditions = (blobs.c.id.not_in(poll.busy), blobs.c.run_id.in_(running_job_ids))
    return blobs.find_rows(
        tx, *conditions, waits_for=poll.runner_id, order="triggered_at position", limit=poll.room
    )


def get_job_inputs(tx: Transaction, caller: Caller, task_id: str) -> tuple[bytes, list[str]]:
    """Return the job's sealed keys, and the file hashes of its manifest and tool."""
    _, job = _find_runner_job(tx, caller, task_id, lock=False)
    keys = sealed_keys.get_row(tx, job.id)
    if not (keys and job.manifest_hash and job.tool_hash):
        raise _build_key_unavailable_error("The job has ended.")
    return keys.box, [job.manifest_hash, job.tool_hash]


def store_results(tx: Transaction, caller: Caller, delivery: api.Delivery) -> None:
    """Store the results in `delivery`. Only the first result for each blob is kept."""
    run, job = _find_runner_job(tx, caller, delivery.task_id, lock=True)
    ciphertext_by_blob_id = {result.blob_id: result.data_base64 for result in delivery.results}
    pending_blobs = [
        blob
        for blob in blobs.find_rows(tx, blobs.c.id.in_(ciphertext_by_blob_id))
        if blob.run_id == run.id and blob.waits_for
    ]
    if not pending_blobs or run.status != "running":
        return
    for blob in pending_blobs:
        blobs.update_row(
            tx, blob, result_hash=tx.blob_store.write_blob(ciphertext_by_blob_id[blob.id]), waits_for=None
        )
    sealed_jobs.update_row(tx, job, done=job.done + len(pending_blobs))
    tx.notifications[run.id] = tx.now
    for key in sorted({blob.part for blob in pending_blobs if blob.part}):
        if not blobs.find_rows(tx, _HAS_NO_RESULT, run_id=run.id, part=key, limit=1):
            subtask = tasks.require_row(tx, make_task_id(run.id, key))
            tx.notifications[subtask.id] = tx.now
            engine.advance_run(
                tx, run, Command(None, sealed.SubtaskExecuted(key, subtask.state == "claimed"))
            )
    if job.done == job.total:
        _complete_job(tx, run, job)


def reject_job(tx: Transaction, caller: Caller, request: api.JobRefused) -> None:
    """Fail a job that its runner rejected with `request.objection`."""
    run, job = _find_runner_job(tx, caller, request.task_id, lock=True)
    if run.status == "running" and job.state != "completed":
        settlement.abort_run(tx, run, "fail", api.OBJECTION_MESSAGES[request.objection])
        _release_job(tx, job)


def _build_task_condition(task: Task) -> Condition:
    in_scope = blobs.c.position >= 0 if task.key == ROOT_KEY else blobs.c.part == task.key
    return sa.and_(blobs.c.run_id == task.run_id, in_scope)


def _build_key_unavailable_error(error_message: str) -> ApiError:
    return ApiError(409, "key_unavailable", error_message, "Read the job's status.")


def _authorize_trigger(tx: Transaction, caller: Caller, run: Run, task: Task) -> SealedJob:
    is_assignee = any(
        assignment.node_id == caller.node_id and assignment.state in ACTIVE_STATES
        for assignment in transitions.list_current_assignments(tx, task)
    )
    if not (is_assignee or submission.is_publisher(caller, run)):
        error_message = "Only the publisher, or the subtask's assignee, can trigger the tool."
        raise ApiError(403, "not_publisher", error_message, "Claim the subtask first.")
    job = sealed_jobs.require_row(tx, run.id)
    state = submission.build_job_status(run, job).status
    if state in ("created", "failed"):
        raise _build_key_unavailable_error(
            "The job has failed." if state == "failed" else "No runner has the keys yet."
        )
    return job


def _enqueue_blobs(tx: Transaction, caller: Caller, run: Run, job: SealedJob, condition: Condition) -> None:
    worker_id = None if submission.is_publisher(caller, run) else caller.node_id
    untriggered = blobs.table.update().where(condition, blobs.c.triggered_at.is_(None))
    queued = untriggered.values(triggered_by=worker_id, triggered_at=tx.now, waits_for=job.runner_id)
    if tx.connection.execute(queued).rowcount and job.runner_id:
        sealed_jobs.update_row(tx, job, state="running")
        tx.notifications[job.runner_id] = tx.now


def _find_runner_job(tx: Transaction, caller: Caller, task_id: str, *, lock: bool) -> tuple[Run, SealedJob]:
    run, job = runs.get_row(tx, task_id, lock=lock), sealed_jobs.get_row(tx, task_id)
    require_runner(tx, caller, job.runner_id if job else None)
    assert run is not None
    assert job is not None
    return run, job


def _complete_job(tx: Transaction, run: Run, job: SealedJob) -> None:
    sealed_jobs.update_row(tx, job, state="completed")
    _release_job(tx, job)
    index_hash = submission.compute_index_hash(submission.build_result_index(tx, run, job))
    root = tasks.require_row(tx, run.id)
    summary = f"{job.total} encrypted results, which only the publisher can read. Their index: {index_hash}"
    index_submission = results.build_submission(
        tx, root, HUB_NODE_ID, results.build_inline_result(HUB_NODE_ID, root, summary)
    )
    submissions.insert_rows(tx, index_submission)
    event = events.SealedResultAvailable(run.id, index_hash)
    settlement.notify_owner(tx, run, event)
    event_log.emit_event(tx, run.id, event)
    trigger_counts = Counter(
        blob.triggered_by for blob in blobs.find_rows(tx, run_id=run.id) if blob.triggered_by
    )
    index_work = WorkResult(
        HUB_NODE_ID, index_submission.id, index_submission.asset_id, tx.now - run.created_at
    )
    engine.advance_run(
        tx, run, Command(None, sealed.ResultsIndexed(index_work, job.total, dict(trigger_counts)))
    )


def _release_job(tx: Transaction, job: SealedJob) -> None:
    """Delete an ended job's sealed keys and queue, and notify its runner to discard the keys."""
    sealed_keys.delete_rows(tx, sealed_keys.c.id == job.id)
    statement = blobs.table.update().where(blobs.c.run_id == job.id, blobs.c.waits_for.is_not(None))
    tx.connection.execute(statement.values(waits_for=None))
    if job.runner_id:
        tx.notifications[job.runner_id] = tx.now


def sweep_ended_jobs(tx: Transaction, _: Job) -> None:
    """Release cancelled and expired jobs, whose keys outlive the run, and delete stale runners."""
    ended_runs = sa.select(runs.c.id).where(runs.c.id == sealed_keys.c.id, runs.c.status != "running")
    for keys in sealed_keys.find_rows(tx, ended_runs.exists()):
        _release_job(tx, sealed_jobs.require_row(tx, keys.id))
    runners.delete_rows(tx, runners.c.seen_at < tx.now - _RUNNER_RETENTION_MS)
