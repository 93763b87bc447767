"""API views of a whole run. Workers see its structure, but not other workers' results."""

import sqlalchemy as sa
from msgspec.structs import asdict, replace

from covey.hub import events
from covey.hub.api import step_views
from covey.hub.assets.bundles import get_asset_content
from covey.hub.collaboration import messaging, workspace
from covey.hub.conversions import format_time, to_credits
from covey.hub.core import event_log
from covey.hub.db.statements import PreparedQuery
from covey.hub.db.tables import Run, Task, runs, submissions, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.identity import registration
from covey.hub.identity.authentication import Caller
from covey.hub.modes import base
from covey.hub.modes.registry import MODES
from covey.hub.runs import bounties, eligibility, engine, permissions, repositories, scheduler, views
from covey.hubclient import runs as api
from covey.hubclient.fields import Json
from covey.hubclient.tasks import InstructionView, Progress

IS_LISTED_RUN = sa.and_(*(runs.c.mode != name for name, mode in MODES.items() if not mode.is_listed))
_USER_RUNS_QUERY = PreparedQuery(
    runs.table.select()
    .where(runs.c.user_id == sa.bindparam("user"), IS_LISTED_RUN)
    .order_by(runs.c.created_at.desc())
    .limit(sa.bindparam("row_limit"))
)

_MAX_TIMELINE_EVENTS = 2000
_IGNORED_PHASES = ("delegated", "running")


def list_user_runs(tx: Transaction, user_id: str, limit: int) -> list[Run]:
    return runs.select_rows(tx, _USER_RUNS_QUERY, {"user": user_id, "row_limit": limit})


def build_run_summary(run: Run, root: Task) -> api.RunSummary:
    phase = run.phase if run.phase != "open" or root.state not in ("claimed", "delegated") else "building"
    return api.RunSummary(
        task_id=run.id,
        title=root.title,
        strategy=run.mode,
        status=run.status,
        phase=phase if run.status == "running" else run.status,
        amount=to_credits(run.bounty),
        created_at=format_time(run.created_at),
    )


def build_run_summaries(tx: Transaction, run_rows: list[Run]) -> api.Runs:
    roots = tasks.get_rows_by_id(tx, (run.id for run in run_rows))
    return api.Runs([build_run_summary(run, roots[run.id]) for run in run_rows])


def build_run_view(tx: Transaction, caller: Caller, run: Run, after: int = 0) -> api.RunView:
    """Return `run` as `caller` may see it, with the timeline events whose sequence number exceeds `after`."""
    # Read `last_seq` first, so that it is never ahead of the data in the view.
    last_seq = event_log.get_last_seq(tx, run.id)
    run, can_read_results = runs.require_row(tx, run.id), permissions.can_read_all_results(caller, run)
    run_tasks, report = (
        tasks.find_rows(tx, run_id=run.id, order="created_at key"),
        engine.get_mode_report(run),
    )
    root = next(task for task in run_tasks if task.key == base.ROOT_KEY)
    subtasks = [task for task in run_tasks if task is not root] or (
        [] if root.state == "delegated" else [root]
    )
    subtasks = permissions.filter_visible_tasks(tx, caller, run, subtasks)
    summary = build_run_summary(run, root)
    steps = step_views.build_steps(tx, run, subtasks, report, can_read_results)
    upcoming_roles = step_views.list_upcoming_roles(run, summary.phase, steps)
    confirming = run.status == "running" and run.phase == base.CONFIRMING_PHASE
    awaits_acceptance = run.status == "awaiting_acceptance"
    return api.RunView(
        **asdict(summary),
        body=root.brief,
        strategy_reason=run.terms.reason,
        approval=run.terms.approval,
        conversation_id=run.terms.source_id if can_read_results and run.terms.origin == "goal" else None,
        elapsed_ms=(run.ended_at or tx.now) - run.created_at,
        progress=Progress(0, len(report.plan)) if confirming else views.compute_progress(subtasks),
        step_progress=step_views.compute_progress(
            run, steps, len(report.plan if confirming else upcoming_roles)
        ),
        iteration=report.iteration,
        plan=report.plan,
        steps=steps,
        upcoming_roles=upcoming_roles,
        instructions=[
            InstructionView(each.text, each.from_owner) for each in run.instructions if can_read_results
        ],
        timeline=[entry for entry in _build_timeline(tx, run, last_seq) if entry.seq > after],
        last_seq=last_seq,
        needs="plan_confirmation" if confirming else "acceptance" if awaits_acceptance else None,
        waiting_for=list_stalled_tasks(tx, subtasks),
        questions=[
            api.StepQuestion(task.id, task.title, task.role, task.question)
            for task in subtasks
            if task.state == "needs_input" and can_read_results
        ],
        can_retry=bounties.can_retry(tx, run),
        cost=api.RunCost(
            to_credits(run.bounty), to_credits(run.model_cents), run.input_tokens, run.output_tokens
        ),
        spending=run.spending,
        files=workspace.list_artifacts(tx, run, workspace.get_reader_id(caller, run)),
        answer=get_run_answer(tx, run) if can_read_results else None,
        review_score=run.review_score,
        review_independent=report.independent,
        review_failure=report.review_failure,
        notes=report.notes,
        failure=run.failure,
        payouts=views.build_payout_views(run) if run.status != "running" else [],
        candidates=_build_candidates(tx, run, report) if can_read_results else [],
        rounds=build_rounds(tx, caller, run),
        repository=run.terms.repository,
        commit=repositories.find_answer_commit(tx, run) if can_read_results else None,
    )


