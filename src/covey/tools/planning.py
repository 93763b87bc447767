"""The tools that create and update tasks."""

from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.reservations.paths import normalize_paths
from covey.node.tasks.models import MUTABLE_FIELDS, Task
from covey.node.tasks.planner import TaskDraft
from covey.operations import table
from covey.operations.arrivals import format_arrivals
from covey.operations.results import Arrival, TaskChanged, TaskView
from covey.protocol.labels import format_names
from covey.protocol.ops import Actor
from covey.tools.call_context import Caller, Reply, format_count
from covey.tools.instruction_timing import predict_arrivals, predict_reading
from covey.tools.leases import format_p2pa_note
from covey.tools.task_views import build_task_changed_reply
from covey.tools.user_check import require_user

_LIMIT_FIELDS = {"max_cost_usd", "max_tokens"}


async def create_task(node: Node, caller: Caller, call: table.CreateTask) -> Reply[TaskChanged]:
    if call.replaces:
        _require_user_for_limits(node, caller, call)
    current_project = await node.tasks.projects.resolve_project(caller.checkout)
    draft = TaskDraft(
        title=call.title,
        task_id=call.task_id or None,
        detail=call.detail,
        priority=call.priority,
        needs=call.needs,
        deps=call.deps,
        files=None
        if call.files is None
        else normalize_paths(call.files, caller.checkout, caller.working_directory),
        assignee=call.assignee and str(node.agents.addresses.resolve_address(call.assignee)),
        replaces=call.replaces or None,
        paused=call.paused,
        origin=call.origin,
        max_cost_usd=call.max_cost_usd,
        max_tokens=call.max_tokens,
        project=() if call.anywhere else None if call.replaces else current_project,
    )
    # Only the node can validate the assignee and the files.
    if call.check_only:
        return Reply(TaskChanged(task=TaskView(task_id="", title=call.title, status="open")))
    task = node.tasks.planner.create_task(caller.actor, draft, is_user=caller.is_user)
    facts = [
        f"priority {task.priority}",
        *([f"needs {format_names(list(task.needs))}"] if task.needs else []),
    ]
    facts += [f"for {task.assignee}"] if task.assignee else []
    peers = format_count(len(node.replication.peer_manager.sessions), "peer node")
    text = f'Created task "{task.id}" ({", ".join(facts)}; {peers} connected).'
    if task.spec.replaces:
        dependent_names = [
            dependent.id
            + (f" (held by {lease.holder})" if (lease := node.tasks.leases.get_active(dependent.id)) else "")
            for dependent in node.tasks.backlog.list_dependents(task.id)
        ]
        text += f' It replaces "{task.spec.replaces}"' + (
            f"; {format_names(dependent_names)} will wait for it." if dependent_names else "."
        )
    warnings = _list_dependency_warnings(node, caller, task)
    text += _format_blockers(node, task, warnings)
    if task.needs and not node.agents.registry.has_capable_agent(task.needs):
        text += " No agent has announced those capabilities yet."
    if (
        task.spec.replaces or task.spec.files or task.assignee or task.spec.project
    ) and node.replication.peer_manager.has_p2pa_nodes():
        text += " P2PA peers will see the task, but not its repository, files, assignee or what it replaces."
    return build_task_changed_reply(node, caller, task, text, warnings=warnings)


