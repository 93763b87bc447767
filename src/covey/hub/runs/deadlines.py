"""Deadlines that an assignee commits to, and the renewal of assignments that have none."""

from collections.abc import Collection

from covey.hub import events
from covey.hub.conversions import DAY, MINUTE, format_time, parse_time
from covey.hub.core import event_log, jobs
from covey.hub.db.tables import Assignment, Job, Task, assignments
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.runs import task_actions, views
from covey.hub.runs.lifecycle import ACTIVE_STATES, ASSIGNMENT_LIFECYCLE

_MAX_EXTENSIONS = 2
_WARNING_LEAD_MS = 10 * MINUTE
_GRACE_MS = 10 * MINUTE
# Five minutes, less 10 seconds of latency, so that a deadline of exactly five minutes is accepted.
_MIN_LEAD_MS = 5 * MINUTE - 10_000


def set_deadline(tx: Transaction, task: Task, assignment: Assignment, raw_deadline: str) -> None:
    """Set the deadline to the ISO 8601 time `raw_deadline`.

    If the assignment would expire sooner, extend it until `_GRACE_MS` after the deadline.
    """
    ASSIGNMENT_LIFECYCLE.get_next_state(assignment.state, "complete")
    try:
        deadline = parse_time(raw_deadline)
    except ValueError, OverflowError:
        raise _make_deadline_error(f"{raw_deadline!r} is not an ISO 8601 time.") from None
    if deadline == assignment.deadline:
        return
    if not tx.now + _MIN_LEAD_MS <= deadline <= min(tx.now + DAY, task.expires_at):
        raise _make_deadline_error(f"The deadline is out of range; it is now {format_time(tx.now)}.")
    extensions = assignment.extensions + (assignment.deadline is not None and deadline > assignment.deadline)
    if extensions > _MAX_EXTENSIONS:
        raise _make_deadline_error("The deadline has been extended twice already.")
    expires_at = max(assignment.expires_at, deadline + _GRACE_MS)
    assignments.update_row(tx, assignment, deadline=deadline, extensions=extensions, expires_at=expires_at)
    jobs.cancel_jobs(tx, assignment.id)
    jobs.schedule_job(tx, "task_deadline_approaching", assignment.id, deadline - _WARNING_LEAD_MS, deadline)
    jobs.schedule_job(tx, "task_overdue", assignment.id, deadline, deadline)
    jobs.schedule_job(tx, "expire_assignment", assignment.id, expires_at)


def renew_assignments(tx: Transaction, node_id: str, assignment_ids: Collection[str]) -> None:
    """Restart the timeout of each renewable assignment of `node_id` in `assignment_ids`."""
    active = views.list_active_assignments(tx, node_id) if assignment_ids else []
    # Lock the runs in a fixed order, to avoid a deadlock with another node's heartbeat.
    for listed in sorted((row for row in active if row.id in assignment_ids), key=lambda row: row.run_id):
        run, _, assignment = task_actions.lock_assignment(tx, listed)
        if run.terms.renewable and assignment.state in ACTIVE_STATES and assignment.deadline is None:
            assignments.update_row(tx, assignment, expires_at=tx.now + run.terms.assignment_ms)


def _make_deadline_error(message: str) -> ApiError:
    hint = (
        "Give a time from 5 minutes to 24 hours ahead, before the task expires, and extend it at most twice."
    )
    return ApiError(400, "invalid_deadline", message, hint)


def emit_deadline_warning(tx: Transaction, job: Job) -> None:
    _emit_deadline_event(tx, job, events.DeadlineApproaching)


def emit_overdue_event(tx: Transaction, job: Job) -> None:
    _emit_deadline_event(tx, job, events.DeadlinePassed)


def _emit_deadline_event(tx: Transaction, job: Job, event_class: type[events.DeadlineApproaching]) -> None:
    _, task, assignment = task_actions.lock_assignment(tx, assignments.require_row(tx, job.subject))
    if assignment.state in ACTIVE_STATES and assignment.deadline == job.detail:
        event = event_class(**views.build_event_fields(task), deadline=format_time(job.detail))
        event_log.emit_event(tx, assignment.node_id, event, urgent=True)
