"""Sends the usage of a hub's tasks to the hub, which totals it for each run."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from covey.errors import CoveyError
from covey.hubclient.client import HubClient, HubUnreachable
from covey.hubclient.runs import AttemptSpending, AttemptUsage

_RETRY_SECONDS = 1


class UsageForwarder:
    """`use_client` yields the hub client of a seat."""

    def __init__(self, use_client: Callable[[str], AbstractAsyncContextManager[HubClient]]) -> None:
        self._use_client = use_client
        self._unsent_reports: dict[str, tuple[str, AttemptUsage]] = {}
        """The seat and the latest report of each attempt that the hub lacks, by attempt id."""
        self._retry_task: asyncio.Task[None] | None = None

    async def send_report(self, seat: str, report: AttemptUsage) -> AttemptSpending | None:
        """Return the spending of the run's other attempts, or None if the hub refuses the report.

        Raise HubUnreachable if the report is queued instead.
        """
        self._unsent_reports[report.attempt_id] = seat, report
        # Reports go one at a time, so that an older one cannot overwrite a newer one.
        if self._retry_task and not self._retry_task.done():
            raise HubUnreachable("Earlier usage reports have not reached the hub yet.")
        try:
            return await self._deliver_report(seat, report)
        except HubUnreachable:
            if self._retry_task is None or self._retry_task.done():
                self._retry_task = asyncio.create_task(self._retry_reports())
            raise

    def close(self) -> None:
        if self._retry_task:
            self._retry_task.cancel()

    async def _retry_reports(self) -> None:
        while self._unsent_reports:
            try:
                await self._deliver_report(*next(iter(self._unsent_reports.values())))
            except HubUnreachable:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _deliver_report(self, seat: str, report: AttemptUsage) -> AttemptSpending | None:
        spending = None
        try:
            async with self._use_client(seat) as hub:
                spending = await hub.report_usage(report)
        except CoveyError as error:
            # Any other error would only be repeated, as by a hub that is too old to have the route.
            if isinstance(error, HubUnreachable):
                raise
        if self._unsent_reports.get(report.attempt_id) == (seat, report):
            del self._unsent_reports[report.attempt_id]
        return spending
