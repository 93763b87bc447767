"""The routes with which a node mirrors its owner's runs, and deletes one."""

import asyncio
import time

from starlette.requests import Request
from starlette.responses import Response

from covey.hub.admin import run_deletion
from covey.hub.api import run_outlines
from covey.hub.api.responses import build_json_response
from covey.hub.api.routing import Access, DeferredResponse, RequestContext, route
from covey.hub.api.streams import MAX_POLL_MS
from covey.hub.db.transaction import Transaction
from covey.hub.identity.authentication import Caller, authenticate_caller
from covey.hubclient.outlines import OutlineQuery, RunDeleted, RunDeletionRequest, RunOutlines

_IDLE_FACTOR = 9
"""After each read, a poller rests this many times as long, so that it takes a tenth of a thread at most."""
_MAX_REST_SECONDS = 2


@route("GET /a2a/swarm/outlines", Access.MEMBER, operation_id="swarm_outlines", response_type=RunOutlines)
def list_run_outlines(tx: Transaction, caller: Caller, request: OutlineQuery) -> DeferredResponse:
    """Your unfinished runs with their steps, and those of the last week. With `wait_ms`, a long poll."""
    user_id = caller.user.id

    async def build_response(context: RequestContext, _: Request) -> Response:
        hub, deadline = context.hub, time.monotonic() + min(request.wait_ms, MAX_POLL_MS) / 1000

        def read_outlines(tx: Transaction) -> RunOutlines:
            return run_outlines.build_outlines(tx, authenticate_caller(tx, context.credentials))

        run_ids: set[str] = set()
        while True:
            with hub.notifier.subscribe_topic(user_id, *run_ids) as waiter:
                started_at = time.monotonic()
                outlines = await hub.run_transaction_async(read_outlines, write=False)
                rest_seconds = min((time.monotonic() - started_at) * _IDLE_FACTOR, _MAX_REST_SECONDS)
                if outlines.version != request.version or hub.notifier.is_closed or started_at >= deadline:
                    outlines.next_poll_after_ms = round(rest_seconds * 1000)
                    return build_json_response(outlines)
                # A run that was not subscribed to may have changed since the read.
                if (read_ids := {run.task_id for run in outlines.runs}) <= run_ids:
                    await asyncio.sleep(rest_seconds)
                    await waiter.wait(deadline - time.monotonic())
                run_ids = read_ids

    return DeferredResponse(build_response)


@route("POST /a2a/swarm/delete", Access.MEMBER, operation_id="swarm_delete")
def delete_run(tx: Transaction, caller: Caller, request: RunDeletionRequest) -> RunDeleted:
    """Delete the bundles, diffs and other files of your ended run. Its workers' machines erase theirs."""
    run_deletion.delete_run_files(tx, caller, request.task_id)
    return RunDeleted()
