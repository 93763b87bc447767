"""The task tools. They span the backlog and a joined hub, so that an agent has one loop for both."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.node.node import Node
from covey.operations import table
from covey.operations.delivery import SuspendTask
from covey.operations.results import NextWork, Released, TaskChanged, Tasks
from covey.operations.usage import RecordUsage, UsageRecorded
from covey.protocol.canonical_json import encode_compact
from covey.tools.backlog_tasks import BacklogTaskSource
from covey.tools.call_context import UNLIMITED_BYTES, Caller, Reply
from covey.tools.task_list import format_empty_listing
from covey.tools.task_source import TaskSource

if TYPE_CHECKING:
    from covey.tools.hub_runs import HubRuns

_POLL_INTERVAL_SECONDS = 1
"""The expiry of a lease or a cooldown sends no notification."""


class TaskRouter:
    """Routes each task tool to the source that has the task. A joined hub sets `hub` and `runs`."""

    def __init__(self, node: Node) -> None:
        self.backlog: TaskSource = BacklogTaskSource(node)
        self.hub: TaskSource | None = None
        self.runs: HubRuns | None = None
        self.on_hub_change: list[Callable[[], None]] = []
        """Called when `runs`, its outlines or a seat's assignments have changed."""

    def report_hub_change(self) -> None:
        for notify in self.on_hub_change:
            notify()

    async def next_task(self, node: Node, caller: Caller, call: table.NextTask) -> Reply[NextWork]:
        """Return a task that is already claimed for `caller`, else one from the backlog, else the hub's."""
        searches = [source.start_search(caller, call) for source in (self.backlog, self.hub) if source]
        may_block = sum(search.is_enabled for search in searches) == 1
        while True:
            results = []
            for search in sorted(searches, key=lambda search: not search.has_claimed_task):
                results.append(result := await search.poll(may_block=may_block))
                if result.task:
                    return Reply(result, model_view=result.task)
            deadline = max(search.deadline for search in searches)
            if get_loop_time() >= deadline:
                return _build_no_work_reply(results)
            await node.tasks.queue.notifier.wait(min(deadline, compute_deadline(_POLL_INTERVAL_SECONDS)))

    async def complete_task(self, node: Node, caller: Caller, call: table.CompleteTask) -> Reply[TaskChanged]:
        return await self.select_source(caller, call.task_id).complete_task(caller, call)

    async def fail_task(self, node: Node, caller: Caller, call: table.FailTask) -> Reply[TaskChanged]:
        return await self.select_source(caller, call.task_id).fail_task(caller, call)

    async def release_task(self, node: Node, caller: Caller, call: table.ReleaseTask) -> Reply[Released]:
        return await self.select_source(caller, call.task_id).release_task(caller, call)

    async def record_usage(self, node: Node, caller: Caller, call: RecordUsage) -> Reply[UsageRecorded]:
        node.tasks.usage.store_attempt(caller.actor, call.task_id, call.attempt_id, call.record)
        source = self.select_source(caller, call.task_id)
        return Reply(UsageRecorded(status=await source.report_usage(caller, call)))

    async def suspend_task(self, node: Node, caller: Caller, call: SuspendTask) -> Reply[TaskChanged]:
        return await self.select_source(caller, call.task_id).suspend_task(caller, call)

    async def list_tasks(self, node: Node, caller: Caller, call: table.ListTasks) -> Reply:
        if call.task_id:
            return await self.select_source(caller, call.task_id).get_task(caller, call.task_id, call.cursor)
        hub_result, backlog_caller = Tasks(tasks=[]), caller
        # The hub's tasks take up to a third of the first page.
        if self.hub and not call.cursor:
            hub_result = await self.hub.list_tasks(_limit_page(caller, caller.page_bytes // 3), call)
            backlog_caller = _limit_page(caller, caller.page_bytes - len(encode_compact(hub_result.tasks)))
        result = await self.backlog.list_tasks(backlog_caller, call)
        result.tasks += hub_result.tasks
        result.counts |= hub_result.counts
        result.lacks_hub_tasks = hub_result.lacks_hub_tasks
        result.has_hub = caller.is_command and self.hub is not None
        return Reply(result, "" if result.tasks else format_empty_listing(call, result))

    def select_source(self, caller: Caller, task_id: str) -> TaskSource:
        """Return the source of `task_id`. The backlog reports an ID that no source has."""
        # An assignment from the hub takes precedence over a backlog task that was given the same ID.
        sources = [source for source in (self.hub, self.backlog) if source]
        candidates = [source for source in sources if source.has_task(caller, task_id)]
        candidates += (source for source in sources if source.can_resolve(task_id))
        return candidates[0] if candidates else self.backlog


def _limit_page(caller: Caller, page_bytes: int) -> Caller:
    return caller if caller.page_bytes == UNLIMITED_BYTES else replace(caller, page_bytes=page_bytes)


def _build_no_work_reply(results: list[NextWork]) -> Reply[NextWork]:
    """Join the sources' reasons. The counts are those of the backlog, which is first in `results`."""
    result = replace(results[0], reason=" ".join(result.reason for result in results if result.reason))
    alternative = "" if result.open else ", or add some with create_task"
    return Reply(result, f"{result.reason} Wait with next_task(wait_seconds=45){alternative}.")
