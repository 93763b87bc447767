"""Ends a run, and pays out or refunds its escrow exactly once."""

import math

from covey.hub import events
from covey.hub.conversions import DAY, to_credits
from covey.hub.core import event_log, jobs, ledger
from covey.hub.db.tables import HUB_NODE_ID, Payout, Run, assignments, nodes, runs, submissions, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.identity import reputation
from covey.hub.modes.base import Share
from covey.hub.modes.registry import get_mode
from covey.hub.runs import escrow, transitions
from covey.hub.runs.extensions import get_listeners
from covey.hub.runs.lifecycle import RUN_LIFECYCLE, UNFINISHED_STATES

_NON_WORK_ROLES = ("commission",)
_ABORT_EVENTS: dict[str, type[events.RunAborted]] = {
    "failed": events.RunFailed,
    "expired": events.RunExpired,
    "cancelled": events.RunCancelled,
    "closed": events.RunClosed,
}


def split_bounty(bounty: int, shares: list[Share]) -> list[Payout]:
    """Convert `shares` to payouts. Each is rounded down, the unallocated part is refunded, and the platform
    gets the remainder.
    """
    unallocated = 1 - sum(share.part for share in shares)
    if unallocated < 0:
        raise ValueError("The shares exceed the bounty")
    payouts = [Payout(share.role, share.node_id, math.floor(bounty * share.part)) for share in shares]
    refund = math.floor(bounty * unallocated)
    rounding = bounty - refund - sum(payout.cents for payout in payouts)
    return payouts + [
        Payout(role, None, cents) for role, cents in (("refund", refund), ("rounding", rounding)) if cents
    ]


def transition_run(
    tx: Transaction, run: Run, transition: str, reason: str | None = None, **changes: object
) -> None:
    status = RUN_LIFECYCLE.get_next_state(run.status, transition)
    runs.update_row(
        tx, run, status=status, ended_at=None if status == "running" else run.ended_at or tx.now, **changes
    )
    event_log.emit_event(tx, run.id, events.PhaseChanged(run.id, run.status, reason=reason))


def notify_owner(tx: Transaction, run: Run, event: events.RunEvent) -> None:
    for stream in {run.user_id, run.node_id or run.user_id}:
        event_log.emit_event(tx, stream, event)


def settle_run(tx: Transaction, run: Run) -> None:
    """Accept the answer of `run`, pay its workers and notify the listeners."""
    transition_run(tx, run, "accept")
    jobs.cancel_jobs(tx, run.id)
    _pay_bounty(tx, run)
    for node_id in sorted(
        {row.node_id for row in run.payouts if row.node_id and row.role not in _NON_WORK_ROLES}
    ):
        reputation.record_accepted_work(tx, node_id, 100 if run.review_score is None else run.review_score)
    for listener in get_listeners(tx):
        listener.on_run_ended(tx, run)
    event_log.emit_event(tx, run.id, events.RunSettled(run.id))
    notify_owner(tx, run, events.RunSettled(run.id))


def request_acceptance(tx: Transaction, run: Run) -> None:
    jobs.cancel_jobs(tx, run.id)
    jobs.schedule_job(tx, "remind_owner", run.id, tx.now + DAY)
    notify_owner(tx, run, events.AnswerReady(run.id, run.answer_id))


def record_interrupted_tasks(tx: Transaction, run: Run, failed_key: str | None = None) -> None:
    """Store what a retry of `run` must restore. Call it just before the run fails or expires."""
    if get_mode(run).is_strategy and not run.sent_back_id:
        interrupted = {
            task.key: task.state if task.state in ("new", "delegated") else "open"
            for task in tasks.find_rows(tx, run_id=run.id, order="key")
            if task.state in UNFINISHED_STATES or task.key == failed_key
        }
        runs.update_row(tx, run, interrupted=interrupted)


