"""An in-memory index of recent tasks and their dependency graph, updated from the replica."""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import cast, get_args

from sortedcontainers import SortedDict, SortedList

from covey.errors import CoveyError
from covey.node.limits import EVICT_AFTER
from covey.node.state.replica import Change, Clock, Replica, read_record
from covey.node.tasks.models import (
    SPEC_RECORD,
    Task,
    TaskSpec,
    assemble_deleted_task,
    assemble_task,
    get_record_key,
)
from covey.protocol.crdt.cell import Cell
from covey.protocol.crdt.task import TaskCell
from covey.protocol.deletion import DELETION_PREFIX, is_deletion_stub
from covey.protocol.digests import compute_task_digest, compute_tasks_digest
from covey.protocol.ops import TASK_PREFIX, TASK_RECORD_PREFIX, TaskEntry, TaskStatus
from covey.protocol.validation import TASK_ID_PATTERN

SortKey = tuple[int, str]
TaskWatcher = Callable[[Task, Task | None, Change], None]


class Backlog:
    """The open and recently finished tasks. Older ones are read from the replica on demand."""

    def __init__(self, replica: Replica, now: Clock) -> None:
        self.recent: SortedDict[str, Task] = SortedDict()
        """Open tasks, and those finished in the last week."""
        self.deleted_ids: set[str] = set()
        """The deleted tasks. `get_task` returns what remains of them, and no index lists them."""
        self.by_status: dict[TaskStatus, SortedList[SortKey]] = {
            s: SortedList() for s in get_args(TaskStatus)
        }
        self.assigned: set[str] = set()
        """The open tasks that have an assignee."""
        self.unmerged: dict[str, Task] = {}
        """The recent tasks that have a commit for the merge queue, the last changed last."""
        self.signers: set[str] = set()
        """A superset of the signing keys of all recent tasks and their dependencies."""
        self.on_change: list[TaskWatcher] = []
        """Called with the task, its previous state, and the op that changed it."""
        self.on_blockers_changed: list[Callable[[Task, bool, Task], None]] = []
        """Called with an open task, whether it is now unblocked, and the task that caused this."""
        self.on_fixes_changed: list[Callable[[Task], None]] = []
        """Called with an open task whose `get_pending_fixes` has changed."""
        self.on_removed: list[Callable[[str], None]] = []
        """Called with the id of a task that leaves `recent`, even if a newer state then replaces it."""
        self.load_count = 0
        """How often `load` has replaced every task, which calls no listener."""
        self._replica = replica
        self._now = now
        self._blockers: dict[str, list[str]] = {}
        self._pending_fixes: dict[str, list[str]] = {}
        self._dependencies: dict[str, set[str]] = {}
        self._dependents: defaultdict[str, set[str]] = defaultdict(set)
        self._digests: dict[str, str] = {}
        self._deletion_stubs: dict[str, TaskEntry] = {}
        """The final entries of recently deleted tasks. The digest includes them, as P2PA's does."""
        self._digest: str | None = None
        replica.watch_prefix(TASK_PREFIX, self._on_change)
        replica.watch_prefix(TASK_RECORD_PREFIX, self._on_change)
        replica.watch_prefix(DELETION_PREFIX, self._on_deletion)

    def load(self) -> None:
        self.load_count += 1
        for index in (self.recent, self._blockers, self._dependencies, self._dependents, self._digests):
            index.clear()
        for sort_keys in self.by_status.values():
            sort_keys.clear()
        self._pending_fixes.clear()
        self._deletion_stubs.clear()
        self.assigned.clear()
        self.unmerged.clear()
        self._digest = None
        self.deleted_ids = {
            key.removeprefix(DELETION_PREFIX) for key in self._replica.list_keys(DELETION_PREFIX)
        }
        cells = {
            key.removeprefix(TASK_PREFIX): (seq, cast(TaskCell, cell))
            for key, seq, cell in self._replica.iter_cells(TASK_PREFIX, active_at=self._now())
        }
        records: defaultdict[str, dict[str, Cell]] = defaultdict(dict)
        for key, _, record in self._replica.iter_cells(TASK_RECORD_PREFIX):
            task_id, _, name = key.removeprefix(TASK_RECORD_PREFIX).partition("/")
            if task_id in cells:
                records[task_id][name] = record
        for task_id, (seq, cell) in cells.items():
            self._insert_task(self._assemble_task(task_id, seq, cell, records.get(task_id, {})))
        for task in self.recent.values():
            self._update_dependencies(task)

    def get_task(self, task_id: str) -> Task | None:
        """Return the task `task_id`, even if it was evicted from memory, or None."""
        return self.recent.get(task_id) or (
            self._read_task(task_id) if TASK_ID_PATTERN.fullmatch(task_id) else None
        )

    def require_task(self, task_id: str) -> Task:
        """Return the task `task_id`, or raise CoveyError with a suggested id."""
        if task := self.get_task(task_id):
            return task
        suggestion = self.suggest_id(task_id)
        hint = f'Did you mean "{suggestion}"?' if suggestion else "list_tasks shows the ids."
        raise CoveyError(
            f'No task "{task_id[:128]}" exists.',
            code="task_not_found",
            hint=hint,
            details={"task_id": task_id[:128], "suggestion": suggestion or ""},
        )

    def get_record_signer(self, task: Task, name: str) -> str:
        """Return the key that signed the record `name` of `task`, or "" if it is absent or unsigned."""
        op = self._replica.get_cell(get_record_key(task.id, name)).newest
        return (op.entry.by or "") if op else ""

    def count_tasks(self, status: TaskStatus) -> int:
        return len(self.by_status[status])

    def iter_open_tasks(self) -> Iterator[Task]:
        return (self.recent[task_id] for _, task_id in self.by_status["open"])

    def iter_imported_ids(self, file_format: str) -> Iterator[str]:
        """Yield the id of each task, however old, that was imported from a file in `file_format`."""
        for key, _, record in self._replica.iter_cells(TASK_RECORD_PREFIX):
            task_id, _, name = key.removeprefix(TASK_RECORD_PREFIX).partition("/")
            spec = read_record(record, TaskSpec) if name == SPEC_RECORD else None
            if spec and spec.origin and spec.origin.format == file_format:
                yield task_id

    def get_blockers(self, task: Task) -> list[str]:
        """Return the ids of the unfinished dependencies of an open `task`."""
        return self._blockers.get(task.id, [])

    def get_pending_fixes(self, task: Task) -> list[str]:
        """Return the unfinished fix tasks of the dependencies of an open `task`.

        Unlike blockers, they keep the task from being offered, but not from being completed by its holder.
        """
        return self._pending_fixes.get(task.id, [])

    def resolve_fixes(self, task: Task) -> dict[str, Task]:
        """Return the fix tasks of the dependencies of `task`, with their own fixes and replacements."""
        fixes: dict[str, Task] = {}
        # A fix task would otherwise wait for itself.
        frontier = {} if task.spec.fixes else self.resolve_dependencies(task.deps)
        while fix_ids := [name for dep in frontier.values() if dep for name in dep.fix_task_ids]:
            reached = self._expand_successors(fix_ids)
            frontier = {name: fix for name, fix in reached.items() if name not in fixes}
            fixes |= {name: fix for name, fix in frontier.items() if fix}
        return fixes

    def list_dependents(self, task_id: str, limit: int | None = None) -> list[Task]:
        """Return the open tasks that depend on `task_id`, whether or not it still blocks them."""
        return [self.recent[name] for name in sorted(self._dependents.get(task_id, ()))[:limit]]

    def list_downstream(self, task_id: str) -> list[str]:
        """Return the open tasks that `task_id` blocks, directly or transitively, nearest first."""
        reached = [task_id]
        seen = {task_id}
        for name in reached:
            blocked_ids = [task.id for task in self.list_dependents(name) if name in self.get_blockers(task)]
            reached += [later for later in blocked_ids if later not in seen]
            seen.update(blocked_ids)
        return reached[1:]

    def resolve_dependencies(self, deps: Iterable[str]) -> dict[str, Task | None]:
        """Return the tasks in `deps`, substituting its successors for each replaced task."""
        return {
            name: task
            for name, task in self._expand_successors(deps).items()
            if not (task and task.successors)
        }

    def find_dependency_path(self, target_id: str, deps: Iterable[str]) -> list[str] | None:
        """Return a chain of open dependencies from `deps` to `target_id`, or None."""
        predecessors: dict[str, str | None] = dict.fromkeys(deps)
        frontier = list(predecessors)
        while frontier and target_id not in predecessors:
            task = self.get_task(name := frontier.pop())
            next_ids = task.successors or (task.deps if task.status == "open" else ()) if task else ()
            frontier += [step for step in next_ids if step not in predecessors]
            predecessors |= {step: name for step in next_ids if step not in predecessors}
        if target_id not in predecessors:
            return None
        chain = [target_id]
        while earlier := predecessors[chain[-1]]:
            chain.append(earlier)
        return chain[::-1]

    def suggest_id(self, raw_id: str, exclude: str = "") -> str | None:
        """Return the id most similar to `raw_id`. Above 400 tasks, only adjacent ids are compared."""
        ids, index = self.recent.keys(), self.recent.bisect_left(raw_id)
        radius = 400 if len(ids) <= 400 else 30
        nearby = [name for name in ids[max(0, index - radius) : index + radius] if name != exclude]
        # A generated id ends in a random suffix, which callers tend to omit.
        stems = {name.rpartition("-")[0] or name: name for name in nearby} | {name: name for name in nearby}
        matches = (stems[match] for match in difflib.get_close_matches(raw_id, stems, n=1))
        return next(matches, None) or next((name for name in nearby if name.startswith(raw_id)), None)

    def get_digest(self) -> str:
        if self._digest is None:
            for task_id in self.recent.keys() - self._digests.keys():
                self._digests[task_id] = compute_task_digest(self.recent[task_id].entry)
            digests = self._digests | {
                task_id: compute_task_digest(stub) for task_id, stub in self._deletion_stubs.items()
            }
            self._digest = compute_tasks_digest(
                (TASK_PREFIX + name, digests[name]) for name in sorted(digests)
            )
        return self._digest

    def evict_old_tasks(self) -> None:
        cutoff = self._now() - EVICT_AFTER
        for task in [t for t in self.recent.values() if t.status != "open" and t.finished_at <= cutoff]:
            self._remove_task(task)
        for task_id in [name for name, stub in self._deletion_stubs.items() if stub.hlc.w <= cutoff]:
            del self._deletion_stubs[task_id]
            self._digest = None

    def _read_task(self, task_id: str, cell: Cell | None = None, seq: int = 0) -> Task | None:
        cell = cell or self._replica.get_cell(TASK_PREFIX + task_id)
        if cell.entry is None and task_id not in self.deleted_ids:
            return None
        prefix = get_record_key(task_id, "")
        records = {key.removeprefix(prefix): record for key, _, record in self._replica.iter_cells(prefix)}
        return self._assemble_task(task_id, seq, cast(TaskCell, cell), records)

    def _assemble_task(self, task_id: str, seq: int, cell: TaskCell, records: dict[str, Cell]) -> Task:
        if task_id in self.deleted_ids:
            deletion = self._replica.get_cell(DELETION_PREFIX + task_id)
            task = assemble_deleted_task(task_id, deletion, cell, records)
        else:
            task = assemble_task(task_id, seq, cell, records)
        self.signers.update(task.signers)
        return task

    def _on_change(self, change: Change) -> None:
        if isinstance(change.cell, TaskCell):
            task_id = change.op.key.removeprefix(TASK_PREFIX)
            task = self._read_task(task_id, change.cell, change.seq)
        else:
            task_id = change.op.key.removeprefix(TASK_RECORD_PREFIX).partition("/")[0]
            task = self._read_task(task_id, seq=self.recent[task_id].seq if task_id in self.recent else 0)
        # The record arrived before its task.
        if task is not None:
            self._replace_task(task, change)

    def _on_deletion(self, change: Change) -> None:
        task_id = change.op.key.removeprefix(DELETION_PREFIX)
        self.deleted_ids.add(task_id)
        self._replace_task(cast(Task, self._read_task(task_id)), change)

    def _replace_task(self, task: Task, change: Change) -> None:
        previous = self.recent.get(task.id)
        if previous is not None:
            self._remove_task(previous)
        self._insert_task(task)
        self._update_dependencies(task)
        for notify in self.on_change if previous or not task.is_deleted else ():
            notify(task, previous, change)
        if previous is None or _get_dependency_state(previous) != _get_dependency_state(task):
            self._update_dependents(task)

    def _update_dependents(self, cause: Task) -> None:
        for dependent in self.list_dependents(cause.id):
            was_blocked = bool(self.get_blockers(dependent))
            previous_fixes = self.get_pending_fixes(dependent)
            self._update_dependencies(dependent)
            if previous_fixes != self.get_pending_fixes(dependent):
                for notify_fixes_changed in self.on_fixes_changed:
                    notify_fixes_changed(dependent)
            if was_blocked != bool(self.get_blockers(dependent)):
                for notify in self.on_blockers_changed:
                    notify(dependent, was_blocked, cause)

    def _insert_task(self, task: Task) -> None:
        self._digest = None
        if task.is_deleted:
            # The deletion's record can arrive without its stub.
            if is_deletion_stub(task.entry):
                self._deletion_stubs[task.id] = task.entry
            return
        self.recent[task.id] = task
        self.by_status[task.status].add(get_sort_key(task))
        if task.assignee and task.status == "open":
            self.assigned.add(task.id)
        if task.is_unmerged:
            self.unmerged[task.id] = task

    def _remove_task(self, task: Task) -> None:
        del self.recent[task.id]
        self.by_status[task.status].remove(get_sort_key(task))
        self.assigned.discard(task.id)
        self.unmerged.pop(task.id, None)
        self._digests.pop(task.id, None)
        self._digest = None
        for notify in self.on_removed:
            notify(task.id)

    def _update_dependencies(self, task: Task) -> None:
        for name in self._dependencies.pop(task.id, ()):
            self._dependents[name].discard(task.id)
            if not self._dependents[name]:
                del self._dependents[name]
        self._blockers.pop(task.id, None)
        self._pending_fixes.pop(task.id, None)
        if task.status == "open" and task.deps:
            reached = self._expand_successors(task.deps)
            fixes = self.resolve_fixes(task) if any(dep and dep.merge for dep in reached.values()) else {}
            self._dependencies[task.id] = {*reached, *fixes}
            for name in self._dependencies[task.id]:
                self._dependents[name].add(task.id)
            if fixes:
                self._pending_fixes[task.id] = [
                    name
                    for name, fix in fixes.items()
                    if fix.status in ("open", "failed") and not fix.successors
                ]
            self._blockers[task.id] = [
                name
                for name, dep in reached.items()
                if not dep or not (dep.successors or dep.status == "done")
            ]

    def _expand_successors(self, deps: Iterable[str]) -> dict[str, Task | None]:
        reached: dict[str, Task | None] = {}
        frontier = list(deps)
        while frontier:
            tasks = {name: self.get_task(name) for name in frontier if name not in reached}
            reached |= tasks
            frontier = list(itertools.chain.from_iterable(task.successors for task in tasks.values() if task))
        return reached


def build_deleted_error(task_id: str) -> CoveyError:
    return CoveyError(
        f'Task "{task_id}" was deleted, and its id cannot be used again.',
        code="task_deleted",
        details={"task_id": task_id},
    )


def _get_dependency_state(task: Task) -> object:
    return task.status, task.successors, task.fix_task_ids


def get_sort_key(task: Task) -> SortKey:
    return -task.priority, task.id
