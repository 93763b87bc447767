"""Pages for a goal: its conversation, run, board, steps and downloads."""

from typing import cast

from covey.hub.api import run_views
from covey.hub.api.routes import chats, files, goals, status, tasks
from covey.hub.api.routing import DeferredResponse
from covey.hub.db import tables
from covey.hub.db.tables import runs, submissions
from covey.hub.errors import build_not_found_error
from covey.hub.runs import bounties, permissions, results
from covey.hub.web import labels, run_graph, timeline
from covey.hub.web.pages import orgs
from covey.hub.web.routing import (
    DownloadResult,
    PageContext,
    RedirectResult,
    TemplateResult,
    register_page,
    use_template,
)
from covey.hubclient.runs import RunView, Step
from covey.web import markdown
from covey.web.states import StateLabel

_LANES = (
    StateLabel("open", "Open"),
    StateLabel("working", "Claimed"),
    StateLabel("review", "In review"),
    StateLabel("done", "Completed"),
    StateLabel("failed", "Failed"),
    StateLabel("stopped", "Stopped"),
)
_LANE_ALIASES = {"waiting": "open"}


@register_page("/")
def redirect_home(context: PageContext) -> RedirectResult:
    return RedirectResult("/swarm")


@register_page("/swarm")
def show_new_task(context: PageContext) -> TemplateResult:
    earlier = (
        context.call_route(tasks.get_task, task_id=context.params["from"])
        if "from" in context.params
        else None
    )
    return use_template(
        "new_task",
        earlier=earlier,
        scopes=orgs.list_scope_options(context),
        stats=context.call_route(status.get_stats),
        approval=context.call_route(goals.get_approval_level).strategy,
    )


@register_page("/swarm/chat/{conversation_id}")
def show_conversation(context: PageContext) -> TemplateResult | RedirectResult:
    chat = context.call_route(chats.get_conversation, conversation_id=context.params["conversation_id"])
    if chat.task_id:
        return RedirectResult(f"/swarm/{chat.task_id}")
    context.watched_streams.add(chat.conversation_id)
    plan_turns = [turn for turn in chat.turns if turn.type == "plan"]
    root_task = context.find_visible_tasks([chat.conversation_id])[chat.conversation_id]
    return use_template(
        "chat",
        chat=chat,
        title=plan_turns[-1].title if plan_turns else root_task.title,
        plan_turn=next((turn for turn in reversed(chat.turns) if turn.subtasks), None),
        approval=context.call_route(goals.get_approval_level).strategy,
    )


@register_page("/swarm/{task_id}")
def show_run(context: PageContext) -> TemplateResult:
    run = _load_and_watch_run(context, context.params["task_id"])
    run_row = runs.require_row(context.tx, run.task_id)
    has_conversation = run.conversation_id and run_row.user_id == context.caller.user.id
    return use_template(
        "run",
        run=run,
        run_row=run_row,
        is_owner=permissions.is_owner(context.caller, run_row),
        cancellation=bounties.preview_cancellation(context.tx, context.caller, run_row),
        turns=context.call_route(chats.get_conversation, conversation_id=run.conversation_id).turns
        if has_conversation
        else [],
        layout=run_graph.lay_out_steps(timeline.list_steps(run), has_parallel_reviews=bool(run.repository)),
        phases=timeline.group_events_by_phase(run),
    )


@register_page("/swarm/board")
@register_page("/swarm/board/{task_id}")
def show_board(context: PageContext) -> TemplateResult | RedirectResult:
    if "task" in context.params:
        return RedirectResult(f"/swarm/board/{_load_and_watch_run(context, context.params['task']).task_id}")
    choices = {run.task_id: run.title for run in context.call_route(goals.list_runs, limit=30).tasks}
    task_id = context.params.get("task_id") or next(iter(choices), None)
    if task_id is None:
        return use_template("board", run=None)
    run = _load_and_watch_run(context, task_id)
    lanes: dict[str, list[Step]] = {lane.tone: [] for lane in _LANES}
    for step in timeline.list_steps(run):
        tone = labels.get_step_state(step).tone
        lanes[_LANE_ALIASES.get(tone, tone)].append(step)
    return use_template(
        "board",
        run=run,
        choices=(choices | {run.task_id: run.title}).items(),
        lanes={lane: lanes[lane.tone] for lane in _LANES if lanes[lane.tone] or lane.tone != "stopped"},
        active=len({step.holder for step in lanes["working"] if step.holder}),
    )


@register_page("/swarm/steps/{task_id}")
def show_step(context: PageContext) -> TemplateResult:
    task_view = context.call_route(tasks.get_task, task_id=context.params["task_id"])
    context.watched_streams.add(task_view.bounty_id)
    task, run_row = (
        tables.tasks.require_row(context.tx, task_view.id),
        runs.require_row(context.tx, task_view.bounty_id),
    )
    run = run_views.build_run_view(context.tx, context.caller, run_row)
    step = next((step for step in run.steps if step.task_id == task.id), None)
    return use_template(
        "step",
        task=task_view,
        run=run,
        step=step,
        state=labels.get_step_state(step) if step else labels.get_view_state(run),
        is_participant=permissions.is_participant(context.tx, context.caller, run_row),
        titles={each.task_id: each.title for each in run.steps},
        results=[
            (view, results.decode_result(task, submissions.require_row(context.tx, view.submission_id).asset))
            for view in context.call_route(tasks.list_submissions, task_id=task.id).submissions
        ],
    )


@register_page("/swarm/steps/{task_id}/{submission_id}")
def download_result(context: PageContext) -> DownloadResult:
    for submission in context.call_route(
        tasks.list_submissions, task_id=context.params["task_id"]
    ).submissions:
        if submission.submission_id == context.params["submission_id"]:
            return _build_download("result", submission.result)
    raise build_not_found_error("result", context.params["submission_id"])


@register_page("/swarm/{task_id}/answer")
def download_answer(context: PageContext) -> DownloadResult:
    run = _load_and_watch_run(context, context.params["task_id"])
    if run.answer is None:
        raise build_not_found_error("answer", run.task_id)
    return _build_download("answer", run.answer)


@register_page("/swarm/files/{artifact_id}")
def download_file(context: PageContext) -> DeferredResponse:
    return context.call_route(files.download_artifact, artifact_id=context.params["artifact_id"])


def _load_and_watch_run(context: PageContext, task_id: str) -> RunView:
    # The route defers its reply only when `wait_ms` is set.
    run = cast(RunView, context.call_route(goals.get_run, task_id=task_id))
    context.watched_streams.add(run.task_id)
    return run


def _build_download(name: str, result: object) -> DownloadResult:
    suffix = "md" if isinstance(result, str) else "json"
    return DownloadResult(f"{name}.{suffix}", markdown.format_result(result).encode(errors="replace"))
