"""Passes events to a run's mode and applies the effects that it returns. Callers must hold the run's lock."""

import math
from fractions import Fraction
from typing import Any, assert_never

import msgspec

from covey.hub import events
from covey.hub.conversions import DAY
from covey.hub.core import event_log, jobs, matching
from covey.hub.db.tables import HUB_NODE_ID, Job, Run, Task, assignments, runs, submissions, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.modes import base
from covey.hub.modes.base import make_task_id
from covey.hub.modes.registry import get_mode
from covey.hub.modes.steps import LAST_ATTEMPT_PREFIX
from covey.hub.runs import eligibility, permissions, placement, results, scheduler, settlement, transitions
from covey.hub.runs.extensions import get_extensions, get_listeners
from covey.hub.runs.lifecycle import ACTIVE_STATES, TASK_LIFECYCLE, UNFINISHED_STATES


def start_mode(tx: Transaction, run: Run, root: Task) -> None:
    """Pass `Started` to the mode of `run`, whose root task is `root`."""
    advance_run(tx, run, base.Started())
    for listener in get_listeners(tx):
        listener.on_run_started(tx, run, root)


def advance_run(tx: Transaction, run: Run, event: base.ModeEvent) -> None:
    """Pass `event` to the mode of `run`, store the new state and apply the effects."""
    run_mode, root = get_mode(run), tasks.require_row(tx, run.id)
    if isinstance(event, base.Command) and not isinstance(event.request, run_mode.commands):
        message = f"A run in {run.mode} mode does not support this request."
        raise ApiError(409, "wrong_mode", message, "Complete the task instead.")
    goal = base.Goal(
        run.id, root.title, root.brief, root.signals, root.complexity, run.terms, tx.now, run.model_cents
    )
    previous_state = msgspec.convert(run.state or {}, run_mode.state)
    state, effects = run_mode.step(goal, previous_state, event)
    if state != previous_state:
        runs.update_row(tx, run, state=msgspec.to_builtins(state))
    for effect in effects:
        if isinstance(effect, base.Fail) and isinstance(event, base.Failed | base.TimerFired):
            _fail_recoverably(tx, run, effect, event if isinstance(event, base.Failed) else None)
        else:
            _apply_effect(tx, run, root, effect)


def _fail_recoverably(tx: Transaction, run: Run, effect: base.Fail, cause: base.Failed | None) -> None:
    """Fail `run` because a task failed or a timer expired, which a retry can undo."""
    settlement.record_interrupted_tasks(tx, run, cause.key if cause else None)
    detail = LAST_ATTEMPT_PREFIX + cause.reason if cause and cause.reason else ""
    settlement.abort_run(tx, run, "fail", effect.reason + detail)


def restore_interrupted_tasks(tx: Transaction, run: Run) -> None:
    """Return each task in `run.interrupted` to its state. The mode's state still expects their results."""
    root, interrupted = tasks.require_row(tx, run.id), run.interrupted
    runs.update_row(tx, run, interrupted={})
    for key, state in interrupted.items():
        task = root if key == base.ROOT_KEY else tasks.require_row(tx, make_task_id(run.id, key))
        changes = {"attempt": task.attempt + (state == "open"), "failovers": 0, "claimed_by": None}
        transitions.transition_task(
            tx, task, "reset", **changes, question="", failure="", expires_at=run.expires_at
        )
        if state == "delegated":
            transitions.transition_task(tx, task, "delegate")
        elif state == "open":
            _offer_task(tx, run, root, base.Offer(key=key))


def get_mode_report(run: Run) -> base.ModeReport:
    run_mode = get_mode(run)
    return run_mode.report(msgspec.convert(run.state or {}, run_mode.state))