def get_run_answer(tx: Transaction, run: Run) -> Json:
    return get_asset_content(submissions.require_row(tx, run.answer_id).asset) if run.answer_id else None


def list_stalled_tasks(tx: Transaction, subtasks: list[Task]) -> list[api.Wait]:
    """Return the open tasks among `subtasks` that no online node can take, each with the reason."""

    def is_stalled(task: Task) -> bool:
        eligible_nodes = scheduler.list_eligible_nodes(tx, replace(task, preferred=None, avoided=[]))
        return task.is_over_budget or not any(registration.is_online(tx, node) for node in eligible_nodes)

    def describe_stall(task: Task) -> str:
        if task.is_over_budget:
            return "The run is over its budget. Its owner can raise that with `covey swarm --resume`."
        if task.repository:
            return (
                f"No worker of yours or of your organisation's is online to be its {task.role}, in a clone "
                f"that has had `covey init` and can obtain commit {task.repository.base[:12]}."
            )
        requirements = [f"a reputation of {task.min_reputation:g}"] if task.min_reputation else []
        requirements += [f"model tier {task.min_model_tier}"] if task.min_model_tier else []
        noun = "other agent" if task.excluded else "agent"
        noun += " of yours or of an admin's" if task.allowed_users else ""
        qualifier = f" with {' and '.join(requirements)}" if requirements else ""
        explanation = f"No {noun}{qualifier} is online to be its {task.role}."
        could_use_llm = task.thinking and not tx.settings.llm
        alternative = ", or give the hub a model with the llm setting" if could_use_llm else ""
        return f"{task.model_failure} {explanation} Attach one{alternative}.".strip()

    open_tasks = (task for task in subtasks if task.state == "open" and not task.housekeeping)
    return [
        api.Wait(task.id, task.role, describe_stall(task), task.failure)
        for task in open_tasks
        if is_stalled(task)
    ]


def build_rounds(tx: Transaction, caller: Caller, run: Run) -> list[api.Round]:
    reported_rounds = engine.get_mode_report(run).rounds
    history = messaging.list_messages(tx, caller, run) if reported_rounds else []
    return [
        replace(
            round_view,
            positions=[
                message
                for message in history
                if message.round == round_view.number
                and message.type == "respond"
                and not message.reference_id
            ],
            critiques=[
                message
                for message in history
                if message.round == round_view.number and (message.type != "respond" or message.reference_id)
            ],
        )
        for round_view in reported_rounds
    ]


def _build_timeline(tx: Transaction, run: Run, last_seq: int) -> list[api.Moment]:
    entries, phase = [], "open"
    for event in event_log.read_events(
        tx, run.id, max(last_seq - _MAX_TIMELINE_EVENTS, 0), min(last_seq, _MAX_TIMELINE_EVENTS)
    ):
        if (
            change := events.decode_event(event, events.PhaseChanged)
        ) and change.phase not in _IGNORED_PHASES:
            phase = change.phase
        entries.append(api.Moment(event.seq, event.created_at, phase, event.type, event.payload))
    return entries


def _build_candidates(tx: Transaction, run: Run, report: base.ModeReport) -> list[api.Candidate]:
    candidates = []
    for key, work in report.candidates.items():
        result, review = (
            get_asset_content(submissions.require_row(tx, work.submission_id).asset),
            report.scores.get(key),
        )
        review_fields = (review.rank, review.score, review.feedback) if review else (None, None, "")
        candidates.append(api.Candidate(base.make_task_id(run.id, key), work.node_id, result, *review_fields))
    return sorted(candidates, key=lambda candidate: candidate.rank or 0)


_MAX_OPEN_TASKS_CHECKED = 20


def is_more_work_expected(tx: Transaction, caller: Caller) -> bool:
    """Return whether a run in the caller's scopes is making progress.

    A run that waits for its owner, or for a worker that is not online, does not count.
    """
    conditions = tasks.c.org_id.in_(caller.scopes), tasks.c.id != tasks.c.run_id, ~tasks.c.housekeeping
    if tasks.find_rows(tx, *conditions, state="claimed", limit=1):
        return True
    open_tasks = tasks.find_rows(
        tx, *conditions, state="open", order="-created_at", limit=_MAX_OPEN_TASKS_CHECKED
    )
    return any(not task.is_over_budget and _has_available_worker(tx, task) for task in open_tasks)


def _has_available_worker(tx: Transaction, task: Task) -> bool:
    eligible_nodes = scheduler.list_eligible_nodes(tx, replace(task, preferred=None, avoided=[]))
    return any(
        not eligibility.get_worker_error(node, eligibility.read_node_totals(tx, node.id))
        for node in eligible_nodes
    )
