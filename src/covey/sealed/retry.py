"""Retries hub calls across a restart or a dropped connection. Every sealed route is idempotent."""

import asyncio
import time

from covey.concurrency.backoff import compute_backoff
from covey.hubclient.client import HubClient, HubUnreachable

_RETRY_TIMEOUT_SECONDS = 30


async def call_with_retry[Reply](hub: HubClient, route: str, request: object, reply: type[Reply]) -> Reply:
    """Call `route`, a method and a path relative to /a2a/privacy/, and retry while `hub` is unreachable."""
    route, failure_count, deadline = route.replace(" ", " /a2a/privacy/"), 0, None
    while True:
        try:
            return await hub.call(route, request, reply, wait_ms=getattr(request, "wait_ms", 0))
        except HubUnreachable:
            deadline = deadline or time.monotonic() + _RETRY_TIMEOUT_SECONDS
            if time.monotonic() > deadline:
                raise
        failure_count += 1
        await asyncio.sleep(compute_backoff(failure_count, 0.2, 3))
