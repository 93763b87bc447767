"""Describes the hub's runs and steps as items of work, and as items that need a user."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from covey.daemon.overview.backlog_items import shorten_note
from covey.daemon.overview.names import Names
from covey.operations.work import Action, AttentionItem, AttentionKind, WorkItem, WorkState
from covey.protocol.hlc import parse_iso
from covey.protocol.run_names import get_run_id, shorten_task_id
from covey.protocol.usage import Usage

if TYPE_CHECKING:
    from covey.hubclient.outlines import RunOutline, StepOutline
    from covey.tools.hub_runs import HubRuns

OPEN_STATES: tuple[WorkState, ...] = ("running", "needs_input", "ready", "waiting")

_STEP_STATES: dict[str, WorkState] = {
    "blocked": "waiting",
    "open": "ready",
    "claimed": "running",
    "needs_input": "needs_input",
    "completed": "done",
    "failed": "failed",
    "cancelled": "cancelled",
    "expired": "cancelled",
}
_RUN_STATES: dict[str, WorkState] = {
    "running": "running",
    "awaiting_acceptance": "needs_input",
    "failed": "failed",
    "expired": "failed",
    "cancelled": "cancelled",
}


def iter_hub_items(runs: HubRuns, names: Names) -> Iterator[WorkItem]:
    """Yield each of the user's runs and its steps, and then other owners' steps that seats here hold."""
    held_ids = {assignment.task.id for _, assignment in runs.iter_assignments()}
    for run in runs.outlines.values():
        project = names.get_project_key(run.project)
        yield _build_run_item(run, project, names, is_held_here=run.task_id in held_ids)
        completed_ids = {step.task_id for step in run.steps if step.state == "completed"}
        for step in (step for step in run.steps if step.task_id != run.task_id):
            yield WorkItem(
                task_id=step.task_id,
                name=shorten_task_id(step.task_id),
                kind="step",
                title=step.title,
                state=_STEP_STATES.get(step.state, "running"),
                note=shorten_note(f"asks: {step.question}" if step.question else step.stall_reason),
                project=project,
                deps=step.depends_on,
                blocked_by=[each for each in step.depends_on if each not in completed_ids],
                run_id=run.task_id,
                role=step.role,
                holder=names.format_hub_agent(step.holder_name, is_held_here=step.task_id in held_ids),
                created_at=step.created_at_ms,
            )
    for seat, assignment in runs.iter_assignments():
        task = assignment.task
        if get_run_id(task.id) not in runs.outlines:
            yield WorkItem(
                task_id=task.id,
                name=shorten_task_id(task.id),
                kind="step",
                title=task.title,
                state="running",
                run_id=get_run_id(task.id),
                role=task.role,
                holder=seat,
                created_at=parse_iso(task.created_at) or 0,
            )


def count_hub_work(items: list[WorkItem]) -> Counter[WorkState]:
    """Count a running run by its unfinished steps, and any other run as one."""
    open_steps = [item for item in items if item.kind == "step" and item.state in OPEN_STATES]
    split_ids = {step.run_id for step in open_steps}
    runs = [
        item
        for item in items
        if item.kind == "run" and not (item.task_id in split_ids and item.state == "running")
    ]
    return Counter(item.state for item in (*runs, *open_steps))


def iter_hub_attention(runs: HubRuns, names: Names) -> Iterator[AttentionItem]:
    for run in runs.outlines.values():
        project = names.get_project_key(run.project)
        for step in (step for step in run.steps if step.state == "needs_input"):
            name = shorten_task_id(step.task_id)
            yield AttentionItem(
                key=f"question:{step.task_id}:{step.asked_at_ms}",
                kind="question",
                task_id=step.task_id,
                name=name,
                work_kind="run" if step.task_id == run.task_id else "step",
                title=step.title,
                text=step.question,
                since=step.asked_at_ms,
                actions=["answer"],
                command=f"covey task answer {name} TEXT",
                project=project,
            )
        if kind := _get_attention_kind(run):
            yield _build_run_attention(run, kind, project)


def _get_attention_kind(run: RunOutline) -> AttentionKind | None:
    if run.status == "running":
        return "plan" if run.revision else "budget" if run.spending.is_exhausted else None
    if run.status == "awaiting_acceptance":
        return "acceptance"
    return "failure" if run.status in ("failed", "expired") else None


def _build_run_attention(run: RunOutline, kind: AttentionKind, project: str) -> AttentionItem:
    name, text, revision = shorten_task_id(run.task_id), run.summary, run.revision
    actions: list[Action] = ["decide", "cancel"] if kind == "plan" else ["decide"]
    command, minimum_limit = f"covey task approve {name}", 0.0
    if kind == "budget":
        budget, usage = run.spending.budget, run.spending.usage
        text, revision = f"It has used {budget.describe_use(usage)}.", budget.describe()
        minimum_limit = budget.compute_minimum_limit(usage)
        actions, command = (
            ["raise_limit", "cancel"],
            f"covey task edit {name} {budget.get_nearest_option(usage)}",
        )
    elif kind == "failure":
        actions = ["retry", "dismiss"] if run.can_retry else ["dismiss"]
        command = f"covey task {'retry' if run.can_retry else 'cancel'} {name}"
    elif run.review_failure:
        text = f"It did not pass its review. {run.review_failure}\n\n{text}"
    if kind == "acceptance" and run.amount:
        text = f"Accepting it pays {run.amount:,.2f} credits.\n\n{text}"
    return AttentionItem(
        key=f"{kind}:{run.task_id}:{revision}",
        kind=kind,
        task_id=run.task_id,
        name=name,
        work_kind="run",
        title=run.title,
        text=text,
        since=run.changed_at_ms,
        actions=actions,
        command=command,
        project=project,
        minimum_limit=minimum_limit,
        plan_details=run.plan_details,
    )


def _build_run_item(run: RunOutline, project: str, names: Names, *, is_held_here: bool) -> WorkItem:
    state, kind = _RUN_STATES.get(run.status, "done"), _get_attention_kind(run)
    is_finished = run.status not in ("running", "awaiting_acceptance")
    root = next((step for step in run.steps if step.task_id == run.task_id), None)
    if kind and not is_finished:
        state = "needs_input"
        note = {"plan": "its plan waits for you", "acceptance": "its answer waits for you"}.get(
            kind, "over its budget"
        )
    elif is_finished:
        note = run.summary
        if state == "done" and run.project:
            note = f"to fetch it: covey swarm --resume {shorten_task_id(run.task_id)}"
    elif root:
        state = _STEP_STATES[root.state]
        note = f"asks: {root.question}" if root.question else root.stall_reason
    else:
        note = _describe_progress(run.phase, run.steps)
    usage = run.spending.usage
    return WorkItem(
        task_id=run.task_id,
        name=shorten_task_id(run.task_id),
        kind="run",
        title=run.title,
        state=state,
        note=shorten_note(note),
        project=project,
        role=run.strategy,
        holder=names.format_hub_agent(root.holder_name, is_held_here=is_held_here) if root else "",
        usage=usage if usage != Usage() else None,
        created_at=run.created_at_ms,
        finished_at=run.changed_at_ms * is_finished,
    )


def _describe_progress(phase: str, steps: list[StepOutline]) -> str:
    if not any(step.state == "claimed" for step in steps) and any(step.stall_reason for step in steps):
        return "no agent can take its next step"
    return phase.replace("_", " ")
