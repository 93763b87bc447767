"""A publisher's operations on a sealed job: upload ciphertext, submit sealed keys and read results."""

import itertools
import math

import msgspec
import sqlalchemy as sa

from covey.hub.conversions import encode_json, to_cents, to_credits
from covey.hub.db.tables import (
    Blob,
    Run,
    SealedJob,
    SealedKeys,
    blobs,
    runners,
    runs,
    sealed_jobs,
    sealed_keys,
)
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error, build_validation_error
from covey.hub.identity.authentication import Caller
from covey.hub.modes import sealed
from covey.hub.modes.base import Command
from covey.hub.runs import bounties, engine, escrow, permissions
from covey.hubclient import sealed as api
from covey.hubclient.tasks import NewBounty

_MAX_PARTS, _MIN_PART_SIZE = 20, 10
_MAX_RESULTS_PER_REPLY = 200


def create_job(tx: Transaction, caller: Caller, request: api.NewJob) -> Run:
    bounty = NewBounty(title=request.title, body=request.body, signals=request.signals, org_id=request.org_id)
    run = bounties.start_run(tx, caller, bounty, fixed_mode=sealed.MODE)
    sealed_jobs.insert_rows(tx, SealedJob(run.id))
    return run


def is_publisher(caller: Caller, run: Run) -> bool:
    """Return whether `caller` published `run`. Unlike bounty ownership, this excludes the hub's admin."""
    return caller.user.id == run.user_id and permissions.is_owner(caller, run)


def find_own_job(
    tx: Transaction, caller: Caller, task_id: str, *, lock: bool = False
) -> tuple[Run, SealedJob]:
    """Return the run and job of `task_id`. Raise a 403 error unless `caller` published it."""
    run = permissions.find_run(tx, caller, task_id, sealed.MODE, lock=lock)
    if not is_publisher(caller, run):
        raise ApiError(
            403,
            "not_publisher",
            "This operation requires the job's publisher.",
            "Use the publisher's credential.",
        )
    return run, sealed_jobs.require_row(tx, run.id)


def build_job_status(run: Run, job: SealedJob) -> api.JobStatus:
    state = "failed" if job.state != "completed" and run.status != "running" else job.state
    reason = run.failure if state == "failed" else None
    progress = job.done / (job.total or 1)
    return api.JobStatus(msgspec.convert(state, api.JobState), progress, job.done, job.total, reason)


def format_tool_id(job: SealedJob) -> str:
    return f"tool_{(job.tool_hash or '')[:24]}"


def build_blob_view(blob: Blob) -> api.BlobView:
    return api.BlobView(blob.id, blob.hash, blob.label, blob.size)


def store_blobs(
    tx: Transaction, caller: Caller, task_id: str, ciphertexts: list[bytes], label: str = "blob"
) -> list[Blob]:
    """Store `ciphertexts` for the job `task_id`. A repeated ciphertext returns the existing blob."""
    run, job = find_own_job(tx, caller, task_id, lock=True)
    if any(len(data) < api.CIPHER_OVERHEAD_BYTES for data in ciphertexts):
        raise build_validation_error(
            "A blob is too short to contain an IV and a tag.", "Encrypt it with AES-256-GCM."
        )
    blob_ids = [f"blob_{api.compute_sha256(run.id.encode() + data)[:24]}" for data in ciphertexts]
    blobs_by_id = blobs.get_rows_by_id(tx, blob_ids)
    if new_ciphertexts := {
        blob_id: data
        for blob_id, data in zip(blob_ids, ciphertexts, strict=True)
        if blob_id not in blobs_by_id
    }:
        _require_unstarted(run, job)
        if job.uploaded + len(new_ciphertexts) > api.MAX_BLOBS:
            raise ApiError(
                413, "too_many_blobs", f"A job is limited to {api.MAX_BLOBS} blobs.", "Submit another job."
            )
        for blob_id, data in new_ciphertexts.items():
            blobs_by_id[blob_id] = Blob(
                blob_id, run.id, run.user_id, tx.blob_store.write_blob(data), label, len(data)
            )
        blobs.insert_rows(tx, *(blobs_by_id[blob_id] for blob_id in new_ciphertexts))
        sealed_jobs.update_row(tx, job, uploaded=job.uploaded + len(new_ciphertexts))
    return [blobs_by_id[blob_id] for blob_id in blob_ids]


def pack_ciphertext(request: api.BlobUpload) -> bytes:
    """Join the data in `request` with its separate `iv` and `auth_tag`, if it has them."""
    data, tag = bytes.fromhex(request.iv or "") + request.data_base64, bytes.fromhex(request.auth_tag or "")
    return data[: api.IV_BYTES] + tag + data[api.IV_BYTES :] if tag else data


def register_tool(tx: Transaction, caller: Caller, request: api.ToolUpload) -> str:
    run, job = find_own_job(tx, caller, request.privacy_task_id, lock=True)
    if job.tool_hash != api.compute_sha256(request.logic_base64):
        _require_unstarted(run, job)
        stored_hash = tx.blob_store.write_blob(request.logic_base64)
        sealed_jobs.update_row(tx, job, tool_hash=stored_hash, key_fingerprint=request.key_fingerprint)
    return format_tool_id(job)


