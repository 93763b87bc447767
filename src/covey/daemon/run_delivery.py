"""Delivers an accepted repository run to the clone that started it, if no `covey swarm` is following it."""

import asyncio
import contextlib
import logging
import os
from collections import Counter
from collections.abc import Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.concurrency.backoff import compute_backoff
from covey.concurrency.notifier import get_loop_time
from covey.config.state_directory import PENDING_RUNS_DIRECTORY
from covey.daemon.context import ServiceContext
from covey.errors import CoveyError

if TYPE_CHECKING:
    from covey.tools.hub_runs import HubRuns

_POLL_SECONDS = 2
"""A command that exits sends no notification."""
_MAX_BACKOFF_SECONDS = 3600

log = logging.getLogger(__name__)


def start_run_delivery(context: ServiceContext) -> Coroutine[Any, Any, None]:
    return RunDeliveryService(context).run()


class RunDeliveryService:
    """Runs `covey swarm --resume` for each such run, one at a time."""

    def __init__(self, context: ServiceContext) -> None:
        self._state_directory = context.state_directory
        self._router = context.operations.task_router
        self._has_changed = asyncio.Event()
        self._failure_counts = Counter[str]()
        self._retry_times: dict[str, float] = {}
        self._router.on_hub_change.append(self._has_changed.set)

    async def run(self) -> None:
        directory, should_poll = Path(self._state_directory.get_path(PENDING_RUNS_DIRECTORY)), False
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_changed.wait(), _POLL_SECONDS if should_poll else None)
            self._has_changed.clear()
            should_poll = False
            for run_id in sorted(path.stem for path in directory.glob("*.json")):  # noqa: ASYNC240
                if (runs := self._router.runs) and runs.get_state().status == "connected":
                    should_poll |= not await self._try_delivery(runs, run_id)

    async def _try_delivery(self, runs: HubRuns, run_id: str) -> bool:
        """Return False if it must be repeated even though the run does not change."""
        if get_loop_time() < self._retry_times.get(run_id, 0):
            return False
        try:
            return await self._deliver_run(runs, run_id)
        except (CoveyError, OSError) as error:
            log.warning("Cannot deliver %s: %s", run_id, error, extra={"action": "deliver_run"})
            self._failure_counts[run_id] += 1
            delay_seconds = compute_backoff(self._failure_counts[run_id], _POLL_SECONDS, _MAX_BACKOFF_SECONDS)
            self._retry_times[run_id] = get_loop_time() + delay_seconds
            return False

    async def _deliver_run(self, runs: HubRuns, run_id: str) -> bool:
        from covey.daemon.user_commands import run_user_command
        from covey.hubclient.client import HubRefusal
        from covey.project.pending_runs import PendingRun

        outline = runs.outlines.get(run_id)
        if outline and (outline.status in ("running", "awaiting_acceptance") or outline.can_retry):
            return True
        pending_run = PendingRun(self._state_directory, run_id)
        if not pending_run.try_lock():
            return False
        pending_run.release_lock()
        try:
            # An outline may be out of date, and a run that ended over a week ago has none.
            status = await runs.fetch_status(run_id)
        except HubRefusal as error:
            if error.status not in (403, 404):
                raise
            status = ""
        if status in ("running", "awaiting_acceptance"):
            return True
        delivery = pending_run.read_delivery()
        if delivery and status == "settled" and await asyncio.to_thread(os.path.isdir, delivery.directory):
            environment = dict(os.environ) | delivery.environment
            arguments = ("swarm", "--json", f"--resume={run_id}")
            await run_user_command(self._state_directory, delivery.directory, environment, *arguments)
        pending_run.discard_delivery()
        return True
