"""The diffs of a repository run. Its workers send them as files, since the hub runs no git."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from covey.hub.api.routes import files
from covey.hub.api.routing import DeferredResponse, RequestContext
from covey.hub.errors import build_not_found_error
from covey.hub.web.routing import PageContext, register_page
from covey.hubclient.files import ArtifactView
from covey.hubclient.runs import RunView
from covey.protocol.repository_runs import DIFF_TYPE, PARTIAL_DIFF_TYPE, get_diff_path
from covey.web.diff_view import build_diff_response


def find_diff_file(run: RunView, task_id: str, base: str, commit: str) -> ArtifactView | None:
    """Return the diff from `base` to `commit` that the step `task_id` sent, if it is still stored."""
    path = get_diff_path(task_id, base, commit)
    return next(
        (file for file in reversed(run.files) if (file.filename, file.task_id) == (path, task_id)), None
    )


def is_partial_diff(file: ArtifactView) -> bool:
    return file.artifact_type == PARTIAL_DIFF_TYPE


@register_page("/swarm/diffs/{artifact_id}")
def show_diff(context: PageContext) -> DeferredResponse:
    row = files.find_artifact(context.tx, context.caller, context.params["artifact_id"])
    if row.type not in (DIFF_TYPE, PARTIAL_DIFF_TYPE):
        raise build_not_found_error("diff", row.id)

    async def respond(request_context: RequestContext, request: Request) -> Response:
        text = (await request_context.hub.blob_store.read_blob_async(row.sha256)).decode(errors="replace")
        return await asyncio.to_thread(build_diff_response, text, request.query_params.get("file"))

    return DeferredResponse(respond)
