"""Shows a hub's run, or one of its steps, as a task."""

from msgspec import UNSET
from msgspec.structs import replace

from covey.hub_connector.goals import format_plan
from covey.hubclient import tasks as api
from covey.hubclient.runs import RunView
from covey.operations.results import TaskView
from covey.protocol.ops import TaskStatus
from covey.protocol.usage import Usage

_STATUSES: dict[str, TaskStatus] = {
    "completed": "done",
    "settled": "done",
    "failed": "failed",
    "expired": "failed",
    "cancelled": "cancelled",
}


def build_run_task_view(run: RunView, task: api.TaskView) -> TaskView:
    """`task` is the root task of `run`, or one of its steps."""
    view = TaskView(task_id=task.id, title=task.title, detail=task.body, status="open", role=task.role)
    view.created_at, view.progress = task.created_at, task.parent_instruction or ""
    view.question = next((each.question for each in run.questions if each.task_id == task.id), "")
    if step := next((each for each in run.steps if each.task_id == task.id), None):
        completed_ids = {each.task_id for each in run.steps if each.state == "completed"}
        view.status, view.attempts, view.deps = (
            _STATUSES.get(step.state, "open"),
            step.failovers,
            step.depends_on,
        )
        view.blocked_by = [each for each in step.depends_on if each not in completed_ids]
        view.result, view.last_error = UNSET if step.result is None else step.result, step.feedback or ""
        view.attempt, view.usage = step.git, step.usage if step.usage != Usage() else None
        if step.state == "claimed":
            view.holder, view.seat = step.holder or "", (step.holder_name or "").rpartition("/")[2]
        elif step.state == "completed":
            view.completed_by = step.holder_name or step.holder or ""
    if task.id == run.task_id:
        view.status, view.role = _STATUSES.get(run.status, "open"), "run"
        view.decision = "plan" if run.needs == "plan_confirmation" else run.needs
        view.plan, view.bounty = format_plan(run.plan), run.amount
        view.usage = run.spending.usage if run.spending.usage != Usage() else None
        view.result, view.last_error = (
            UNSET if run.answer is None else run.answer,
            run.failure or run.review_failure or "",
        )
        view.budget = run.spending.budget or None
        if run.commit and run.repository:
            view.attempt = replace(run.commit.git, base=run.repository.base)
    if git := view.attempt:
        view.commit = git.commit
        view.check = None if git.check is None else "passed" if git.check.passed else "failed"
    return view
