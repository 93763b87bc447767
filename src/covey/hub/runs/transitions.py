"""State transitions of tasks and assignments, with their side effects. Callers must hold the run's lock."""

from msgspec import UNSET, UnsetType

from covey.hub import events
from covey.hub.conversions import format_time, generate_id
from covey.hub.core import event_log, jobs
from covey.hub.db import counters
from covey.hub.db.tables import Assignment, Node, Run, Task, assignments, nodes, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.modes.base import ROOT_KEY
from covey.hub.runs import eligibility, views
from covey.hub.runs.extensions import get_listeners
from covey.hub.runs.lifecycle import ACTIVE_STATES, ASSIGNMENT_LIFECYCLE, TASK_LIFECYCLE

MIN_RELIABILITY = 0.05
_MIN_RELIABILITY_SAMPLE = 30
_SUBTASK_EVENTS: dict[str, type[events.SubtaskChanged]] = {
    "open": events.SubtaskOpened,
    "claimed": events.SubtaskClaimed,
    "completed": events.SubtaskCompleted,
    "needs_input": events.SubtaskSuspended,
    "failed": events.SubtaskFailed,
    "cancelled": events.SubtaskCancelled,
}


def transition_task(tx: Transaction, task: Task, transition: str, **changes: object) -> None:
    """Apply `transition` and `changes` to `task`. Raise if its state does not allow the transition."""
    tasks.update_row(tx, task, state=TASK_LIFECYCLE.get_next_state(task.state, transition), **changes)


def list_current_assignments(tx: Transaction, task: Task) -> list[Assignment]:
    """Return the assignments of `task` since it was last offered, oldest first."""
    return assignments.find_rows(tx, task_id=task.id, attempt=task.attempt, order="created_at id")


def assign_task(tx: Transaction, run: Run, task: Task, node: Node, *, pushed: bool) -> Assignment:
    """Create an assignment of `task` to `node`. If `pushed`, it is pending until the node accepts it."""
    if task.shared:
        transition_task(tx, task, "join")
    else:
        transition_task(tx, task, "claim", claimed_by=node.id)
    state, expires_at = "pending" if pushed else "accepted", tx.now + run.terms.assignment_ms
    assignment = Assignment(
        generate_id("work"), task.id, run.id, run.org_id, node.id, task.attempt, state, tx.now, expires_at
    )
    assignments.insert_rows(tx, assignment)
    counters.increment_counter(tx, "load", node.id)
    jobs.schedule_job(tx, "expire_assignment", assignment.id, expires_at)
    event_class = events.TaskPushed if pushed else events.TaskAssigned
    event = event_class(
        **views.build_event_fields(task), assignment_id=assignment.id, expires_at=format_time(expires_at)
    )
    event_log.emit_event(tx, node.id, event, urgent=True)
    emit_task_event(tx, task, "claimed", node_id=node.id)
    for panel_task in tasks.find_rows(tx, run_id=run.id, panel=task.panel) if task.panel else ():
        if panel_task.id != task.id:
            tasks.update_row(tx, panel_task, excluded=[*panel_task.excluded, node.id])
    for listener in get_listeners(tx):
        listener.on_task_assigned(tx, run, task, assignment)
    return assignment


def end_assignment(tx: Transaction, assignment: Assignment, transition: str, **changes: object) -> None:
    """Apply a terminal `transition` to `assignment`, and update its node's counters."""
    assignments.update_row(
        tx, assignment, state=ASSIGNMENT_LIFECYCLE.get_next_state(assignment.state, transition), **changes
    )
    jobs.cancel_jobs(tx, assignment.id)
    counters.increment_counter(tx, "load", assignment.node_id, -1)
    node = nodes.require_row(tx, assignment.node_id)
    if transition == "complete":
        counters.increment_counter(tx, "completed", node.id)
    elif transition != "cancel":
        counters.increment_counter(tx, "lapsed", node.id)
        _disable_if_unreliable(tx, node)
    if node.worker_enabled and node.webhook_url:
        jobs.schedule_job(tx, "fill_worker", node.id, tx.now)


def close_task(tx: Transaction, task: Task, transition: str) -> None:
    """End `task` without a result, and notify its assignees."""
    for assignment in list_current_assignments(tx, task):
        if assignment.state in ACTIVE_STATES:
            end_assignment(tx, assignment, "cancel")
            event_log.emit_event(
                tx,
                assignment.node_id,
                events.AssignmentCancelled(**views.build_event_fields(task)),
                urgent=True,
            )
    transition_task(tx, task, transition)


def emit_task_event(
    tx: Transaction,
    task: Task,
    status: str,
    *,
    node_id: str | UnsetType = UNSET,
    reason: str | UnsetType = UNSET,
) -> None:
    """Append an event to the run's stream. Every worker in the run can read it, so it never contains a
    result.
    """
    event = (
        events.PhaseChanged(task.id, status, node_id, reason)
        if task.key == ROOT_KEY
        else _SUBTASK_EVENTS[status](**views.build_event_fields(task), node_id=node_id, reason=reason)
    )
    event_log.emit_event(tx, task.run_id, event)


def _disable_if_unreliable(tx: Transaction, node: Node) -> None:
    totals = eligibility.read_node_totals(tx, node.id)
    has_enough_history = totals.completed + totals.lapsed > _MIN_RELIABILITY_SAMPLE
    if node.worker_enabled and has_enough_history and totals.reliability < MIN_RELIABILITY:
        nodes.update_row(tx, node, worker_enabled=False, worker_barred=True)
        event_log.emit_event(tx, node.id, events.WorkerDisabled(totals.reliability), urgent=True)
