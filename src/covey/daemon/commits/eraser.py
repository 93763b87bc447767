"""Erases the unmerged commits, branches and bundles of deleted tasks from this machine."""

import asyncio
import logging
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from covey.daemon.context import ServiceContext
from covey.daemon.deletion_follower import DeletionFollower
from covey.node.tasks.commit_tracker import list_task_commits
from covey.protocol.deletion import Erasure, KeptWork, UnreachableWork

log = logging.getLogger(__name__)


def start_commit_eraser(context: ServiceContext) -> Coroutine[Any, Any, None]:
    eraser = CommitEraser(context)
    context.node.tasks.deleter.commit_erasers.append(eraser.erase_tasks)
    return DeletionFollower(context.node, "commits", eraser.erase_and_log).run()


class CommitEraser:
    """Runs one erasure at a time, in a thread."""

    def __init__(self, context: ServiceContext) -> None:
        self._node = context.node
        self._state_directory = context.state_directory
        self._lock = asyncio.Lock()
        self._logged_work: set[KeptWork | UnreachableWork] = set()
        self._heads_by_task: dict[str, set[str]] = {}

    async def erase_and_log(self, task_ids: set[str]) -> bool:
        """Return whether nothing is left to retry."""
        erasure = await self.erase_tasks(dict.fromkeys(sorted(task_ids), ()))
        remaining_work: set[KeptWork | UnreachableWork] = {*erasure.kept, *erasure.unreachable}
        for work in remaining_work - self._logged_work:
            level = logging.WARNING if isinstance(work, KeptWork) else logging.INFO
            log.log(level, work.describe(), extra={"action": "erase_commits"})
        self._logged_work = remaining_work
        return erasure.is_complete

    async def erase_tasks(self, commits_by_task: Mapping[str, Sequence[str]]) -> Erasure:
        from covey.project.erasure import erase_task_work

        await self._node.store.wait_for_commit()
        async with self._lock:
            tasks = self._node.tasks.backlog.recent.values()
            live_commits = {commit: task.id for task in tasks for commit in list_task_commits(task)}
            return await asyncio.to_thread(
                erase_task_work, self._state_directory, commits_by_task, live_commits, self._heads_by_task
            )
