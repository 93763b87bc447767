"""The backlog's tasks by project and state, so that a listing costs only its page."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator

from sortedcontainers import SortedList

from covey.git.checkout import ProjectId
from covey.node.node import Node
from covey.node.state.replica import Change
from covey.node.tasks.models import Task
from covey.node.tasks.permissions import get_proxied_step_id
from covey.operations.work import WorkState
from covey.tools.briefing import get_stuck_reason

SortKey = tuple[int, int, str]
"""It ends with the task's id."""

_FIRST_FINISHED_KEY: SortKey = (1, -(2**63), "")
_ATTENTION_STATES = ("needs_input", "failed", "stuck")


class WorkIndex:
    """Records which tasks have changed, and reclassifies only those in `apply_changes`."""

    def __init__(self, node: Node) -> None:
        self.groups: defaultdict[tuple[ProjectId, WorkState], SortedList[SortKey]] = defaultdict(SortedList)
        self.attention_ids: set[str] = set()
        """The tasks that may need a user."""
        self.changed_attention_ids: set[str] = set()
        """Those that were reclassified into or out of `attention_ids`. Their reader clears it."""
        self._node = node
        self._positions: dict[str, tuple[ProjectId, WorkState, SortKey]] = {}
        self._changed_ids: set[str] = set()
        self._volatile_ids: set[str] = set()
        """The tasks whose state can change with no change to them or their dependencies."""
        self._load_count = -1
        backlog, leases = node.tasks.backlog, node.tasks.leases
        backlog.on_change.append(self._on_task_change)
        backlog.on_removed.append(self._changed_ids.add)
        backlog.on_blockers_changed.append(lambda task, _unblocked, _cause: self._changed_ids.add(task.id))
        backlog.on_fixes_changed.append(lambda task: self._changed_ids.add(task.id))
        leases.on_change.append(lambda lease: self._mark_if_task(lease.task_id))

    def apply_changes(self) -> None:
        backlog = self._node.tasks.backlog
        if self._load_count != backlog.load_count:
            self._load_count = backlog.load_count
            self._changed_ids.update(self._positions, self.attention_ids, backlog.recent)
        # Once a failure is evicted, the tasks behind it need a user in its place.
        for task_id in [each for each in self._changed_ids if each not in backlog.recent]:
            self._changed_ids.update(dependent.id for dependent in backlog.list_dependents(task_id))
        additions = defaultdict[tuple[ProjectId, WorkState], list[SortKey]](list)
        for task_id in self._changed_ids | self._volatile_ids:
            self._remove_task(task_id)
            if task := backlog.recent.get(task_id):
                state, sort_key = self._classify_task(task), _get_sort_key(task)
                # A proxy task is listed as the step for which it asks.
                if not get_proxied_step_id(task):
                    self._positions[task_id] = task.spec.project, state, sort_key
                    additions[task.spec.project, state].append(sort_key)
                if state in _ATTENTION_STATES:
                    self.attention_ids.add(task_id)
                    self.changed_attention_ids.add(task_id)
        self._changed_ids.clear()
        for group, sort_keys in additions.items():
            self.groups[group].update(sort_keys)

    def get_position(self, task_id: str) -> tuple[ProjectId, WorkState, SortKey] | None:
        return self._positions.get(task_id)

    def count_tasks(self, state: WorkState, *, only_open: bool = False) -> int:
        groups = (group for (_, group_state), group in self.groups.items() if group_state == state)
        return sum(group.bisect_left(_FIRST_FINISHED_KEY) if only_open else len(group) for group in groups)

    def iter_open_ids(self, *states: WorkState) -> Iterator[str]:
        keys = (key for state in states for key in self.iter_keys(state) if key < _FIRST_FINISHED_KEY)
        return (task_id for *_, task_id in keys)

    def iter_keys(
        self, state: WorkState, projects: Iterable[ProjectId] | None = None, first_key: SortKey | None = None
    ) -> Iterator[SortKey]:
        """Yield the keys of the tasks in `state` in order. With `projects`, only the tasks of those."""
        selected = {project for project, _ in self.groups} if projects is None else projects
        groups = (self.groups.get((project, state)) for project in selected)
        return heapq.merge(*(group.irange(first_key) for group in groups if group))

    def _classify_task(self, task: Task) -> WorkState:
        if task.status != "open":
            return classify_finished_task(task)
        node = self._node
        reason = node.tasks.queue.get_ineligibility_reason(task)
        is_leased = node.tasks.queue.ineligibility_reasons.get(task.id) == "leased"
        has_amended_deps = reason == "blocked" and task.deps != tuple(task.entry.deps or ())
        is_stuck = reason == "exhausted" or (reason == "blocked" and bool(get_stuck_reason(node, task)))
        if is_leased or reason == "delayed" or (is_stuck and has_amended_deps):
            self._volatile_ids.add(task.id)
        if task.pending_permission:
            return "needs_input"
        if is_leased and node.tasks.leases.get_active(task.id):
            return "running"
        if reason in ("needs_input", "paused"):
            return reason
        return "stuck" if is_stuck else "waiting" if reason else "ready"

    def _remove_task(self, task_id: str) -> None:
        if task_id in self.attention_ids:
            self.attention_ids.remove(task_id)
            self.changed_attention_ids.add(task_id)
        self._volatile_ids.discard(task_id)
        if position := self._positions.pop(task_id, None):
            project, state, sort_key = position
            self.groups[project, state].remove(sort_key)
            if not self.groups[project, state]:
                del self.groups[project, state]

    def _mark_if_task(self, task_id: str) -> None:
        if task_id in self._positions:
            self._changed_ids.add(task_id)

    def _on_task_change(self, task: Task, previous: Task | None, _change: Change) -> None:
        self._changed_ids.add(task.id)
        if previous is None or (previous.status, previous.successors) != (task.status, task.successors):
            dependents = self._node.tasks.backlog.list_dependents(task.id)
            self._changed_ids.update(dependent.id for dependent in dependents)


def classify_finished_task(task: Task) -> WorkState:
    if task.status != "done":
        return "failed" if task.status == "failed" and not task.successors else "cancelled"
    if not task.is_unmerged or task.merge_state in ("rejected", "removed"):
        return "done"
    if task.merge_state == "needs_approval":
        return "needs_input"
    return "stuck" if task.merge and task.merge.is_failure and not task.fix_task_ids else "unmerged"


def _get_sort_key(task: Task) -> SortKey:
    if task.status == "open":
        return -task.priority, task.entry.created_at, task.id
    return 1, -get_finish_time(task), task.id


def get_finish_time(task: Task) -> int:
    return task.completions[0].stamp.w if task.completions else task.finished_at