def _pay_bounty(tx: Transaction, run: Run) -> None:
    for payout in escrow.list_due_payouts(run):
        if payout.node_id:
            ledger.pay_node(
                tx, run.id, nodes.require_row(tx, payout.node_id), payout.cents, payout.role, run.id
            )
            event = events.PayoutReceived(run.id, payout.role, to_credits(payout.cents))
            event_log.emit_event(tx, payout.node_id, event)
        elif payout.role == "refund":
            escrow.refund_credits(tx, run, payout.cents)
        else:
            ledger.transfer_credits(tx, run.id, ledger.PLATFORM, payout.cents, payout.role, run.id)


def abort_run(tx: Transaction, run: Run, transition: str, reason: str | None) -> None:
    """End `run` without an accepted answer. An owner who cancels pays for the completed tasks."""
    if run.sent_back_id and transition in ("fail", "expire"):
        _restore_answer(tx, run, run.sent_back_id, f"The rework gave no new answer. {reason}")
        return
    payouts = compute_abort_payouts(tx, run, transition)
    transition_run(tx, run, transition, reason, payouts=payouts, answer_id=None, failure=reason)
    jobs.cancel_jobs(tx, run.id)
    close_unfinished_tasks(tx, run, transition if transition in ("fail", "expire") else "cancel")
    _pay_bounty(tx, run)
    for listener in get_listeners(tx):
        listener.on_run_ended(tx, run)
    if run.terms.origin != "hub":
        notify_owner(tx, run, _ABORT_EVENTS[run.status](run.id, reason))


def compute_abort_payouts(tx: Transaction, run: Run, transition: str) -> list[Payout]:
    is_caused_by_owner = transition == "cancel" or (
        transition in ("fail", "expire") and _is_stalled_by_owner(tx, run)
    )
    payouts = _compute_partial_payouts(tx, run) if is_caused_by_owner else []
    if refund := run.bounty - sum(payout.cents for payout in payouts):
        payouts.append(Payout("refund", None, refund))
    return payouts


def _restore_answer(tx: Transaction, run: Run, answer_id: str, reason: str) -> None:
    """Reinstate a rejected answer, or an owner could get it for free by sending it back and waiting."""
    close_unfinished_tasks(tx, run, "cancel")
    tasks.update_row(
        tx,
        tasks.require_row(tx, run.id),
        state="completed",
        result_asset_id=submissions.require_row(tx, answer_id).asset_id,
    )
    transition_run(tx, run, "answer", reason, answer_id=answer_id, failure=reason)
    request_acceptance(tx, run)


def _is_stalled_by_owner(tx: Transaction, run: Run) -> bool:
    """Return whether one of the owner's nodes was assigned the task that ended `run`, which counts as
    cancelling.
    """
    run_tasks = tasks.find_rows(tx, run_id=run.id)
    stalled_ids = {task.id for task in run_tasks if task.state == "failed"}
    stalled_ids = stalled_ids or {
        task.id for task in run_tasks if task.state in UNFINISHED_STATES and task.state != "delegated"
    }
    assignee_ids = {
        assignment.node_id
        for assignment in assignments.find_rows(tx, run_id=run.id)
        if assignment.task_id in stalled_ids
    }
    return any(nodes.require_row(tx, node_id).user_id == run.user_id for node_id in assignee_ids)


def _compute_partial_payouts(tx: Transaction, run: Run) -> list[Payout]:
    """Pay each completed task its advertised reward, until the bounty is exhausted."""
    payouts, remaining_cents = [], run.bounty
    for task in tasks.find_rows(tx, run_id=run.id, state="completed", order="created_at id"):
        if task.claimed_by not in (None, HUB_NODE_ID) and (cents := min(task.reward, remaining_cents)):
            payouts.append(Payout(task.role, task.claimed_by, cents))
            remaining_cents -= cents
    return payouts


def close_unfinished_tasks(tx: Transaction, run: Run, transition: str) -> None:
    for task in tasks.find_rows(tx, run_id=run.id):
        if task.state in UNFINISHED_STATES:
            transitions.close_task(tx, task, transition)
