"""Watches for changes, and has each target notified after a delay that batches them."""

import asyncio
import functools
import logging
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from covey.concurrency.backoff import compute_backoff
from covey.daemon.context import ServiceContext
from covey.errors import CoveyError
from covey.node.state.replica import Change
from covey.notifications.targets import Target, list_targets
from covey.operations.notifications import ReportPoolEvent, SendTestNotification, TargetResult
from covey.protocol.ops import PRESENCE_PREFIX, RECORD_PREFIX, TASK_PREFIX

if TYPE_CHECKING:
    from covey.daemon.notifications.dispatcher import Dispatcher

_PENDING_COUNTER = "notifications_pending"
"""1 from a change until every target is up to date, so that a restart lists the backlog only if it must."""
_MAX_RETRY_SECONDS = 900

log = logging.getLogger(__name__)


def start_notification_service(context: ServiceContext) -> Coroutine[Any, Any, None]:
    return NotificationService(context).run()


class NotificationService:
    """Each target has a task of its own, so one that fails delays no other."""

    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        self._store = context.node.store
        self._change_events = {target: asyncio.Event() for target in list_targets(context.node.settings)}
        self._pending_targets: set[Target] = set()
        context.operations.register_handler(ReportPoolEvent, self._report_pool_event)
        context.operations.register_handler(SendTestNotification, self._send_test)
        if self._change_events:
            for prefix in (TASK_PREFIX, RECORD_PREFIX):
                context.node.state.replica.watch_prefix(prefix, self._record_change)
            context.node.state.replica.watch_prefix(PRESENCE_PREFIX, self._on_presence_change)
            context.operations.task_router.on_hub_change.append(self._record_change)

    async def run(self) -> None:
        if self._change_events and self._store.get_counter(_PENDING_COUNTER):
            self._record_change()
        await asyncio.gather(*map(self._serve_target, self._change_events))

    @functools.cached_property
    def _dispatcher(self) -> Dispatcher:
        from covey.daemon.notifications.dispatcher import Dispatcher

        return Dispatcher(self._context)

    def _on_presence_change(self, change: Change) -> None:
        agents = self._context.node.agents.registry.list_node_agents(change.op.actor.node)
        activities = (agent.profile.activity for agent in agents)
        if any(
            each and (each.state in ("permission", "question") or each.ends_with_question)
            for each in activities
        ):
            self._record_change()

    def _record_change(self, *_: object) -> None:
        if not self._pending_targets:
            self._store.set_counter(_PENDING_COUNTER, 1)
        self._pending_targets.update(self._change_events)
        for event in self._change_events.values():
            event.set()

    async def _serve_target(self, target: Target) -> None:
        has_changed, batch_seconds = (
            self._change_events[target],
            self._context.node.settings.notify_batch_seconds,
        )
        failure_count, logged_message = 0, ""
        while True:
            await has_changed.wait()
            max_seconds = max(batch_seconds, _MAX_RETRY_SECONDS)
            await asyncio.sleep(compute_backoff(failure_count + 1, batch_seconds, max_seconds))
            has_changed.clear()
            try:
                await self._update_target(target)
                failure_count, logged_message = 0, ""
            # Not even a defect in a listing may stop the node.
            except Exception as error:
                if str(error) != logged_message:
                    is_defect = not isinstance(error, CoveyError | OSError)
                    log.warning(
                        "Cannot notify %s: %s",
                        target.name,
                        error,
                        exc_info=is_defect,
                        extra={"action": "notify"},
                    )
                failure_count, logged_message = failure_count + 1, str(error)
                has_changed.set()

    async def _update_target(self, target: Target) -> None:
        from covey.system.desktop_notifications import has_desktop_session

        if target.url or has_desktop_session():
            await self._dispatcher.send_current_notices(target)
        if not self._change_events[target].is_set():
            self._pending_targets.discard(target)
            if not self._pending_targets:
                self._store.set_counter(_PENDING_COUNTER, 0)

    async def _report_pool_event(self, call: ReportPoolEvent) -> bool:
        if self._change_events:
            await self._dispatcher.record_pool_event(call)
            self._record_change()
        return bool(self._change_events)

    async def _send_test(self, _: SendTestNotification) -> list[TargetResult]:
        return await asyncio.gather(*(self._dispatcher.send_test(each) for each in self._change_events))
