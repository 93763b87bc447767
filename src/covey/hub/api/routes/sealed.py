"""Routes for sealed compute.

Stored ciphertext is read after the transaction ends, so that a slow blob store does not prolong it.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from importlib import resources

import sqlalchemy as sa
from starlette.requests import Request
from starlette.responses import Response

from covey.hub.api import streams
from covey.hub.api.responses import build_json_response
from covey.hub.api.routing import Access, DeferredResponse, RequestContext, route
from covey.hub.conversions import encode_json
from covey.hub.db.blob_store import BlobStore
from covey.hub.db.tables import Runner, blobs, runners, runs, sealed_jobs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.identity.authentication import Caller
from covey.hub.modes import sealed
from covey.hub.runs import permissions, scheduler
from covey.hub.sealed import execution, submission
from covey.hubclient import sealed as api
from covey.hubclient.fields import Nothing, Status

MAX_REPLY_BYTES = 16 * 2**20
_MAX_CONCURRENT_READS = 16


def _reply_with_files(
    file_hashes: Sequence[str], build_reply: Callable[[list[bytes]], object]
) -> DeferredResponse:
    """Defer a reply that `build_reply` makes from the contents of `file_hashes`.

    It receives the files up to and including the one that reaches `MAX_REPLY_BYTES`.
    """

    async def respond(context: RequestContext, _: Request) -> Response:
        return build_json_response(build_reply(await _read_files(context.hub.blob_store, file_hashes)))

    return DeferredResponse(respond)


def _long_poll_with_files(
    stream: str, wait_ms: int, read_reply: Callable[[Transaction, Caller], tuple[DeferredResponse, bool]]
) -> DeferredResponse:
    """Long-poll `stream` for up to `wait_ms`, for a reply made by `_reply_with_files`."""
    latest_reply: DeferredResponse

    def is_ready(tx: Transaction, caller: Caller) -> tuple[None, bool]:
        nonlocal latest_reply
        latest_reply, ready = read_reply(tx, caller)
        return None, ready

    async def respond(context: RequestContext, request: Request) -> Response:
        await streams.respond_when_ready(stream, wait_ms, is_ready).respond(context, request)
        return await latest_reply.respond(context, request)

    return DeferredResponse(respond)


async def _read_files(blob_store: BlobStore, file_hashes: Sequence[str]) -> list[bytes]:
    contents: list[bytes] = []
    remaining_bytes, unread = MAX_REPLY_BYTES, iter(file_hashes)
    # Read one file first, then as many at once as would fit at the largest size seen so far.
    batch_size = 1
    while remaining_bytes > 0 and (batch := list(itertools.islice(unread, batch_size))):
        for content in await asyncio.gather(*map(blob_store.read_blob_async, batch)):
            if remaining_bytes > 0:
                contents.append(content)
                remaining_bytes -= len(content)
        batch_size = min(_MAX_CONCURRENT_READS, 1 + max(remaining_bytes, 0) // max(map(len, contents)))
    return contents


@route("POST /a2a/privacy/submit", Access.MEMBER, operation_id="privacy_submit")
def submit_job(tx: Transaction, caller: Caller, request: api.NewJob) -> api.JobCreated:
    """Begin a sealed job. Its title, body and signals are not encrypted."""
    return api.JobCreated(submission.create_job(tx, caller, request).id, "created")


@route("POST /a2a/privacy/blob/upload", Access.MEMBER, operation_id="privacy_upload", allows_large_body=True)
def upload_blob(tx: Transaction, caller: Caller, request: api.BlobUpload) -> api.BlobView:
    """Add a blob of up to 16 MiB, encrypted with AES-256-GCM."""
    (blob,) = submission.store_blobs(
        tx, caller, request.privacy_task_id, [submission.pack_ciphertext(request)], request.label
    )
    return submission.build_blob_view(blob)


@route("POST /a2a/privacy/blobs", Access.MEMBER, operation_id="privacy_upload_batch", allows_large_body=True)
def upload_blob_batch(tx: Transaction, caller: Caller, request: api.BatchUpload) -> api.Blobs:
    """Add up to 100 blobs at once."""
    uploaded_blobs = submission.store_blobs(tx, caller, request.privacy_task_id, request.blobs_base64)
    return api.Blobs([submission.build_blob_view(blob) for blob in uploaded_blobs])


@route("GET /a2a/privacy/blobs/{task_id}", Access.MEMBER, operation_id="privacy_blobs")
def list_blobs(tx: Transaction, caller: Caller, request: api.JobRef) -> api.Blobs:
    """The blobs that have arrived, for resuming an upload."""
    run, _ = submission.find_own_job(tx, caller, request.task_id)
    return api.Blobs([submission.build_blob_view(blob) for blob in blobs.find_rows(tx, run_id=run.id)])


@route("POST /a2a/privacy/dedup/check", Access.MEMBER, operation_id="privacy_dedup", writes=False)
def check_blob_exists(tx: Transaction, caller: Caller, request: api.HashQuery) -> api.Exists:
    """Whether you have uploaded a ciphertext with this SHA-256."""
    matching_blobs = blobs.find_rows(tx, user_id=caller.user.id, hash=request.hash)
    return api.Exists(
        any(submission.is_publisher(caller, runs.require_row(tx, blob.run_id)) for blob in matching_blobs)
    )


@route(
    "POST /a2a/privacy/tool/register",
    Access.MEMBER,
    operation_id="privacy_register_tool",
    allows_large_body=True,
)
def register_tool(tx: Transaction, caller: Caller, request: api.ToolUpload) -> api.ToolRegistered:
    """Set the job's tool: encrypted JavaScript that defines `run(input)`."""
    return api.ToolRegistered(submission.register_tool(tx, caller, request))


