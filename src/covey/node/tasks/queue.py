"""The ready queue: the open tasks that can be assigned, in order, and why the others cannot."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec
from sortedcontainers import SortedList

from covey.concurrency.notifier import Notifier
from covey.git.checkout import Checkout, ProjectId, matches_project
from covey.node.agents.registry import has_capabilities
from covey.node.state.replica import Clock
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.leases import LeaseIndex
from covey.node.tasks.models import Task
from covey.protocol.crdt.task import MAX_ATTEMPTS
from covey.protocol.ops import Actor

IneligibilityReason = Literal["exhausted", "leased", "paused", "blocked", "needs_input", "delayed"]
MismatchReason = Literal["elsewhere", "assigned", "unqualified", "filtered"]
QueueKey = tuple[int, int, str]


class Requester(msgspec.Struct, frozen=True):
    """An agent that requests a task, with its project and capabilities."""

    actor: Actor
    project: ProjectId
    capabilities: tuple[str, ...]
    required_need: str | None = None
    checkout: Checkout | None = None


class TaskConstraints(msgspec.Struct, frozen=True):
    """The agents that may take a task. Tasks with equal constraints share a lane, so a requester skips whole
    lanes.
    """

    project: ProjectId
    assignee: str
    needs: tuple[str, ...]

    @classmethod
    def from_task(cls, task: Task) -> TaskConstraints:
        return cls(task.spec.project, task.assignee, task.needs)

    def find_mismatch(self, requester: Requester) -> MismatchReason | None:
        if not matches_project(self.project, requester.project):
            return "elsewhere"
        if self.assignee not in ("", str(requester.actor), requester.actor.node):
            return "assigned"
        if self.needs and not has_capabilities(requester.capabilities, self.needs):
            return "unqualified"
        return (
            "filtered"
            if requester.required_need and not has_capabilities(self.needs, [requester.required_need])
            else None
        )


class TaskQueue:
    """Keeps ready tasks in one sorted lane per set of constraints."""

    def __init__(self, backlog: Backlog, leases: LeaseIndex, now: Clock) -> None:
        self.notifier = Notifier()
        """Notified when a task may have become ready."""
        self.lanes: dict[TaskConstraints, SortedList[QueueKey]] = {}
        self.ineligibility_reasons: dict[str, IneligibilityReason] = {}
        self.ineligibility_counts: Counter[str] = Counter()
        self._backlog = backlog
        self._leases = leases
        self._now = now
        self._positions: dict[str, tuple[TaskConstraints, QueueKey]] = {}
        self._claimable_times: list[tuple[int, str]] = []
        backlog.on_change.append(lambda task, _previous, _change: self._update_task(task.id))
        backlog.on_blockers_changed.append(lambda task, _unblocked, _cause: self._update_task(task.id))
        backlog.on_fixes_changed.append(lambda task: self._update_task(task.id))
        leases.on_change.append(lambda lease: self._update_task(lease.task_id))

    def load(self) -> None:
        for index in (
            self.lanes,
            self.ineligibility_reasons,
            self.ineligibility_counts,
            self._positions,
            self._claimable_times,
        ):
            index.clear()
        for task in self._backlog.iter_open_tasks():
            self._update_task(task.id)

    def requeue_expired(self) -> None:
        while self._claimable_times and self._claimable_times[0][0] <= self._now():
            self._update_task(heapq.heappop(self._claimable_times)[1])

    def iter_ready_tasks(self, requester: Requester) -> Iterator[Task]:
        """Yield the tasks that `requester` may take, by priority and then age. The queue must not change
        meanwhile.
        """
        lanes = [
            lane for constraints, lane in self.lanes.items() if constraints.find_mismatch(requester) is None
        ]
        get_task: Callable[[str], Task] = self._backlog.recent.__getitem__
        return (
            get_task(queue_key[2]) for queue_key in (lanes[0] if len(lanes) == 1 else heapq.merge(*lanes))
        )

    def get_ineligibility_reason(self, task: Task) -> IneligibilityReason | None:
        """Return why no agent may take the open `task`, ignoring leases, or None."""
        if task.entry.attempts >= MAX_ATTEMPTS:
            return "exhausted"
        if task.paused:
            return "paused"
        if task.pending_question:
            return "needs_input"
        if self._backlog.get_blockers(task) or self._backlog.get_pending_fixes(task):
            return "blocked"
        return "delayed" if task.retry_at and task.is_delayed(self._now()) else None

    def _update_task(self, task_id: str) -> None:
        self._remove_task(task_id)
        task = self._backlog.recent.get(task_id)
        if task is None or task.status != "open":
            return
        reason = self.get_ineligibility_reason(task)
        if (claimable_at := self._leases.get_claimable_time(task_id)) > self._now():
            reason = "leased"
            heapq.heappush(self._claimable_times, (claimable_at, task_id))
        if reason == "delayed":
            heapq.heappush(self._claimable_times, (task.retry_at, task_id))
        if reason:
            self.ineligibility_reasons[task_id] = reason
            self.ineligibility_counts[reason] += 1
            return
        constraints, queue_key = self._positions[task_id] = (
            TaskConstraints.from_task(task),
            (-task.priority, task.entry.created_at, task_id),
        )
        if constraints not in self.lanes:
            self.lanes[constraints] = SortedList()
        self.lanes[constraints].add(queue_key)
        self.notifier.notify_all()

    def _remove_task(self, task_id: str) -> None:
        if task_id in self.ineligibility_reasons:
            self.ineligibility_counts[self.ineligibility_reasons.pop(task_id)] -= 1
        elif task_id in self._positions:
            constraints, queue_key = self._positions.pop(task_id)
            self.lanes[constraints].remove(queue_key)
            if not self.lanes[constraints]:
                del self.lanes[constraints]
