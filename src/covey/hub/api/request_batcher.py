"""Runs concurrent requests in one transaction, so that they share reads, statements and the commit.

Each request still succeeds or fails independently, and none is answered before the commit. A request starts
immediately if no batch is running.
"""

import asyncio
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey.hub.api.routing import RequestContext, Route, serve_batch, serve_request
from covey.hub.core.hub import Hub
from covey.hub.db.errors import StoreUnavailableError
from covey.hub.errors import ApiError

log = logging.getLogger("covey.hub.requests")

_MAX_BODY_BYTES = 64 * 1024
_MAX_BATCH_SIZE = 200
# Event loop iterations needed to write a response, read the next request and route it.
_MAX_IDLE_ITERATIONS = 3
# How long a batch that is blocked on a lock may delay the next batch.
_BATCH_TIMEOUT_SECONDS = 0.1


def can_batch(route: Route, fields: dict[str, Any], body_size: int) -> bool:
    """Return False for a request that would delay its batch: one that is large, stores files or copies an
    asset.
    """
    is_expensive = fields.get("attachments") or fields.get("asset_id") or fields.get("result_asset_id")
    return route.prefetch is not None and body_size <= _MAX_BODY_BYTES and not is_expensive


@dataclass
class _PendingRequest:
    context: RequestContext
    fields: dict[str, Any]
    future: asyncio.Future[Any]


class RequestBatcher:
    """Queues requests by route and runs each queue as one transaction."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        # Oldest first.
        self._pending: dict[Route, list[_PendingRequest]] = {}
        self._is_running = False
        self._tasks: set[asyncio.Task[None]] = set()

    async def submit_request(self, context: RequestContext, route: Route, fields: dict[str, Any]) -> Any:
        future = asyncio.get_running_loop().create_future()
        self._pending.setdefault(route, []).append(_PendingRequest(context, fields, future))
        if not self._is_running:
            self._is_running = True
            self._spawn_task(self._drain_queues())
        return await future

    def _spawn_task(self, coroutine: Any) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _drain_queues(self) -> None:
        """Run one batch at a time: concurrent batches would be smaller and would contend for the GIL."""
        try:
            while self._pending:
                await self._collect_ready_requests()
                route = next(iter(self._pending))
                pending = self._pending.pop(route)
                if pending[_MAX_BATCH_SIZE:]:
                    self._pending[route] = pending[_MAX_BATCH_SIZE:]
                batch_task = self._spawn_task(self._run_batch(route, pending[:_MAX_BATCH_SIZE]))
                await asyncio.wait([batch_task], timeout=_BATCH_TIMEOUT_SECONDS)
        finally:
            self._is_running = False

    async def _collect_ready_requests(self) -> None:
        """Yield until requests already in socket buffers are queued, so that they join this commit."""
        count = idle_iterations = 0
        while idle_iterations < _MAX_IDLE_ITERATIONS and count < _MAX_BATCH_SIZE:
            await asyncio.sleep(0)
            previous_count, count = count, sum(map(len, self._pending.values()))
            idle_iterations = idle_iterations + 1 if count == previous_count else 0

    async def _run_batch(self, route: Route, batch: Sequence[_PendingRequest]) -> None:
        requests = [(request.context, request.fields) for request in batch]
        replies: Sequence[Any]
        try:
            if len(batch) == 1:
                context, fields = requests[0]
                replies = [
                    await self._hub.run_transaction_async(
                        lambda tx: serve_request(tx, context, route, fields)
                    )
                ]
            else:
                replies = await self._hub.run_transaction_async(
                    functools.partial(serve_batch, route=route, requests=requests)
                )
        except Exception as error:
            # An error that rolled back the whole batch, such as an overdraft, may concern only some requests.
            if len(batch) > 1 and not (isinstance(error, StoreUnavailableError) and error.may_have_committed):
                if not isinstance(error, ApiError | StoreUnavailableError):
                    log.exception(
                        "A batch of %d %s requests failed; retrying each one",
                        len(batch),
                        route.name,
                        extra={"action": "batch_failed"},
                    )
                await asyncio.gather(*(self._run_batch(route, [request]) for request in batch))
                return
            replies = [error] * len(batch)
        for request, reply in zip(batch, replies, strict=True):
            if not request.future.cancelled():
                (request.future.set_exception if isinstance(reply, Exception) else request.future.set_result)(
                    reply
                )
