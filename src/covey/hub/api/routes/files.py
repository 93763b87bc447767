"""Routes for a run's shared workspace."""

import asyncio
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from covey.hub.api.responses import build_json_response
from covey.hub.api.routing import Access, DeferredResponse, RequestContext, route
from covey.hub.collaboration import staging, teams, workspace
from covey.hub.db.tables import Artifact, Run, artifacts, runs
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error
from covey.hub.identity.authentication import Caller
from covey.hub.modes.registry import get_mode
from covey.hub.runs import permissions
from covey.hubclient import files as api
from covey.hubclient.fields import Status
from covey.web.security import DEFAULT_HEADERS


@route("POST /a2a/workspace/upload", Access.MEMBER, operation_id="workspace_upload", allows_large_body=True)
def upload_artifact(tx: Transaction, caller: Caller, request: api.Upload) -> api.ArtifactView:
    """Add a file to a run that you own or work on: 16 MiB by `task_id`, 512 KB by `session_id`."""
    run = _find_run(tx, caller, request, lock=True)
    if not teams.is_live(run):
        raise ApiError(409, "session_closed", "The run has ended.", "Start a new run.")
    if not permissions.is_owner(caller, run):
        permissions.require_worker(tx, caller, run)
    author = (
        None if permissions.is_owner(caller, run) and get_mode(run).membership != "open" else caller.node_id
    )
    task_id = request.task_id or run.id
    return workspace.add_artifacts(tx, run, task_id, author, [request], by_session=not request.task_id)[0]


@route("POST /a2a/workspace/stage", Access.MEMBER, operation_id="workspace_stage", allows_large_body=True)
def stage_contents(tx: Transaction, caller: Caller, request: api.Contents) -> Status:
    """Upload contents that your attachments can refer to, for a day, by `staged_sha256`."""
    staging.stage_contents(tx, caller.user.id, request.contents_base64)
    return Status("staged")


@route(
    "POST /a2a/workspace/download",
    Access.MEMBER,
    operation_id="workspace_download_batch",
    response_type=api.Contents,
    writes=False,
)
def download_artifacts(tx: Transaction, caller: Caller, request: api.Downloads) -> DeferredResponse:
    """The bytes of several files of one run, in order, up to 16 MiB in all."""
    run, _ = permissions.find_task(tx, caller, request.task_id)
    if not permissions.can_read_files(tx, caller, run):
        permissions.require_participant(tx, caller, run)
    reader_id = workspace.get_reader_id(caller, run)
    rows = {
        row.id: row
        for row in artifacts.find_rows(tx, id=request.artifact_ids)
        if row.run_id == run.id and row.sha256 and workspace.is_artifact_visible(run, row, reader_id)
    }
    if unknown := [artifact_id for artifact_id in request.artifact_ids if artifact_id not in rows]:
        raise build_not_found_error("artifact", unknown[0])
    if sum(rows[artifact_id].size for artifact_id in request.artifact_ids) > api.MAX_FILE_BYTES:
        raise ApiError(413, "batch_too_large", "The files exceed 16 MiB in all.", "Request fewer at once.")

    async def respond(context: RequestContext, _: Request) -> Response:
        hashes = [rows[artifact_id].sha256 for artifact_id in request.artifact_ids]
        contents = await asyncio.gather(*map(context.hub.blob_store.read_blob_async, hashes))
        return build_json_response(api.Contents(contents))

    return DeferredResponse(respond)


@route("GET /a2a/workspace/list", Access.MEMBER, operation_id="workspace_list")
def list_artifacts(tx: Transaction, caller: Caller, request: api.WorkspaceRef) -> api.Artifacts:
    """A run's files, oldest first."""
    run = _find_run(tx, caller, request)
    return api.Artifacts(workspace.list_artifacts(tx, run, workspace.get_reader_id(caller, run)))


@route(
    "GET /a2a/workspace/artifact/{artifact_id}",
    Access.MEMBER,
    operation_id="workspace_read",
    response_type=api.ArtifactContent,
)
def read_artifact(tx: Transaction, caller: Caller, request: api.ArtifactRef) -> DeferredResponse:
    """A file, with its `content` if that is UTF-8 and otherwise its `content_base64`."""
    row = find_artifact(tx, caller, request.artifact_id)
    metadata = msgspec.structs.asdict(workspace.build_artifact_view(row))

    async def respond(context: RequestContext, _: Request) -> Response:
        data = await context.hub.blob_store.read_blob_async(row.sha256)
        text = workspace.try_decode_text(data)
        raw = data if text is None else None
        return build_json_response(api.ArtifactContent(**metadata, content=text, content_base64=raw))

    return DeferredResponse(respond)


@route(
    "GET /a2a/workspace/artifact/{artifact_id}/download",
    Access.MEMBER,
    operation_id="workspace_download",
    response_type=bytes,
)
def download_artifact(tx: Transaction, caller: Caller, request: api.ArtifactRef) -> DeferredResponse:
    """A file's bytes."""
    row = find_artifact(tx, caller, request.artifact_id)
    download_name = quote(row.filename.replace("\\", "/").rpartition("/")[2], safe="")

    async def respond(context: RequestContext, _: Request) -> Response:
        data = await context.hub.blob_store.read_blob_async(row.sha256)
        headers = DEFAULT_HEADERS | {"content-disposition": f"attachment; filename*=UTF-8''{download_name}"}
        return Response(data, headers=headers, media_type="application/octet-stream")

    return DeferredResponse(respond)


def _find_run(
    tx: Transaction, caller: Caller, request: api.Upload | api.WorkspaceRef, *, lock: bool = False
) -> Run:
    if not (task_id := request.task_id or request.session_id):
        raise ApiError(
            400, "session_id_required", "session_id or task_id is required.", "Add session_id or task_id."
        )
    run, _ = permissions.find_task(tx, caller, task_id, lock=lock)
    permissions.require_participant(tx, caller, run)
    return run


def find_artifact(tx: Transaction, caller: Caller, artifact_id: str) -> Artifact:
    row = artifacts.get_row(tx, artifact_id)
    # A deletion has no content, and a staged file has no run.
    if (
        row
        and row.sha256
        and (run := runs.get_row(tx, row.run_id))
        and permissions.can_read_files(tx, caller, run)
        and workspace.is_artifact_visible(run, row, workspace.get_reader_id(caller, run))
    ):
        return row
    raise build_not_found_error("artifact", artifact_id)
