"""Builds the outlines of an owner's runs."""

from msgspec.structs import asdict

from covey.hub.api import run_views
from covey.hub.conversions import DAY, encode_json
from covey.hub.core import event_log
from covey.hub.db.tables import Run, Task, events, nodes, run_deletions, runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.identity.authentication import Caller
from covey.hub.modes import base
from covey.hub.runs import bounties, engine, permissions
from covey.hubclient.outlines import RunOutline, RunOutlines, StepOutline
from covey.hubclient.runs import PlanPart
from covey.protocol.canonical_json import compute_short_hash, to_text

_MAX_RUNS = 100
"""The limit for each unfinished status, and for the finished runs together."""
_MAX_DELETIONS = 500
_MAX_TEXT_LENGTH = 4_000
_RECENT_MS = 7 * DAY
_ACTIVE_STATUSES = ("running", "awaiting_acceptance")


def build_outlines(tx: Transaction, caller: Caller) -> RunOutlines:
    recent_runs = run_views.list_user_runs(tx, caller.user.id, _MAX_RUNS)
    selected = {run.id: run for run in recent_runs if (run.ended_at or tx.now) > tx.now - _RECENT_MS}
    for status in _ACTIVE_STATUSES if len(recent_runs) == _MAX_RUNS else ():
        active_runs = runs.find_rows(
            tx,
            run_views.IS_LISTED_RUN,
            user_id=caller.user.id,
            status=status,
            order="-created_at",
            limit=_MAX_RUNS,
        )
        selected |= {run.id: run for run in active_runs}
    selected |= {run.id: run for run in recent_runs if run.status in _ACTIVE_STATUSES}
    deletions = run_deletions.find_rows(
        tx, user_id=caller.user.id, order="-created_at run_id", limit=_MAX_DELETIONS
    )
    deleted_ids = [deletion.run_id for deletion in deletions]
    for run_id in deleted_ids:
        selected.pop(run_id, None)
    owned_runs = [run for run in selected.values() if permissions.is_owner(caller, run)]
    roots = tasks.get_rows_by_id(tx, (run.id for run in owned_runs))
    outlines = [_build_outline(tx, run, roots[run.id]) for run in owned_runs]
    return RunOutlines(
        compute_short_hash(encode_json([outlines, deleted_ids])), outlines, deleted_run_ids=deleted_ids
    )


def _build_outline(tx: Transaction, run: Run, root: Task) -> RunOutline:
    outline = RunOutline(
        **asdict(run_views.build_run_summary(run, root)),
        created_at_ms=run.created_at,
        changed_at_ms=run.ended_at or run.created_at,
        spending=run.spending,
        project=tuple(run.terms.repository.project) if run.terms.repository else (),
    )
    if run.status in ("failed", "expired"):
        outline.revision, outline.summary = str(run.ended_at), run.failure or ""
        outline.can_retry = bounties.can_retry(tx, run)
    elif run.status == "awaiting_acceptance":
        outline.revision, outline.summary = run.answer_id or "", to_text(run_views.get_run_answer(tx, run))
        outline.review_failure = engine.get_mode_report(run).review_failure or ""
    elif run.status == "running" and run.phase == base.CONFIRMING_PHASE:
        plan = engine.get_mode_report(run).plan
        outline.revision = compute_short_hash(encode_json(plan))
        outline.summary = "\n".join(f"{part.number}. {' '.join(part.title.split())}" for part in plan)
        outline.plan_details = "\n\n".join(map(_describe_part, plan))
    outline.summary = outline.summary[:_MAX_TEXT_LENGTH]
    if run.status in _ACTIVE_STATUSES:
        for event in events.find_rows(tx, stream=run.id, seq=event_log.get_last_seq(tx, run.id)):
            outline.changed_at_ms = event.created_at
        outline.steps = _build_steps(tx, run, root)
    return outline


def _describe_part(part: PlanPart) -> str:
    lines = [
        f"{part.number}. {' '.join(part.title.split())}",
        part.body.strip(),
        f"After: {', '.join(map(str, part.depends_on))}" * bool(part.depends_on),
        f"Files: {', '.join(part.files)}" * bool(part.files),
        *(f"Done when: {criterion}" for criterion in part.criteria),
    ]
    text = "\n".join(filter(None, lines)).replace("\n", "\n    ")
    return text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "…"


def _build_steps(tx: Transaction, run: Run, root: Task) -> list[StepOutline]:
    run_tasks = tasks.find_rows(tx, run_id=run.id, order="created_at key")
    steps = [task for task in run_tasks if task.id != root.id and not task.housekeeping]
    # A run that was not split has only its root task.
    if root.state in ("open", "claimed", "needs_input"):
        steps.append(root)
    stall_reasons = {wait.task_id: wait.reason for wait in run_views.list_stalled_tasks(tx, steps)}
    return [
        StepOutline(
            task_id=task.id,
            title=task.title,
            role=task.role,
            state="blocked" if task.state == "new" else task.state,
            attempt=task.attempt,
            created_at_ms=task.created_at,
            depends_on=[base.make_task_id(run.id, key) for key in task.depends_on],
            holder_name=_get_holder_name(tx, task),
            question=task.question[:_MAX_TEXT_LENGTH] if task.state == "needs_input" else "",
            asked_at_ms=_find_question_time(tx, task) if task.state == "needs_input" else 0,
            stall_reason=stall_reasons.get(task.id, ""),
        )
        for task in steps
    ]


def _get_holder_name(tx: Transaction, task: Task) -> str:
    node = nodes.get_row(tx, task.claimed_by) if task.claimed_by else None
    return (node.name if node else "") or task.claimed_by or ""


def _find_question_time(tx: Transaction, task: Task) -> int:
    event_type = "phase_changed" if task.key == base.ROOT_KEY else "subtask_needs_input"
    rows = events.find_rows(tx, stream=task.run_id, type=event_type, order="-seq")
    return next((row.created_at for row in rows if row.payload.get("task_id") == task.id), task.created_at)