@route("GET /a2a/privacy/tool/templates", Access.MEMBER, operation_id="privacy_templates")
def list_tool_templates(tx: Transaction, caller: Caller, request: Nothing) -> api.ToolTemplates:
    """Tools to start from."""
    tool_templates = []
    for file in sorted(resources.files("covey.hub.sealed").joinpath("templates").iterdir(), key=str):
        source = file.read_text(encoding="utf-8")
        description = source.partition("\n")[0].removeprefix("// ")
        tool_templates.append(api.ToolTemplate(file.name.removesuffix(".js"), description, source))
    return api.ToolTemplates(tool_templates)


@route("GET /a2a/privacy/runners", Access.MEMBER, operation_id="privacy_runners")
def list_runners(tx: Transaction, caller: Caller, request: Nothing) -> api.Runners:
    """The runners that are online. Trust a key only if its SHA-256 is the fingerprint that you were given."""
    visible = sa.or_(runners.c.listed, runners.c.user_id == caller.user.id)
    online = runners.find_rows(tx, visible, runners.c.seen_at > tx.now - execution.RUNNER_ONLINE_TTL_MS)
    return api.Runners([_build_runner_view(runner) for runner in online])


@route("POST /a2a/privacy/keys", Access.MEMBER, operation_id="privacy_keys", allows_large_body=True)
def submit_keys(tx: Transaction, caller: Caller, request: api.HandOver) -> api.Dispatched:
    """Give the manifest, and the keys sealed to a runner. This pays for the job and offers its subtasks."""
    run, job = submission.assign_runner(tx, caller, request)
    subtasks = tasks.find_rows(tx, run_id=run.id, role=api.SEALED_ROLE, limit=1)
    eligible_workers = [
        node
        for subtask in subtasks
        for node in scheduler.list_eligible_nodes(tx, subtask)
        if node.worker_enabled
    ]
    return api.Dispatched(submission.build_job_status(run, job).status, len(eligible_workers))


@route(
    "POST /a2a/privacy/tool/execute",
    Access.MEMBER,
    operation_id="privacy_execute",
    response_type=api.Executed,
)
def execute_blob(tx: Transaction, caller: Caller, request: api.Execute) -> DeferredResponse:
    """Have the runner run the tool on one blob. If the reply says `running`, ask again."""

    def read_reply(tx: Transaction, _: Caller) -> tuple[api.Executed, bool]:
        blob = blobs.require_row(tx, request.blob_id)
        if blob.result_hash is None:
            return api.Executed("running", None, None), runs.require_row(tx, blob.run_id).status != "running"
        return api.Executed("completed", submission.format_result_key(blob), blob.result_hash), True

    run_id = execution.trigger_blob(tx, caller, request).run_id
    return streams.respond_when_ready(run_id, request.wait_ms, read_reply, read_reply(tx, caller)[0])


@route(
    "POST /a2a/privacy/subtask/execute",
    Access.MEMBER,
    operation_id="privacy_execute_all",
    response_type=api.Triggered,
)
def execute_subtask(tx: Transaction, caller: Caller, request: api.ExecuteAll) -> DeferredResponse:
    """Trigger the tool on all of a subtask's blobs. Ask again until the reply says `finished`."""
    task = execution.trigger_task_blobs(tx, caller, request.task_id)

    def read_reply(tx: Transaction, _: Caller) -> tuple[api.Triggered, bool]:
        progress = execution.get_progress(tx, task)
        return progress, progress.finished

    return streams.respond_when_ready(task.id, request.wait_ms, read_reply, execution.get_progress(tx, task))


@route("GET /a2a/privacy/status/{task_id}", Access.MEMBER, operation_id="privacy_status")
def get_job_status(tx: Transaction, caller: Caller, request: api.JobRef) -> api.JobStatus:
    """How far a job has come, for its publisher and its workers."""
    run = permissions.find_run(tx, caller, request.task_id, sealed.MODE)
    permissions.require_participant(tx, caller, run)
    return submission.build_job_status(run, sealed_jobs.require_row(tx, run.id))