async def update_task(node: Node, caller: Caller, call: table.UpdateTask) -> Reply[TaskChanged]:
    task = node.tasks.backlog.require_task(call.task_id)
    changes = {name: getattr(call, name) for name in MUTABLE_FIELDS if getattr(call, name) is not None}
    if not changes:
        raise CoveyError(
            "The call changes nothing.",
            code="invalid_argument",
            hint=f"Pass any of: {', '.join(name for name in MUTABLE_FIELDS if name not in _LIMIT_FIELDS)}.",
        )
    _require_user_for_limits(node, caller, call)
    if call.assignee:
        changes["assignee"] = str(node.agents.addresses.resolve_address(call.assignee))
    lease = node.tasks.leases.get_active(task.id)
    previous_revision, task = task.revision, node.tasks.planner.update_task(caller.actor, task, changes)
    local_lease = node.tasks.lease_manager.local_leases.get(task.id)
    if local_lease and local_lease.revision == previous_revision:
        node.tasks.lease_manager.record_revision(task.id, caller.seat, task.revision)
    holder_note, arrivals = "", dict[str, Arrival]()
    if lease and lease.holder != caller.actor:
        holder_note, arrivals = _predict_notice(node, lease.holder, task, task.revision > previous_revision)
    if changes.keys() & _LIMIT_FIELDS and task.is_over_budget:
        task = _apply_changed_budget(node, caller, task)
        holder_note += f" It still waits. {task.pending_question}" * task.is_over_budget
    warnings = _list_dependency_warnings(node, caller, task) if "deps" in changes else []
    blockers_text = _format_blockers(node, task, warnings) if "deps" in changes else ""
    text = f'Updated {", ".join(changes)} of "{task.id}".{holder_note}{blockers_text}{format_p2pa_note(node)}'
    reply = build_task_changed_reply(node, caller, task, text, warnings=warnings)
    reply.result.task.arrivals = arrivals
    return reply


def _predict_notice(node: Node, holder: Actor, task: Task, is_edit: bool) -> tuple[str, dict[str, Arrival]]:
    """Return a sentence that says when `holder` learns of a change to `task`, and the same as data."""
    agents = list(filter(None, [node.agents.registry.get_agent(holder)]))
    if not (arrivals := predict_arrivals(node, agents)):
        arrivals = predict_reading(node, agents)
        return (
            f" Its holder, {node.peers.format_actor(holder)}, is told.{format_arrivals(arrivals)}",
            arrivals,
        )
    # A worker passes on an edit only if paired nodes signed the whole task.
    if not (is_edit and node.tasks.scheduler.is_trusted(task)):
        return f" A notice is in the mail of its holder, {holder}.", {str(holder): "next_mail_check"}
    return f" That is revision {task.revision}.{format_arrivals(arrivals)}", arrivals


def _require_user_for_limits(node: Node, caller: Caller, call: table.CreateTask | table.UpdateTask) -> None:
    if (call.max_cost_usd, call.max_tokens) != (None, None):
        require_user(node, caller, "change a task's limit")


def _apply_changed_budget(node: Node, caller: Caller, task: Task) -> Task:
    """Resume `task`, which waits for a higher limit, or else name the limit that it still exceeds."""
    usage = node.tasks.usage.sum_attempts(task.id)
    if task.budget.get_state(usage) != "exhausted":
        return node.tasks.delivery.answer_task(caller.actor, task, "The limit was raised.")
    question = task.budget.build_question(usage, task.id)
    return node.tasks.delivery.replace_question(caller.actor, task, question)


def _format_blockers(node: Node, task: Task, warnings: list[str]) -> str:
    blockers = node.tasks.backlog.get_blockers(task)
    text = f" Waiting on: {format_names(blockers, 32)}." if blockers else ""
    return text + "".join(f" Warning: {warning}" for warning in warnings)


def _list_dependency_warnings(node: Node, caller: Caller, task: Task) -> list[str]:
    """Return a warning for each dependency of `task` that cannot complete without intervention."""
    warnings, update_call = [], "`covey task edit`" if caller.is_command else "update_task"
    for name in node.tasks.backlog.get_blockers(task):
        if (dep := node.tasks.backlog.get_task(name)) is None:
            nearest_id = node.tasks.backlog.suggest_id(name, exclude=task.id)
            suggestion = f' (did you mean "{nearest_id}"?)' if nearest_id else ""
            warnings.append(
                f'no task "{name}" exists{suggestion}. Create it, or correct deps with {update_call}.'
            )
        elif dep.status != "open":
            warnings.append(f'"{name}" is {dep.status}, so this cannot start until it is replaced.')
    return warnings