def build_task(tx: Transaction, run: Run, key: str, title: str, description: str, signals: list[str]) -> Task:
    """Return a new task of `run`, without inserting it."""
    assignments.mark_absent(tx, "task_id", [make_task_id(run.id, key)])
    return Task(
        id=make_task_id(run.id, key),
        run_id=run.id,
        org_id=run.org_id,
        key=key,
        role="solver",
        title=title,
        brief=description,
        signals=signals,
        reward=run.bounty if key == base.ROOT_KEY else 0,
        complexity=matching.estimate_complexity(f"{title}\n{description}", signals),
        min_reputation=run.terms.min_reputation,
        min_model_tier=run.terms.min_model_tier,
        allowed_models=run.terms.allowed_models,
        created_at=tx.now,
        expires_at=run.expires_at,
        repository=run.terms.repository,
        # Workers run hooks and the check on each other's commits, so they must share an account or an
        # organisation.
        allowed_users=[run.user_id] if run.terms.repository and not run.org_id else [],
        is_over_budget=run.spending.is_exhausted,
    )


def _apply_effect(tx: Transaction, run: Run, root: Task, effect: base.Effect) -> None:
    def get_task(key: str) -> Task:
        return root if key == base.ROOT_KEY else tasks.require_row(tx, make_task_id(run.id, key))

    match effect:
        case base.Offer():
            _offer_task(tx, run, root, effect)
        case base.Draft(offer):
            _upsert_task(tx, run, root, offer)
        case base.SetPhase(name):
            _enter_phase(tx, run, name)
        case base.PostMessage():
            for listener in get_listeners(tx):
                listener.on_message_posted(tx, run, effect)
        case base.Close(learnt):
            for listener in get_listeners(tx):
                listener.on_knowledge_extracted(tx, run, root, learnt)
            settlement.abort_run(tx, run, "close", None)
        case base.Unreserve(key):
            task = get_task(key)
            tasks.update_row(tx, task, reserved_for=None)
            if task.state == "open":
                scheduler.dispatch_task(tx, run, task)
        case base.Delegate():
            for assignment in transitions.list_current_assignments(tx, root):
                if assignment.state in ACTIVE_STATES:
                    transitions.end_assignment(tx, assignment, "complete")
            transitions.transition_task(tx, root, "delegate", result_asset_id=None, expires_at=run.expires_at)
            event_log.emit_event(tx, run.id, events.PhaseChanged(run.id, "delegated"))
        case base.Withdraw(key):
            if (task := get_task(key)).state in UNFINISHED_STATES:
                transitions.close_task(tx, task, "cancel")
                transitions.emit_task_event(tx, task, "cancelled")
        case base.AdoptFiles(key):
            get_extensions(tx).workspace.adopt_candidate_files(tx, run, get_task(key))
        case base.SetTimer(name, after_ms):
            jobs.schedule_job(tx, "mode_timer", run.id, tx.now + after_ms, name)
        case base.Notify(event, node_ids):
            for stream in [run.id] if node_ids is None else node_ids:
                event_log.emit_event(tx, stream, event)
        case base.NotifyOwner(event):
            settlement.notify_owner(tx, run, event)
        case base.Answer():
            _record_answer(tx, run, root, effect)
        case base.Fail(reason):
            settlement.abort_run(tx, run, "fail", reason)
        case _:
            assert_never(effect)