def assign_runner(tx: Transaction, caller: Caller, request: api.HandOver) -> tuple[Run, SealedJob]:
    """Store the keys sealed to `request.runner_id`.

    The first call starts the job. A later call moves its remaining blobs to another runner.
    """
    run, job = find_own_job(tx, caller, request.privacy_task_id, lock=True)
    if build_job_status(run, job).status in ("completed", "failed"):
        return run, job
    runner = runners.get_row(tx, request.runner_id)
    if runner is None or not (runner.listed or runner.user_id == run.user_id):
        raise build_not_found_error("runner", request.runner_id)
    if job.manifest_hash is None:
        _start_job(tx, run, job, request.manifest_base64)
    elif job.manifest_hash != api.compute_sha256(request.manifest_base64):
        raise ApiError(
            409, "job_started", "The job has started with a different manifest.", "Submit another job."
        )
    sealed_keys.delete_rows(tx, sealed_keys.c.id == run.id)
    sealed_keys.insert_rows(tx, SealedKeys(run.id, runner.id, request.sealed_keys_base64))
    sealed_jobs.update_row(tx, job, runner_id=runner.id)
    statement = blobs.table.update().where(blobs.c.run_id == run.id, blobs.c.waits_for.is_not(None))
    tx.connection.execute(statement.values(waits_for=runner.id))
    tx.notifications[runner.id] = tx.now
    return run, job


def _require_unexpired(tx: Transaction, job: SealedJob) -> None:
    if job.total and job.manifest_hash is None:
        error_message = f"The job's ciphertext was deleted {tx.settings.hub_sealed_days} days after it ended."
        raise ApiError(410, "result_expired", error_message, "Submit it again.")


def build_result_index(tx: Transaction, run: Run, job: SealedJob) -> list[api.Chunk]:
    _require_unexpired(tx, job)
    if job.state != "completed":
        error_message = (
            f"The job is {build_job_status(run, job).status}, with {job.done} of {job.total} results."
        )
        raise ApiError(
            409, "result_not_ready", error_message, "Read the partial results at /a2a/privacy/chunks."
        )
    ordered_blobs = blobs.find_rows(tx, blobs.c.position >= 0, run_id=run.id, order="position")
    return [
        api.Chunk(position, blob.id, format_result_key(blob), blob.result_hash or "")
        for position, blob in enumerate(ordered_blobs)
    ]


def compute_index_hash(chunks: list[api.Chunk]) -> str:
    return chunks[0].result_hash if len(chunks) == 1 else api.compute_sha256(encode_json(chunks))


def format_result_key(blob: Blob) -> str:
    """Return the identifier of `blob`'s result. It is not a decryption key."""
    return f"{blob.run_id}/{blob.position}"


def list_result_hashes(tx: Transaction, run: Run, job: SealedJob, start: int) -> list[str]:
    """Return the result file hashes from position `start` up to the first missing result."""
    _require_unexpired(tx, job)
    ordered_blobs = blobs.find_rows(
        tx, blobs.c.position >= start, run_id=run.id, order="position", limit=_MAX_RESULTS_PER_REPLY
    )
    return list(itertools.takewhile(bool, (blob.result_hash or "" for blob in ordered_blobs)))


def _require_unstarted(run: Run, job: SealedJob) -> None:
    if (state := build_job_status(run, job).status) != "created":
        raise ApiError(
            409, "job_started", f"The job is {state}, so it accepts no more uploads.", "Submit another job."
        )


def _start_job(tx: Transaction, run: Run, job: SealedJob, manifest_bytes: bytes) -> None:
    try:
        manifest = msgspec.json.decode(manifest_bytes, type=api.Manifest)
    except (ValueError, RecursionError) as error:
        raise build_validation_error(f"The manifest cannot be read: {str(error)[:200]}.") from None
    if (manifest.task_id, manifest.tool_hash) != (run.id, job.tool_hash):
        raise build_validation_error(
            "The manifest's task_id or tool_hash does not match the job.",
            "Register the tool that has its tool_hash.",
        )
    blob_id_by_hash = {blob.hash: blob.id for blob in blobs.find_rows(tx, run_id=run.id)}
    total = len(manifest.blob_hashes)
    if len(blob_id_by_hash.keys() & manifest.blob_hashes) != total:
        raise build_validation_error(
            "The manifest's blob_hashes has a duplicate, or a blob that is not uploaded.",
            "Upload each blob first.",
        )
    _escrow_price(tx, run, total * to_cents(tx.settings.sealed_run_credits))
    part_size = max(_MIN_PART_SIZE, math.ceil(total / _MAX_PARTS))
    parts: dict[str, list[str]] = {}
    rows = []
    for position, digest in enumerate(manifest.blob_hashes):
        key = f"part{position // part_size + 1}"
        parts.setdefault(key, []).append(blob_id_by_hash[digest])
        rows.append({"name": blob_id_by_hash[digest], "position": position, "part": key})
    tx.connection.execute(blobs.table.update().where(blobs.c.id == sa.bindparam("name")), rows)
    sealed_jobs.update_row(
        tx, job, state="ready", total=total, manifest_hash=tx.blob_store.write_blob(manifest_bytes)
    )
    engine.advance_run(tx, run, Command(None, sealed.BlobsPartitioned(format_tool_id(job), parts)))


def _escrow_price(tx: Transaction, run: Run, cents: int) -> None:
    """Move `cents` into escrow. The price depends on the blob count, which only the manifest fixes."""
    budget = run.terms.policy.credit_budget
    if budget is not None and to_credits(cents) > budget:
        error_message = (
            f"The job's price of {to_credits(cents):g} credits exceeds the creditBudget of {budget:g}."
        )
        raise ApiError(
            403, "budget_exceeded", error_message, "Send fewer blobs, or ask an admin to raise creditBudget."
        )
    escrow.deposit_credits(tx, run, cents)
    runs.update_row(tx, run, bounty=cents)
