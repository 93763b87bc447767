"""Keeps a copy of the outlines of the user's runs, so that no view waits for the hub."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from covey.concurrency.backoff import compute_backoff
from covey.concurrency.notifier import compute_deadline
from covey.errors import CoveyError
from covey.hubclient.client import HubClient, HubRefusal, HubUnreachable
from covey.hubclient.outlines import OutlineQuery, RunOutline, RunOutlines

if TYPE_CHECKING:
    from covey.hub_connector.connector import HubConnector

_ROUTE = "GET /a2a/swarm/outlines"
_CALL_TIMEOUT_SECONDS = 5
_IDLE_POLL_MS = 50_000
_ACTIVE_POLL_MS = 5_000
"""The hub emits no event when an agent goes offline or reports usage."""
_MAX_RETRY_SECONDS = 5
_REFUSAL_RETRY_SECONDS = 60


class RunMirror:
    """Long-polls the hub as this machine's user, and reports each change to `connector.on_change`."""

    def __init__(self, connector: HubConnector) -> None:
        self.runs: dict[str, RunOutline] = {}
        self.deleted_run_ids: list[str] = []
        self.is_loaded = False
        self.error_message = ""
        """Why `runs` may be out of date."""
        self._connector = connector
        self._version: str | None = None

    async def follow_runs(self) -> None:
        failure_count = 0
        while True:
            try:
                await self._connector.require_available()
                membership = self._connector.membership
                async with HubClient(
                    membership.url, membership.operator_token, timeout=_CALL_TIMEOUT_SECONDS
                ) as hub:
                    while membership is self._connector.membership:
                        delay_ms, failure_count = await self.fetch_outlines(hub, should_wait=True), 0
                        await asyncio.sleep(delay_ms / 1000)
            except CoveyError as error:
                self._record_error(error)
                # A hosted hub is usable as soon as it has started.
                failure_count = 0 if error.code == "hub_starting" else failure_count + 1
                delay_seconds = (
                    _REFUSAL_RETRY_SECONDS
                    if isinstance(error, HubRefusal)
                    else compute_backoff(failure_count, 0.25, _MAX_RETRY_SECONDS)
                )
                await self._connector.membership_changed.wait(compute_deadline(delay_seconds))

    async def fetch_outlines(self, hub: HubClient, *, should_wait: bool = False) -> int:
        """Update `runs`, and return the delay in milliseconds that the hub asks for before the next poll."""
        is_active = any(run.status == "running" for run in self.runs.values())
        wait_ms = (_ACTIVE_POLL_MS if is_active else _IDLE_POLL_MS) * should_wait
        reply = await hub.call(_ROUTE, OutlineQuery(self._version, wait_ms), RunOutlines, wait_ms=wait_ms)
        if reply.version != self._version:
            self.runs = {run.task_id: run for run in reply.runs}
            self.deleted_run_ids = reply.deleted_run_ids
            self._version, self.is_loaded, self.error_message = reply.version, True, ""
            self._connector.on_change()
        return reply.next_poll_after_ms

    @contextlib.asynccontextmanager
    async def use_client(self) -> AsyncIterator[HubClient]:
        """Yield a client that acts as this machine's user."""
        await self._connector.require_available()
        membership = self._connector.membership
        async with HubClient(membership.url, membership.operator_token, timeout=_CALL_TIMEOUT_SECONDS) as hub:
            yield hub

    async def refresh_outlines(self, hub: HubClient) -> None:
        """Make `runs` show the effect of a call that has just succeeded."""
        with contextlib.suppress(HubUnreachable, HubRefusal):
            await self.fetch_outlines(hub)

    def _record_error(self, error: CoveyError) -> None:
        message = str(error)
        if isinstance(error, HubRefusal) and error.status == 404:
            message = "It is too old to list them here. Upgrade it, or use `covey swarm --list`."
        self._version = None
        if error.code != "hub_starting" and message != self.error_message:
            self.error_message = message
            self._connector.on_change()
