"""Creates, replaces and updates tasks."""

import random
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import UNSET

from covey.errors import CoveyError
from covey.git.checkout import ProjectId
from covey.node.limits import MAX_OPEN_TASKS
from covey.node.state.replica import Clock, Replica, read_record
from covey.node.tasks.backlog import Backlog, build_deleted_error
from covey.node.tasks.long_detail import split_detail
from covey.node.tasks.models import (
    EDIT_COUNT_PREFIX,
    SPEC_RECORD,
    SUCCESSOR_PREFIX,
    Task,
    TaskSpec,
    get_record_key,
)
from covey.node.tasks.outcomes import OutcomeRecorder
from covey.protocol.canonical_json import Json, compute_short_hash
from covey.protocol.crdt.task import DEFAULT_PRIORITY, make_task_id, sort_unique
from covey.protocol.ops import TASK_PREFIX, Actor, TaskEntry
from covey.protocol.task_origin import TaskOrigin
from covey.protocol.validation import (
    MAX_DEPS,
    validate_deps,
    validate_length,
    validate_task,
    validate_task_id,
)


class TaskDraft(msgspec.Struct, frozen=True, kw_only=True):
    """A task to create. Fields that are None are inherited from the task that it replaces, if any."""

    title: str
    task_id: str | None = None
    detail: str | None = None
    priority: int | None = None
    needs: Sequence[str] | None = None
    deps: Sequence[str] | None = None
    files: tuple[str, ...] | None = None
    assignee: str = ""
    replaces: str | None = None
    project: ProjectId | None = None
    fixes: str | None = None
    paused: bool = False
    origin: TaskOrigin | None = None
    max_cost_usd: float | None = None
    max_tokens: int | None = None
    records: Mapping[str, object] = {}
    """Further records, by name. They are written first, so that no worker takes the task without them."""


