"""Owner actions on a bounty: post, accept, send back and cancel."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from covey.hub import events
from covey.hub.conversions import DAY, generate_id, parse_keywords, to_cents
from covey.hub.core import event_log, jobs
from covey.hub.db.tables import Job, Payout, Run, RunTerms, nodes, runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_validation_error
from covey.hub.identity import orgs, registration
from covey.hub.identity.authentication import Caller, get_node_caller
from covey.hub.identity.tiers import normalize_model_name
from covey.hub.modes import base
from covey.hub.runs import (
    engine,
    escrow,
    guidance,
    permissions,
    settlement,
    strategy,
    task_actions,
    transitions,
)
from covey.hub.runs.extensions import get_extensions, get_listeners
from covey.hub.runs.lifecycle import ACTIVE_STATES
from covey.hubclient.files import Attachment
from covey.hubclient.runs import Spending
from covey.hubclient.tasks import BountyCreated, NewBounty, Question, Rejection, Retry
from covey.protocol.usage import Budget

_MAX_TITLE_LENGTH = 200


def post_bounty(tx: Transaction, caller: Caller, request: NewBounty) -> BountyCreated:
    run = start_run(tx, caller, request)
    return BountyCreated(run.id, run.id, run.id)


def start_run(
    tx: Transaction,
    caller: Caller,
    request: NewBounty,
    *,
    fixed_mode: base.Mode[Any] | None = None,
    attachments: Sequence[Attachment] = (),
    budget: Budget | None = None,
    initial_guidance: str = "",
    **terms: Any,
) -> Run:
    """Create a run for `request`, escrow its bounty and start its mode.

    `fixed_mode` is a mode that is not a strategy. `terms` override the terms of a plain bounty.
    """
    org_id, bounty = orgs.resolve_scope(caller, request.org_id), to_cents(request.amount)
    run_terms = replace(_build_terms(tx, caller, org_id, request), **terms)
    expires_at = tx.now + run_terms.lifetime_ms
    run = Run(
        generate_id("task"), "", caller.user.id, caller.node_id, org_id, bounty, run_terms, tx.now, expires_at
    )
    run.spending = Spending(budget or Budget())
    root = engine.build_task(
        tx, run, base.ROOT_KEY, request.title.strip(), request.body, parse_keywords(request.signals)
    )
    extensions = get_extensions(tx)
    if fixed_mode:
        run.mode = fixed_mode.name
    else:
        choice = strategy.choose_mode(tx, run, root, request)
        run.mode, run.terms = choice.mode, replace(run_terms, team=choice.team, reason=choice.reason)
    run.is_private, run.guidance = permissions.is_private_run(run), initial_guidance
    if not fixed_mode:
        run.recalled = extensions.build_recall_text(tx, run, root)
        event_log.emit_event(tx, run.user_id, events.RunCreated(run.id))
    escrow.deposit_credits(tx, run, bounty)
    runs.insert_rows(tx, run)
    tasks.insert_rows(tx, root)
    if attachments:
        extensions.workspace.add_artifacts(tx, run, run.id, None, attachments)
    jobs.schedule_job(tx, "expire_run", run.id, run.expires_at)
    if not extensions.schedule_estimate(tx, run, request):
        engine.start_mode(tx, run, root)
    return run


def post_question(tx: Transaction, caller: Caller, question: Question) -> BountyCreated:
    text = question.question.strip()
    if not text:
        raise build_validation_error("question must not be empty.")
    title = text.splitlines()[0][:_MAX_TITLE_LENGTH]
    bounty = NewBounty(
        title=title, body=text, signals=question.signals, amount=question.amount, org_id=question.org_id
    )
    return post_bounty(tx, caller, bounty)


def accept_answer(tx: Transaction, caller: Caller, task_id: str, submission_id: str | None) -> Run:
    """Pay out the run. Idempotent: a repeated call returns the same payouts."""
    run = _lock_owned_run(tx, caller, task_id)
    if submission_id and submission_id != run.answer_id:
        hint = "Read the task's `answer` and accept that one."
        raise ApiError(
            409, "not_the_answer", f"submission_id {submission_id} is not the bounty's current answer.", hint
        )
    if run.status != "settled":
        settlement.settle_run(tx, run)
    return run


def send_back_answer(tx: Transaction, caller: Caller, request: Rejection) -> Run:
    """Reject the current answer and resume the run with the feedback in `request`."""
    run = _lock_owned_run(tx, caller, request.task_id)
    parts = {part.number: part for part in engine.get_mode_report(run).plan}
    if unknown := [number for number in request.parts if number not in parts]:
        hint = "Use the numbers in the run's `plan`, or leave parts out."
        raise build_validation_error(f"parts has {unknown[0]}, which is not in the plan.", hint)
    expires_at = tx.now + run.terms.lifetime_ms
    settlement.transition_run(
        tx, run, "send_back", answer_id=None, sent_back_id=run.answer_id, expires_at=expires_at
    )
    for listener in get_listeners(tx):
        listener.on_answer_rejected(tx, run)
    authors = [nodes.require_row(tx, payout.node_id) for payout in run.payouts if payout.node_id]
    if run.bounty and authors and all(node.user_id != run.user_id for node in authors):
        # Bar the owner's nodes, which could otherwise resubmit the same answer and be paid for it.
        for task in tasks.find_rows(tx, run_id=run.id):
            tasks.update_row(tx, task, barred_user=run.user_id)
    jobs.cancel_jobs(tx, run.id)
    jobs.schedule_job(tx, "expire_run", run.id, run.expires_at)
    scope = " and ".join(repr(parts[number].title) for number in request.parts)
    occasion = f"sent the answer back, with this feedback{scope and f' on {scope}'}"
    guidance.append_guidance(tx, run, guidance.describe_instruction(occasion, request.feedback))
    engine.advance_run(tx, run, base.SentBack(request.feedback, request.parts))
    return run


def retry_run(tx: Transaction, caller: Caller, request: Retry) -> Run:
    """Resume a failed or expired run from its unfinished tasks. Its refund goes back into escrow."""
    run = _lock_owned_run(tx, caller, request.task_id)
    if not can_retry(tx, run):
        message = f"The run is {run.status.replace('_', ' ')}, and has no step that can be retried."
        raise ApiError(409, "not_retryable", message, "Submit a new goal.")
    due_payouts = escrow.list_due_payouts(run)
    refund = sum(payout.cents for payout in due_payouts if not payout.node_id)
    escrow.deposit_credits(tx, run, refund)
    advances = run.advances + [payout for payout in due_payouts if payout.node_id and payout.cents]
    expires_at = tx.now + run.terms.lifetime_ms
    settlement.transition_run(
        tx,
        run,
        "retry",
        payouts=[],
        advances=advances,
        failure=None,
        expires_at=expires_at,
        retried_at=tx.now,
    )
    jobs.schedule_job(tx, "expire_run", run.id, run.expires_at)
    text = guidance.describe_instruction("retried the goal after it stopped, and wrote", request.feedback)
    guidance.append_guidance(tx, run, text)
    engine.restore_interrupted_tasks(tx, run)
    return run


def can_retry(tx: Transaction, run: Run) -> bool:
    """Return whether `run` has interrupted tasks, and ended too recently for its files to be deleted."""
    return bool(run.interrupted) and (run.ended_at or 0) >= tx.now - tx.settings.hub_file_days * DAY


def cancel_run(tx: Transaction, caller: Caller, task_id: str) -> Run:
    """Cancel the run. Once an answer has been delivered, only an admin can."""
    run = _lock_owned_run(tx, caller, task_id)
    if error := _get_cancellation_error(tx, caller, run):
        raise error
    if run.status != "cancelled":
        settlement.abort_run(tx, run, _select_cancellation(caller, run), "It was cancelled.")
    return run


def preview_cancellation(tx: Transaction, caller: Caller, run: Run) -> list[Payout] | None:
    """Return what would be paid and refunded if `caller` cancelled `run` now, or None if they cannot."""
    if (
        run.status != "running"
        or not permissions.is_owner(caller, run)
        or _get_cancellation_error(tx, caller, run)
    ):
        return None
    payouts = settlement.compute_abort_payouts(tx, run, _select_cancellation(caller, run))
    return escrow.list_due_payouts(replace(run, payouts=payouts))


def _get_cancellation_error(tx: Transaction, caller: Caller, run: Run) -> ApiError | None:
    if run.status != "running" or caller.is_admin:
        return None
    if _has_delivered(tx, run):
        hint = "The order settles when its remaining assignments end."
        return ApiError(409, "wrong_bounty_state", "A worker has already delivered this order.", hint)
    if run.sent_back_id:
        hint = "Wait for the rework and accept it or send it back, or ask the hub's admin to cancel."
        return ApiError(409, "wrong_bounty_state", "An answer has already been delivered.", hint)
    return None


def _select_cancellation(caller: Caller, run: Run) -> str:
    is_admin_override = caller.is_admin and (
        caller.user.id != run.user_id or run.answer_id or run.sent_back_id
    )
    return "overrule" if is_admin_override else "cancel"


def _lock_owned_run(tx: Transaction, caller: Caller, task_id: str) -> Run:
    run, task = permissions.find_task(tx, caller, task_id, lock=True)
    permissions.require_owner(caller, run)
    if task.key != base.ROOT_KEY:
        raise build_validation_error(
            f"{task_id} is a subtask, not a bounty.", f"Use the bounty's own id, {run.id}."
        )
    return run


def _build_terms(tx: Transaction, caller: Caller, org_id: str, request: NewBounty) -> RunTerms:
    policy, settings = orgs.get_effective_policy(tx, caller, org_id), tx.settings
    if policy.credit_budget is not None and request.amount > policy.credit_budget:
        message = f"amount exceeds the policy's creditBudget of {policy.credit_budget:g} credits per task."
        raise ApiError(
            403, "budget_exceeded", message, "Lower amount, or ask an admin to raise creditBudget."
        )
    if request.provider_node_id:
        provider = get_node_caller(tx, registration.get_adopted_node(tx, request.provider_node_id))
        if org_id and not orgs.can_work(provider.roles.get(org_id)):
            raise build_validation_error(
                "provider_node_id belongs to a user who cannot work in this organisation.",
                'Add its user, or send org_id "public".',
            )
    return RunTerms(
        policy=policy,
        lifetime_ms=request.expires_in_ms or settings.bounty_days * DAY,
        assignment_ms=request.ttl_ms or policy.subtask_timeout_ms,
        renewable=not request.ttl_ms
        and "subtaskTimeoutMs" not in orgs.get_policy_overrides(tx, caller, org_id),
        min_reputation=request.min_reputation,
        min_model_tier=max(request.min_model_tier, policy.min_model_tier),
        allowed_models=[
            normalize_model_name(model) for model in request.allowed_models if normalize_model_name(model)
        ],
        execution_mode=request.execution_mode,
        provider_node_id=request.provider_node_id,
        fee_percent=settings.platform_fee_percent,
        commission_percent=settings.commission_percent,
        priority_window_ms=settings.priority_window_seconds * 1000,
    )


def _has_delivered(tx: Transaction, run: Run) -> bool:
    root = tasks.require_row(tx, run.id)
    return root.shared and any(
        assignment.submission_id for assignment in transitions.list_current_assignments(tx, root)
    )


def expire_run(tx: Transaction, job: Job) -> None:
    run = runs.require_row(tx, job.subject, lock=True)
    if run.status != "running" or run.expires_at > tx.now:
        return
    if _has_delivered(tx, run):
        root = tasks.require_row(tx, run.id)
        for assignment in transitions.list_current_assignments(tx, root):
            if assignment.state in ACTIVE_STATES:
                task_actions.abandon_assignment(tx, run, root, assignment, "expire")
    else:
        settlement.record_interrupted_tasks(tx, run)
        settlement.abort_run(tx, run, "expire", "No answer arrived in time.")
