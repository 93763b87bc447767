"""Registers the operations of the views, and tracks when their results may have changed."""

import functools
import secrets
from typing import TYPE_CHECKING

from covey.concurrency.notifier import Notifier, compute_deadline
from covey.daemon.context import ServiceContext
from covey.operations import work
from covey.operations.overview import GetOverview, TeamView
from covey.operations.report import GetReport, Report
from covey.protocol.ops import PRESENCE_PREFIX, RECORD_PREFIX, TASK_PREFIX

if TYPE_CHECKING:
    from covey.daemon.overview.views import Views

_HUB_STARTUP_SECONDS = 1
"""How long after the node has begun to connect to its hub a listing waits for the first reply."""


def start_overview_service(context: ServiceContext) -> None:
    service = OverviewService(context)
    context.operations.register_handler(GetOverview, service.get_overview)
    context.operations.register_handler(GetReport, service.get_report)
    context.operations.register_handler(work.ListWork, service.list_work)
    context.operations.register_handler(work.ListAttention, service.list_attention)
    context.operations.register_handler(work.ListTeam, service.list_team)
    context.operations.register_handler(work.WaitForChange, service.wait_for_change)


class OverviewService:
    """Imports the views and builds their index at the first listing."""

    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        self._notifier = Notifier()
        self._epoch, self._change_count = secrets.token_hex(4), 0
        node = context.node
        for prefix in (TASK_PREFIX, RECORD_PREFIX, PRESENCE_PREFIX):
            node.state.replica.watch_prefix(prefix, self._record_change)
        for listeners in (
            node.tasks.leases.on_change,
            node.tasks.leases.on_expiry,
            node.peers.on_change,
            node.replication.peer_manager.on_change,
            node.store.after_rollback,
            context.operations.task_router.on_hub_change,
        ):
            listeners.append(self._record_change)

    async def get_overview(self, call: GetOverview) -> TeamView:
        return self._views.build_overview(call, await self._prepare_listing())

    async def get_report(self, call: GetReport) -> Report:
        from covey.daemon.overview.report import read_evicted_tasks

        evicted_tasks = await read_evicted_tasks(self._context.node, call.since_ms)
        return self._views.build_report(call, await self._prepare_listing(), evicted_tasks)

    async def list_work(self, call: work.ListWork) -> work.WorkList:
        return self._views.list_work(call, await self._prepare_listing())

    async def list_attention(self, call: work.ListAttention) -> work.AttentionList:
        return self._views.list_attention(call, await self._prepare_listing())

    async def list_team(self, _: work.ListTeam) -> work.TeamList:
        return self._views.list_team(await self._prepare_listing())

    async def wait_for_change(self, call: work.WaitForChange) -> work.CurrentVersion:
        await self._notifier.wait_until(
            lambda: self._version != call.version, compute_deadline(call.timeout_seconds)
        )
        return work.CurrentVersion(version=self._version)

    @property
    def _version(self) -> str:
        return f"{self._epoch}.{self._change_count}"

    @functools.cached_property
    def _views(self) -> Views:
        from covey.daemon.overview.views import Views

        return Views(self._context)

    async def _prepare_listing(self) -> work.Listing:
        node, router = self._context.node, self._context.operations.task_router
        await node.tasks.commits.refresh_clones()
        if runs := router.runs:
            await self._notifier.wait_until(
                lambda: runs.get_state().status != "connecting", runs.started_at + _HUB_STARTUP_SECONDS
            )
        node.process_expired_leases()
        node.tasks.queue.requeue_expired()
        hub = router.runs.get_state() if router.runs else work.HubState()
        return work.Listing(version=self._version, now=node.now(), hub=hub)

    def _record_change(self, *_: object) -> None:
        self._change_count += 1
        self._notifier.notify_all()
