"""Selects the open work that fits on the screen of `covey top`."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

from covey.daemon.overview.backlog_items import describe_awaited_commit, describe_task, shorten_note
from covey.daemon.overview.hub_items import OPEN_STATES
from covey.daemon.overview.names import Names
from covey.daemon.overview.work_index import WorkIndex
from covey.node.node import Node
from covey.node.tasks.models import Task
from covey.operations.overview import TaskRow, TaskState
from covey.operations.work import WorkItem, WorkState
from covey.protocol.hlc import SECOND_MS

ROW_STATES: dict[WorkState, TaskState] = {
    "running": "running",
    "ready": "ready",
    "waiting": "waiting",
    "needs_input": "stuck",
    "stuck": "stuck",
    "paused": "stuck",
}

_MAX_DEPTH = 6
_MAX_UNCACHED_DEPENDENTS = 1_000
_CACHE_LIFETIME_MS = 5 * SECOND_MS


class TaskTree:
    """Nests each blocked task of the backlog under one of its dependencies."""

    def __init__(self, node: Node, index: WorkIndex) -> None:
        self._node, self._index = node, index
        self._names = Names(node)
        self._dependents_cache: dict[str, list[str]] = {}
        self._cleared_at = 0

    def build_rows(self, names: Names, max_rows: int) -> list[TaskRow]:
        index, self._names = self._index, names
        if abs(self._node.now() - self._cleared_at) >= _CACHE_LIFETIME_MS:
            self._cleared_at = self._node.now()
            self._dependents_cache.clear()
        running = list(itertools.islice(index.iter_open_ids("running"), max_rows))
        stuck = list(itertools.islice(index.iter_open_ids("needs_input", "stuck", "paused"), max_rows))
        # Reserve rows for both running and stuck tasks.
        rows_per_kind = max(1, max_rows // 3)
        roots = itertools.chain(
            running[:rows_per_kind],
            stuck[:rows_per_kind],
            running[rows_per_kind:],
            stuck[rows_per_kind:],
            index.iter_open_ids("ready"),
            (each for each in index.iter_open_ids("waiting") if not self._has_blockers(each)),
        )
        initial_root_count = max(
            (max_rows + 1) // 2, min(len(running) + len(stuck), max_rows - max_rows // 4)
        )
        children = self._select_tasks(roots, initial_root_count, max_rows)
        top_level_ids = sorted(children.pop(""), key=lambda each: (each not in running, each not in stuck))
        return [row for task_id in top_level_ids for row in self._iter_rows(task_id, "", 0, children)]

    def _select_tasks(
        self, roots: Iterator[str], initial_root_count: int, max_rows: int
    ) -> dict[str, list[str]]:
        """Map each selected task to its children, with "" as the top level.

        After `initial_root_count` roots, dependents take precedence over further roots.
        """
        children: dict[str, list[str]] = {"": []}
        frontier: deque[tuple[str, int, Iterator[str]]] = deque()

        def add_task(task_id: str, parent: str, depth: int) -> None:
            if task_id not in children:
                children[parent].append(task_id)
                children[task_id] = []
                if depth < _MAX_DEPTH:
                    frontier.append((task_id, depth, iter(self._get_blocked_dependents(task_id))))

        for task_id in itertools.islice(roots, initial_root_count):
            add_task(task_id, "", 0)
        while len(children) <= max_rows:
            # Add one dependent per parent, round-robin.
            if frontier:
                parent, depth, waiting = frontier.popleft()
                if child := next(
                    (n for n in waiting if n not in children and self._is_blocked_by(n, parent)), None
                ):
                    frontier.append((parent, depth, waiting))
                    add_task(child, parent, depth + 1)
            elif root := next(roots, None):
                add_task(root, "", 0)
            else:
                break
        return children

    def _iter_rows(
        self, task_id: str, parent: str, depth: int, children: dict[str, list[str]]
    ) -> Iterator[TaskRow]:
        task = self._node.tasks.backlog.recent[task_id]
        state, remark = self._describe_task(task)
        waiting = self._get_blocked_dependents(task_id)
        yield TaskRow(
            id=task_id,
            title=task.title,
            state=state,
            remark=remark,
            depth=depth,
            also_after=[other for other in self._node.tasks.backlog.get_blockers(task) if other != parent],
            hidden_dependents=len(waiting) - len(children.keys() & waiting),
        )
        for child in children[task_id]:
            yield from self._iter_rows(child, task_id, depth + 1, children)

    def _describe_task(self, task: Task) -> tuple[TaskState, str]:
        position = self._index.get_position(task.id)
        state = position[1] if position else "waiting"
        remark = shorten_note(describe_task(self._node, self._names, task, state))
        if state == "running" and (lease := self._node.tasks.leases.get_active(task.id)):
            remark = ": ".join(filter(None, [self._names.format_actor(lease.holder), remark]))
        elif state == "ready" and describe_awaited_commit(self._node, task):
            state = "waiting"
        return ROW_STATES[state], remark

    def _get_blocked_dependents(self, task_id: str) -> list[str]:
        """Return the IDs of the tasks that `task_id` blocks. A long list is cached and may be a few seconds
        old.
        """
        if task_id in self._dependents_cache:
            return self._dependents_cache[task_id]
        backlog = self._node.tasks.backlog
        waiting = [
            task.id for task in backlog.list_dependents(task_id) if task_id in backlog.get_blockers(task)
        ]
        if len(waiting) > _MAX_UNCACHED_DEPENDENTS:
            self._dependents_cache[task_id] = waiting
        return waiting

    def _has_blockers(self, task_id: str) -> bool:
        return bool(self._node.tasks.backlog.get_blockers(self._node.tasks.backlog.recent[task_id]))

    def _is_blocked_by(self, task_id: str, dependency_id: str) -> bool:
        task = self._node.tasks.backlog.recent.get(task_id)
        return task is not None and dependency_id in self._node.tasks.backlog.get_blockers(task)


def build_hub_rows(hub_items: list[WorkItem]) -> list[TaskRow]:
    """Return a row for each open run, followed by its open steps. Those under way come first."""
    items = [item for item in hub_items if item.state in OPEN_STATES]
    items.sort(key=lambda item: (OPEN_STATES.index(item.state), item.created_at))
    run_ids = {item.task_id for item in items if item.kind == "run"}
    steps = defaultdict[str, list[WorkItem]](list)
    for item in items:
        steps[item.run_id if item.run_id in run_ids else ""].append(item)
    return [
        TaskRow(
            id=item.name,
            title=item.title,
            state=ROW_STATES[item.state],
            remark=": ".join(filter(None, [item.holder, item.note])),
            depth=int(item is not root),
            also_after=[],
        )
        for root in steps[""]
        for item in (root, *steps[root.task_id])
    ]
