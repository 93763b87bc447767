"""Responses that wait for events: long polls and server-sent events."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable

from starlette.requests import Request
from starlette.responses import Response

from covey.hub.api.http_protocol import CONNECTION_KEY
from covey.hub.api.responses import build_json_response, build_sse_response
from covey.hub.api.routing import DeferredResponse, RequestContext
from covey.hub.conversions import MINUTE, encode_json
from covey.hub.core import event_log
from covey.hub.core.hub import Hub
from covey.hub.db.errors import StoreUnavailableError
from covey.hub.db.tables import nodes
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity.authentication import Caller, authenticate_caller
from covey.hubclient.events import EventView, Poll, Polled

KEEP_ALIVE_SECONDS = 30
MAX_POLL_MS = 55_000
_EVENT_BATCH_SIZE = 200
_OUTAGE_RETRY_SECONDS = 3
_MAX_REDELIVERIES = 5
"""Some clients reset every connection, and would otherwise never get past their first events."""


_cursor_updates: dict[str, asyncio.Task[None]] = {}
"""Per node, the in-flight write that advances its cursor past the events of its last poll."""
_rewinds: dict[str, tuple[int, int]] = {}
"""Per node, the position to which its cursor was last moved back, and how many times in a row."""


def poll_events(node_id: str, poll: Poll) -> DeferredResponse:
    """Long-poll the stream of `node_id`.

    The cursor advances after the response, unless the next poll could reach another process first.
    Without `poll.after`, it moves back if the connection ends before the client has read the response.
    """

    def read_cursor(tx: Transaction) -> tuple[int, bool]:
        node = nodes.require_row(tx, node_id)
        return node.poll_cursor if poll.after is None else poll.after, node.seen_at < tx.now - MINUTE

    async def advance_cursor(hub: Hub, start: int, position: int) -> None:
        try:
            # On an outage the events are redelivered.
            with contextlib.suppress(StoreUnavailableError):
                await hub.run_transaction_async(lambda tx: _mark_delivered(tx, node_id, position, start))
        finally:
            if _cursor_updates.get(node_id) is asyncio.current_task():
                del _cursor_updates[node_id]

    async def build_response(context: RequestContext, request: Request) -> Response:
        hub, deadline = context.hub, time.monotonic() + min(poll.timeout_ms, MAX_POLL_MS) / 1000
        if node_id in _cursor_updates:
            await asyncio.wait([_cursor_updates[node_id]])
        after, is_stale = await hub.run_transaction_async(read_cursor, write=False)
        if is_stale:
            await hub.run_transaction_async(lambda tx: _mark_delivered(tx, node_id, 0))
        disconnected, was_notified = asyncio.ensure_future(request.receive()), False
        try:
            with hub.notifier.subscribe_topic(node_id) as waiter:
                disconnected.add_done_callback(lambda _: waiter.notify())
                while True:
                    events = await hub.run_transaction_async(
                        functools.partial(
                            event_log.read_events, stream=node_id, after=after, limit=poll.limit
                        ),
                        write=False,
                    )
                    if (
                        events
                        or disconnected.done()
                        or hub.notifier.is_closed
                        or time.monotonic() >= deadline
                    ):
                        break
                    # A notification that brought no event may be for a cursor that has moved back.
                    if was_notified and poll.after is None:
                        cursor, _ = await hub.run_transaction_async(read_cursor, write=False)
                        if cursor < after:
                            after = cursor
                            continue
                    was_notified = await waiter.wait(deadline - time.monotonic())
            # Do not advance the cursor for a client that has disconnected.
            if events and not disconnected.done():
                _cursor_updates[node_id] = cursor_update = asyncio.create_task(
                    advance_cursor(hub, after if poll.after is None else 0, events[-1].seq)
                )
                if poll.after is None and (connection := request.scope.get(CONNECTION_KEY)):
                    connection.watch_response(lambda: _rewind_cursor(hub, node_id, after, cursor_update))
                if poll.after is None and hub.notifier.is_shared:
                    await asyncio.wait([cursor_update])
        finally:
            disconnected.cancel()
        return build_json_response(Polled(events))

    return DeferredResponse(build_response)


def respond_when_ready(
    stream: str,
    wait_ms: int,
    read_result: Callable[[Transaction, Caller], tuple[object, bool]],
    partial_result: object = None,
) -> DeferredResponse:
    """Respond with the result of `read_result` once it reports ready, or after `wait_ms`.

    It is evaluated again on each notification for `stream`.
    """

    async def build_response(context: RequestContext, request: Request) -> Response:
        hub, deadline = context.hub, time.monotonic() + min(wait_ms, MAX_POLL_MS) / 1000
        with hub.notifier.subscribe_topic(stream) as waiter:
            while True:
                reply, ready = await hub.run_transaction_async(
                    lambda tx: read_result(tx, authenticate_caller(tx, context.credentials)), write=False
                )
                if ready or hub.notifier.is_closed or time.monotonic() >= deadline:
                    return build_json_response(reply)
                await waiter.wait(deadline - time.monotonic())

    return DeferredResponse(build_response, partial_result)


def _mark_delivered(tx: Transaction, node_id: str, position: int, start: int = 0) -> None:
    """Advance the cursor to `position`, unless it has moved back before `start`, where delivery began."""
    node = nodes.require_row(tx, node_id, lock=True)
    cursor = node.poll_cursor if node.poll_cursor < start else max(node.poll_cursor, position)
    nodes.update_row(tx, node, poll_cursor=cursor, seen_at=tx.now)


async def _rewind_cursor(hub: Hub, node_id: str, position: int, cursor_update: asyncio.Task[None]) -> None:
    """Have the next poll deliver the events after `position` again, once `cursor_update` has ended."""

    def write_cursor(tx: Transaction) -> None:
        node = nodes.require_row(tx, node_id, lock=True)
        nodes.update_row(tx, node, poll_cursor=min(node.poll_cursor, position))

    last_position, count = _rewinds.get(node_id, (position, 0))
    count = count + 1 if last_position == position else 1
    _rewinds[node_id] = position, count
    await asyncio.wait([cursor_update])
    while count <= _MAX_REDELIVERIES and not hub.notifier.is_closed:
        try:
            await hub.run_transaction_async(write_cursor)
        except StoreUnavailableError:
            await asyncio.sleep(_OUTAGE_RETRY_SECONDS)
        else:
            hub.notifier.publish_topics({node_id: 0})
            return


def stream_events(
    stream: str,
    after: int,
    duration_ms: int | None,
    authorize: Callable[[Transaction, Caller], object] = lambda tx, caller: None,
    *,
    as_queue: bool = False,
) -> DeferredResponse:
    """Stream events for `duration_ms`, or until `authorize` raises. `as_queue` also advances the node's poll
    cursor.
    """

    async def generate_frames(context: RequestContext) -> AsyncIterator[bytes]:
        hub, position = context.hub, after
        deadline = time.monotonic() + (float("inf") if duration_ms is None else duration_ms / 1000)

        def read_batch(tx: Transaction) -> list[EventView]:
            authorize(tx, authenticate_caller(tx, context.credentials))
            return event_log.read_events(tx, stream, position, _EVENT_BATCH_SIZE)

        yield b"retry: 3000\n\n"
        saved_position, saved_at = after, 0
        with hub.notifier.subscribe_topic(stream) as waiter:
            while not hub.notifier.is_closed:
                timeout_seconds = KEEP_ALIVE_SECONDS
                try:
                    if events := await hub.run_transaction_async(read_batch, write=False):
                        yield b"".join(
                            b"id: %d\ndata: %s\n\n" % (event.seq, encode_json(event)) for event in events
                        )
                        position = events[-1].seq
                    if as_queue and (saved_position < position or saved_at < hub.clock() - 5 * MINUTE):
                        await hub.run_transaction_async(
                            functools.partial(_mark_delivered, node_id=stream, position=position)
                        )
                        saved_position, saved_at = position, hub.clock()
                    if len(events) == _EVENT_BATCH_SIZE:
                        continue
                except ApiError:
                    return
                # Keep the stream open and resume from the same event.
                except StoreUnavailableError:
                    timeout_seconds = _OUTAGE_RETRY_SECONDS
                if (remaining_seconds := deadline - time.monotonic()) <= 0:
                    return
                if not await waiter.wait(min(remaining_seconds, timeout_seconds)):
                    yield b": keep-alive\n\n"

    async def build_response(context: RequestContext, request: Request) -> Response:
        return build_sse_response(request, generate_frames(context))

    return DeferredResponse(build_response)
