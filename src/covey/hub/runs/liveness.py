"""Expires the assignments of a node that has been silent for longer than its `max_silence_ms`."""

from msgspec import Struct, convert

from covey.hub import events
from covey.hub.core import event_log, jobs
from covey.hub.db.tables import Job, Node, nodes, runs
from covey.hub.db.transaction import Transaction
from covey.hub.runs import task_actions, views
from covey.hub.runs.lifecycle import ACTIVE_STATES

_GRACE_PERIOD_MS = 15_000


class _LivenessCheck(Struct):
    node_id: str
    max_silence_ms: int
    last_call_ends_at: int = 0
    """The end of the grace period, or 0 before it starts."""


def monitor_node(tx: Transaction, node: Node, max_silence_ms: int) -> None:
    """Start or restart the liveness check of `node`."""
    jobs.cancel_jobs(tx, _make_job_subject(node.id))
    _schedule_check(tx, tx.now + max_silence_ms, _LivenessCheck(node.id, max_silence_ms))


def _make_job_subject(node_id: str) -> str:
    return f"attendance:{node_id}"


def _schedule_check(tx: Transaction, due_at: int, check: _LivenessCheck) -> None:
    jobs.schedule_job(tx, "check_attendance", _make_job_subject(check.node_id), due_at, check)


def check_liveness(tx: Transaction, job: Job) -> None:
    check = convert(job.detail, _LivenessCheck)
    node, max_silence_ms = nodes.require_row(tx, check.node_id), check.max_silence_ms
    if node.seen_at + max_silence_ms > tx.now:
        _schedule_check(tx, node.seen_at + max_silence_ms, _LivenessCheck(node.id, max_silence_ms))
    elif tx.now > check.last_call_ends_at + _GRACE_PERIOD_MS:
        # The hub itself may have been down. A grace period counts only if the hub is running at both its
        # start and its end.
        ends_at = tx.now + _GRACE_PERIOD_MS
        _schedule_check(tx, ends_at, _LivenessCheck(node.id, max_silence_ms, ends_at))
    else:
        _expire_node(tx, node)


def _expire_node(tx: Transaction, node: Node) -> None:
    active_assignments = sorted(
        views.list_active_assignments(tx, node.id), key=lambda assignment: assignment.run_id
    )
    for assignment in active_assignments:
        # Lock order: runs before nodes.
        runs.require_row(tx, assignment.run_id, lock=True)
    # Do this first, so that no reopened task is reserved for this node again.
    nodes.update_row(tx, node, takes_work=False)
    for row in active_assignments:
        run, task, assignment = task_actions.lock_assignment(tx, row)
        if assignment.state in ACTIVE_STATES:
            task_actions.abandon_assignment(
                tx, run, task, assignment, "expire", "Its machine stopped answering."
            )
    event_log.emit_event(tx, node.id, events.NodePresumedGone(), urgent=True)
