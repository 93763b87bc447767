"""Requests the commit of each task as it changes. Git runs only once a commit must be sent or received."""

import asyncio
import functools
import logging
from typing import TYPE_CHECKING

from covey.concurrency.notifier import compute_deadline
from covey.daemon.commits.clone_loader import CloneLoader
from covey.daemon.context import ServiceContext
from covey.node.tasks.models import Task

if TYPE_CHECKING:
    from collections.abc import Coroutine
    from typing import Any

    from covey.daemon.commits.exchange import CommitExchange

_POLL_SECONDS = 2
_IDLE_POLL_SECONDS = 3600

log = logging.getLogger(__name__)


def start_commit_service(context: ServiceContext) -> Coroutine[Any, Any, None]:
    return CommitService(context).run()


class CommitService:
    """Connects the node's `CommitTracker` to the clones and to the `CommitExchange`."""

    def __init__(self, context: ServiceContext) -> None:
        self._node = node = context.node
        self._state_directory = context.state_directory
        self._tracker = node.tasks.commits
        self._loader = CloneLoader(node, context.state_directory)
        self._has_exchange = False
        self._tracker.on_refresh.append(self._refresh_clones)
        node.tasks.backlog.on_change.append(lambda task, _previous, _change: self._track_task(task))
        node.peers.on_change.append(self._track_all_tasks)
        node.replication.peer_manager.on_change.append(self._on_sessions_changed)
        node.replication.peer_manager.on_bundle_frame.append(
            lambda session, frame: self._exchange.receive_frame(session, frame)
        )

    async def run(self) -> None:
        tracker = self._tracker
        try:
            while True:
                try:
                    await self._reload_clones()
                    if self._has_exchange or any(clone.requests for clone in tracker.clones.values()):
                        self._exchange.start_due_work()
                # A repository is the user's to move or break, which must not stop the node.
                except Exception:
                    log.exception("Commits could not be requested", extra={"action": "fetch"})
                is_active = self._has_exchange or self._node.replication.peer_manager.sessions
                await tracker.notifier.wait(
                    compute_deadline(_POLL_SECONDS if is_active else _IDLE_POLL_SECONDS)
                )
        finally:
            if self._has_exchange:
                await asyncio.shield(self._exchange.close())

    @functools.cached_property
    def _exchange(self) -> CommitExchange:
        from covey.daemon.commits.exchange import CommitExchange

        self._has_exchange = True
        return CommitExchange(self._node, self._state_directory, self._reload_clones)

    async def _refresh_clones(self) -> None:
        await self._reload_clones()
        if self._has_exchange:
            await self._exchange.fetcher.recheck_failed_requests()

    async def _reload_clones(self) -> None:
        if await self._loader.reload_if_changed():
            self._track_all_tasks()
            if self._has_exchange:
                self._exchange.retry_all()

    def _on_sessions_changed(self) -> None:
        if self._has_exchange:
            self._exchange.update_links()
        self._tracker.notifier.notify_all()

    def _track_all_tasks(self) -> None:
        if self._tracker.clones:
            tasks = [task for task in self._node.tasks.backlog.recent.values() if task.git or task.attempt]
            for task in sorted(tasks, key=lambda task: task.entry.hlc.rank):
                self._track_task(task)

    def _track_task(self, task: Task) -> None:
        clones = self._tracker.clones.values()
        if clones and (task.git or task.attempt) and self._node.tasks.scheduler.is_trusted(task):
            for clone in clones:
                self._tracker.track_task(clone, task)