def _upsert_task(
    tx: Transaction, run: Run, root: Task, offer: base.Offer, *, is_opening: bool = False
) -> Task:
    stored = root if offer.key == base.ROOT_KEY else tasks.get_row(tx, make_task_id(run.id, offer.key))
    task = stored or build_task(
        tx,
        run,
        offer.key,
        offer.title or root.title,
        offer.brief or root.brief,
        offer.signals or root.signals,
    )
    changes: dict[str, Any] = {
        name: value for name, value in msgspec.structs.asdict(offer).items() if value is not None
    }
    del changes["key"], changes["gate"], changes["best_fit"], changes["avoided"]
    if task.repository and not offer.housekeeping:
        # The hub's LLM has no worktree.
        changes["thinking"] = False
    if offer.weight is not None:
        changes["reward"] = math.floor(run.bounty * Fraction(str(offer.weight)))
    if tx.settings.enforce_gates and not (offer.reserved_for or offer.preferred or offer.best_fit):
        default_minimum = eligibility.get_default_min_reputation(changes.get("reward", task.reward))
        changes["min_reputation"] = max(task.min_reputation, offer.gate, default_minimum)
    # Exclude the requesting node, which can read every answer.
    if offer.panel and run.node_id:
        changes["excluded"] = [run.node_id]
    if get_mode(run).is_conversation and not run.org_id:
        changes["allowed_users"] = permissions.list_trusted_users(tx, run)
    if is_opening and task.state != "new":
        changes |= {"attempt": task.attempt + 1, "failovers": 0, "claimed_by": None, "result_asset_id": None}
        changes["failure"] = ""
    if is_opening:
        changes |= {"state": TASK_LIFECYCLE.get_next_state(task.state, "offer"), "expires_at": run.expires_at}
        changes |= {"preferred": offer.preferred, "avoided": []}
    if stored:
        tasks.update_row(tx, stored, **changes)
        return stored
    task = msgspec.structs.replace(task, **changes)
    tasks.insert_rows(tx, task)
    return task


def _offer_task(tx: Transaction, run: Run, root: Task, offer: base.Offer) -> None:
    task = _upsert_task(tx, run, root, offer, is_opening=True)
    transitions.emit_task_event(tx, task, "open")
    placement.route_task(tx, run, task, offer)
    for listener in get_listeners(tx):
        listener.on_task_offered(tx, task)


def _enter_phase(tx: Transaction, run: Run, phase: str) -> None:
    if phase == run.phase:
        return
    previous_phase = run.phase
    runs.update_row(tx, run, phase=phase)
    event_log.emit_event(tx, run.id, events.PhaseChanged(run.id, phase))
    for listener in get_listeners(tx):
        listener.on_phase_changed(tx, run, previous_phase)
    if phase == base.CONFIRMING_PHASE:
        settlement.notify_owner(tx, run, events.PlanReady(run.id))


def _record_answer(tx: Transaction, run: Run, root: Task, answer: base.Answer) -> None:
    answer_id, asset_id = answer.work.submission_id, answer.work.asset_id
    if answer.text is not None:
        text_result = results.build_inline_result(answer.work.node_id, root, answer.text, answer.work.git)
        text_submission = results.build_submission(tx, root, answer.work.node_id, text_result)
        submissions.insert_rows(tx, text_submission)
        answer_id, asset_id = text_submission.id, text_submission.asset_id
    if TASK_LIFECYCLE.can_transition(root.state, "complete"):
        transitions.transition_task(tx, root, "complete", result_asset_id=asset_id)
    settlement.close_unfinished_tasks(tx, run, "cancel")
    payouts = settlement.split_bounty(
        run.bounty, [share for share in answer.shares if share.node_id != HUB_NODE_ID]
    )
    changes = {"payouts": payouts, "review_score": answer.review_score, "learnt": answer.learnt}
    settlement.transition_run(tx, run, "answer", None, answer_id=answer_id, failure=None, **changes)
    if answer.needs_acceptance:
        settlement.request_acceptance(tx, run)
    else:
        settlement.settle_run(tx, run)


def fire_timer(tx: Transaction, job: Job) -> None:
    run = runs.require_row(tx, job.subject, lock=True)
    if run.status == "running":
        advance_run(tx, run, base.TimerFired(job.detail))


def remind_owner(tx: Transaction, job: Job) -> None:
    run = runs.require_row(tx, job.subject, lock=True)
    if run.status == "awaiting_acceptance":
        settlement.notify_owner(tx, run, events.AcceptanceReminder(run.id, run.answer_id))
        jobs.schedule_job(tx, job.kind, run.id, tx.now + DAY)