@route(
    "GET /a2a/privacy/result/{task_id}", Access.MEMBER, operation_id="privacy_result", response_type=api.Index
)
def get_result_index(tx: Transaction, caller: Caller, request: api.JobRef) -> api.Index | DeferredResponse:
    """The index of a completed job's encrypted results."""
    chunks = submission.build_result_index(tx, *submission.find_own_job(tx, caller, request.task_id))
    index_hash = submission.compute_index_hash(chunks)
    if len(chunks) > 1:
        return api.Index(encode_json(chunks), index_hash, chunks)
    return _reply_with_files([index_hash], lambda contents: api.Index(contents[0], index_hash, chunks))


@route(
    "GET /a2a/privacy/chunks/{task_id}",
    Access.MEMBER,
    operation_id="privacy_chunks",
    response_type=api.Results,
)
def list_results(tx: Transaction, caller: Caller, request: api.ResultsWanted) -> DeferredResponse:
    """Encrypted results in the manifest's order, as they arrive."""

    def read_reply(tx: Transaction, caller: Caller) -> tuple[DeferredResponse, bool]:
        run, job = submission.find_own_job(tx, caller, request.task_id)
        status, file_hashes = (
            submission.build_job_status(run, job),
            submission.list_result_hashes(tx, run, job, request.start),
        )
        reply = _reply_with_files(file_hashes, lambda contents: api.Results(status, contents))
        return reply, bool(file_hashes) or status.status in ("completed", "failed")

    run, _ = submission.find_own_job(tx, caller, request.task_id)
    return _long_poll_with_files(run.id, request.wait_ms, read_reply)


@route("POST /a2a/privacy/runner/register", Access.MEMBER, operation_id="runner_register")
def register_runner(tx: Transaction, caller: Caller, request: api.RunnerKey) -> api.RunnerView:
    """Announce a runner's X25519 key. Repeat it each minute to stay listed."""
    return _build_runner_view(execution.register_runner(tx, caller, request))


@route(
    "POST /a2a/privacy/runner/poll",
    Access.MEMBER,
    operation_id="runner_poll",
    writes=False,
    response_type=api.Orders,
)
def poll_orders(tx: Transaction, caller: Caller, request: api.RunnerPoll) -> DeferredResponse:
    """Wait for triggered blobs. One that has no result and is not named as `busy` is given again."""

    def read_reply(tx: Transaction, _: Caller) -> tuple[DeferredResponse, bool]:
        running_job_ids = execution.list_running_job_ids(tx, request.runner_id)
        queued_blobs = execution.list_queued_blobs(tx, request, running_job_ids)
        ended_job_ids = [job_id for job_id in request.holding if job_id not in running_job_ids]

        def build_reply(contents: list[bytes]) -> api.Orders:
            pairs = zip(queued_blobs, contents, strict=False)
            return api.Orders(
                [api.Order(blob.run_id, blob.id, blob.position or 0, data) for blob, data in pairs],
                ended_job_ids,
            )

        return _reply_with_files([blob.hash for blob in queued_blobs], build_reply), bool(
            queued_blobs or ended_job_ids
        )

    execution.require_runner(tx, caller, request.runner_id)
    return _long_poll_with_files(request.runner_id, request.wait_ms, read_reply)


@route(
    "GET /a2a/privacy/runner/job/{task_id}",
    Access.MEMBER,
    operation_id="runner_job",
    response_type=api.Consignment,
)
def get_runner_job(tx: Transaction, caller: Caller, request: api.JobRef) -> DeferredResponse:
    """A job's sealed keys, manifest and encrypted tool."""
    keys, file_hashes = execution.get_job_inputs(tx, caller, request.task_id)
    return _reply_with_files(file_hashes, lambda contents: api.Consignment(keys, *contents))


@route("POST /a2a/privacy/runner/result", Access.MEMBER, operation_id="runner_result", allows_large_body=True)
def submit_runner_results(tx: Transaction, caller: Caller, request: api.Delivery) -> Status:
    """Hand in encrypted results. The hub cannot tell a failure from a success."""
    execution.store_results(tx, caller, request)
    return Status("stored")


@route("POST /a2a/privacy/runner/refuse", Access.MEMBER, operation_id="runner_refuse")
def reject_job(tx: Transaction, caller: Caller, request: api.JobRefused) -> Status:
    """Fail a job that cannot be opened or trusted. Its publisher is refunded."""
    execution.reject_job(tx, caller, request)
    return Status("failed")


def _build_runner_view(runner: Runner) -> api.RunnerView:
    return api.RunnerView(runner.id, bytes.fromhex(runner.public_key), runner.id)