class TaskPlanner:
    """Validates and writes changes to the backlog's tasks and dependencies."""

    def __init__(
        self, replica: Replica, backlog: Backlog, outcomes: OutcomeRecorder, now: Clock, rng: random.Random
    ) -> None:
        self._replica = replica
        self._backlog = backlog
        self._outcomes = outcomes
        self._now = now
        self._rng = rng
        self._last_created_at = 0

    def create_task(self, actor: Actor, draft: TaskDraft, *, is_user: bool = False) -> Task:
        """Create a task from `draft`. With `is_user`, it may replace a task that another agent holds."""
        task_id = self._allocate_id(draft)
        replaced_task = self._backlog.require_task(draft.replaces) if draft.replaces else None
        if replaced_task is not None:
            self._outcomes.check_may_cancel(replaced_task, actor, is_user=is_user)
            draft = _inherit_fields(draft, replaced_task)
        validate_deps(deps := sort_unique(draft.deps or ()))
        detail, detail_records = split_detail(draft.detail or "")
        cell = self._replica.get_cell(key := TASK_PREFIX + task_id)
        # Tasks of equal priority are scheduled oldest first, so two created in one millisecond need distinct
        # times.
        created_at = (
            self._last_created_at + 1 if 0 <= self._last_created_at - self._now() < 1000 else self._now()
        )
        entry = TaskEntry(
            hlc=self._replica.create_stamp_after(cell),
            status="open",
            attempts=0,
            title=draft.title,
            detail=detail or UNSET,
            priority=DEFAULT_PRIORITY if draft.priority is None else draft.priority,
            needs=sort_unique(draft.needs or ()) or UNSET,
            deps=deps[:MAX_DEPS] or UNSET,
            created_by=actor.node,
            created_at=created_at,
        )
        op = self._replica.create_op(key, entry, actor.seat)
        for target_id in [task_id, *([replaced_task.id] if replaced_task else [])]:
            self._check_no_cycle(target_id, deps)
        # Write the spec first, so that no node sees the task without its assignee and project.
        if (
            spec := TaskSpec(
                draft.project or (),
                draft.files or (),
                draft.replaces,
                draft.assignee,
                draft.fixes,
                draft.origin,
            )
        ) != TaskSpec():
            self._replica.put_record(get_record_key(task_id, SPEC_RECORD), spec, actor.seat)
        records: dict[str, object] = {
            **draft.records,
            **detail_records,
            "deps": len(deps) > MAX_DEPS and deps,
            "paused": draft.paused,
        }
        records |= {"max_cost_usd": draft.max_cost_usd, "max_tokens": draft.max_tokens}
        for name, record in records.items():
            if record:
                self._replica.put_record(get_record_key(task_id, name), record, actor.seat)
        self._replica.merge_op(op, cell)
        self._last_created_at = created_at
        if replaced_task is not None:
            self._replica.put_record(
                get_record_key(replaced_task.id, SUCCESSOR_PREFIX + compute_short_hash(task_id.encode())),
                task_id,
                actor.seat,
            )
            if replaced_task.status == "open":
                self._outcomes.write_outcome(
                    replaced_task, actor, status="cancelled", last_error=f"replaced by {task_id}"
                )
        return self._backlog.require_task(task_id)

    def update_task(self, actor: Actor, task: Task, changes: Mapping[str, Json]) -> Task:
        """Apply `changes`, a mapping of field names to values, to the open `task`."""
        if task.status != "open":
            raise CoveyError(
                f'"{task.id}" is {task.status}, so it cannot be changed.',
                code="task_closed",
                hint=f'To redo it, use create_task(replaces="{task.id}").',
                details={"task_id": task.id, "status": task.status},
            )
        changes = {name: sort_unique(value) if name == "deps" else value for name, value in changes.items()}
        if "detail" in changes:
            changes["detail"], detail_records = split_detail(changes["detail"])
            changes = detail_records | changes
        validate_deps(list(changes.get("deps", ())))
        v4_fields = {name: changes[name] for name in ("title", "detail", "priority") if name in changes}
        validate_task(msgspec.structs.replace(task.entry, **v4_fields))
        validate_length("progress", changes.get("progress", ""), 2000, 0)
        self._check_no_cycle(task.id, changes.get("deps", ()))
        for name, value in changes.items():
            self._replica.put_record(get_record_key(task.id, name), value, actor.seat)
        updated = self._backlog.require_task(task.id)
        if (updated.title, updated.detail) != (task.title, task.detail):
            key = get_record_key(task.id, EDIT_COUNT_PREFIX + actor.node)
            self._replica.put_record(
                key, (read_record(self._replica.get_cell(key), int) or 0) + 1, actor.seat
            )
        return self._backlog.require_task(task.id)

    def _allocate_id(self, draft: TaskDraft) -> str:
        if self._backlog.count_tasks("open") >= MAX_OPEN_TASKS:
            raise CoveyError(
                f"{MAX_OPEN_TASKS:,} tasks are open, which is the limit.",
                code="limit_exceeded",
                hint="Finish or cancel some first.",
                details={"limit": MAX_OPEN_TASKS},
            )
        if draft.task_id is None:
            while self._backlog.get_task(
                generated_id := make_task_id(draft.title, f"{self._rng.getrandbits(24):06x}")
            ):
                pass
            return generated_id
        validate_task_id(draft.task_id)
        if draft.task_id in self._backlog.deleted_ids:
            raise build_deleted_error(draft.task_id)
        if existing := self._backlog.get_task(draft.task_id):
            redo = f'create_task(replaces="{existing.id}") to redo it'
            hint = "update_task to change it" if existing.status == "open" else redo
            raise CoveyError(
                f'Task "{existing.id}" already exists ({existing.status}).',
                code="task_exists",
                hint=f"Use {hint}, or choose another task_id.",
                details={"task_id": existing.id, "status": existing.status},
            )
        return draft.task_id

    def _check_no_cycle(self, task_id: str, deps: Sequence[str]) -> None:
        # Only a task with dependents can be on a cycle, so most tasks skip the graph search.
        if (task_id in deps or self._backlog.list_dependents(task_id)) and (
            chain := self._backlog.find_dependency_path(task_id, deps)
        ):
            cycle = " -> ".join([task_id, *chain][:12])
            raise CoveyError(
                f"Those deps make a cycle, in which no task could start: {cycle}.",
                code="dependency_cycle",
                hint="Drop one of them.",
            )


def _inherit_fields(draft: TaskDraft, replaced_task: Task) -> TaskDraft:
    deps = (
        replaced_task.deps if draft.deps is None else [dep for dep in draft.deps if dep != replaced_task.id]
    )
    return msgspec.structs.replace(
        draft,
        deps=deps,
        fixes=replaced_task.spec.fixes,
        priority=replaced_task.priority if draft.priority is None else draft.priority,
        needs=replaced_task.needs if draft.needs is None else draft.needs,
        files=replaced_task.spec.files if draft.files is None else draft.files,
        project=replaced_task.spec.project if draft.project is None else draft.project,
        max_cost_usd=replaced_task.max_cost_usd if draft.max_cost_usd is None else draft.max_cost_usd,
        max_tokens=replaced_task.max_tokens if draft.max_tokens is None else draft.max_tokens,
    )
