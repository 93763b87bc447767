"""Keeps an open page current over server-sent events, by resending it whenever its HTML changes.

Each connection starts with the whole page, so a client that reconnects misses no update.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from msgspec import Struct

from covey.hub.core.notifier import TopicNotifier, Waiter
from covey.web.sse import MOVED_EVENT, encode_page_event

POLL_INTERVAL_SECONDS = 3
"""Detects changes that emit no event, such as an agent going offline."""


class RenderedPage(Struct):
    """A page's HTML and status, and the event streams that can change it."""

    html: str
    status: int
    watched_streams: set[str]


async def stream_page_updates(
    event_notifier: TopicNotifier, render_page: Callable[[], Awaitable[RenderedPage | None]]
) -> AsyncIterator[bytes]:
    """Yield an event for each render. End with `moved` when `render_page` returns None."""
    last_html = ""
    waiters: dict[str, Waiter] = {}
    with contextlib.ExitStack() as subscriptions:
        while not event_notifier.is_closed:
            started_at = time.monotonic()
            if (rendered := await render_page()) is None:
                yield MOVED_EVENT
                return
            render_seconds = time.monotonic() - started_at
            yield encode_page_event(rendered.html, last_html)
            last_html = rendered.html
            # Render again after subscribing, to include events that preceded the subscription.
            if new_streams := rendered.watched_streams - waiters.keys():
                waiters |= {
                    stream: subscriptions.enter_context(event_notifier.subscribe_topic(stream))
                    for stream in new_streams
                }
                continue
            # Throttle, so that a burst of events uses at most half of a reader thread's time.
            await asyncio.sleep(render_seconds)
            await _wait_for_event(waiters.values())


async def _wait_for_event(waiters: Iterable[Waiter]) -> None:
    wait_tasks = [asyncio.create_task(waiter.wait(POLL_INTERVAL_SECONDS)) for waiter in waiters]
    try:
        await asyncio.wait(wait_tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait_task in wait_tasks:
            wait_task.cancel()
