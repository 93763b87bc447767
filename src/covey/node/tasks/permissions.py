"""Writes the permission requests of workers' agents, and users' decisions on them."""

import itertools

import msgspec

from covey.node.state.replica import Replica
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.models import DECISION_PREFIX, PERMISSION_PREFIX, Task, get_record_key
from covey.node.tasks.outcomes import OutcomeRecorder
from covey.node.tasks.planner import TaskDraft, TaskPlanner
from covey.protocol.canonical_json import compute_short_hash
from covey.protocol.ops import Actor
from covey.protocol.supervision import PermissionChoice, PermissionDecision, PermissionRecord

_PROXY_CAPABILITY = "covey-permission"
"""Marks a proxy task, which holds a request of a hub's step. No agent announces it."""
_PROXY_ID_PREFIX = "permit-"
_PROXY_TITLE_PREFIX = "Permission for the hub's step "


class PermissionRecorder:
    """A request belongs to a task of the backlog, so that every node shows it and can decide it."""

    def __init__(
        self, replica: Replica, backlog: Backlog, outcomes: OutcomeRecorder, planner: TaskPlanner
    ) -> None:
        self._replica = replica
        self._backlog = backlog
        self._outcomes = outcomes
        self._planner = planner

    def open_request(self, actor: Actor, task: Task, digest: str, description: str) -> PermissionRecord:
        request = PermissionRecord(f"{len(task.permissions):04}.{digest[:16]}", digest, description)
        self._write_record(actor, task, PERMISSION_PREFIX + request.request_id, request)
        return request

    def close_request(self, actor: Actor, task: Task, request: PermissionRecord) -> None:
        closed = msgspec.structs.replace(request, is_closed=True)
        self._write_record(actor, task, PERMISSION_PREFIX + request.request_id, closed)
        if _is_open_proxy(task):
            self._outcomes.write_outcome(task, actor, status="cancelled", last_error="The step has ended.")

    def decide_request(
        self, actor: Actor, task: Task, request: PermissionRecord, choice: PermissionChoice
    ) -> None:
        decision = PermissionDecision(request.request_id, choice)
        self._write_record(actor, task, DECISION_PREFIX + request.request_id, decision)
        if _is_open_proxy(task):
            self._outcomes.write_outcome(task, actor, status="done", result=choice)

    def find_proxy_task(self, step_id: str, digest: str) -> tuple[str, Task | None]:
        """Return the id of the proxy task for a call by the step `step_id`, and the task if it exists."""
        stem = f"{_PROXY_ID_PREFIX}{compute_short_hash(f'{step_id} {digest}'.encode())[:8]}"
        task_ids = (f"{stem}-{number}" for number in itertools.count(1))
        return next(
            (task_id, task)
            for task_id in task_ids
            if (task := self._backlog.get_task(task_id)) is None
            or any(not request.is_closed for request in task.permissions)
        )

    def find_open_proxy(self, step_id: str) -> Task | None:
        """Return the proxy task with a request of the step `step_id` that waits for a decision."""
        task_ids = self._backlog.recent.irange(_PROXY_ID_PREFIX, _PROXY_ID_PREFIX + "~")
        tasks = map(self._backlog.recent.__getitem__, task_ids)
        return next((t for t in tasks if t.pending_permission and get_proxied_step_id(t) == step_id), None)

    def create_proxy_task(self, actor: Actor, task_id: str, step_id: str) -> Task:
        title = _PROXY_TITLE_PREFIX + step_id
        return self._planner.create_task(
            actor, TaskDraft(title=title, task_id=task_id, needs=[_PROXY_CAPABILITY])
        )

    def _write_record(self, actor: Actor, task: Task, name: str, record: object) -> None:
        self._replica.put_record(get_record_key(task.id, name), record, actor.seat)


def get_proxied_step_id(task: Task) -> str:
    """Return the id of the step whose request `task` holds, or "" if it is not a proxy task."""
    return task.title.removeprefix(_PROXY_TITLE_PREFIX) if _PROXY_CAPABILITY in task.needs else ""


def _is_open_proxy(task: Task) -> bool:
    return task.status == "open" and _PROXY_CAPABILITY in task.needs
