"""API views of a run's steps, and the progress that they add up to."""

from collections import defaultdict
from collections.abc import Sequence

from covey.hub.assets.bundles import get_asset_content
from covey.hub.conversions import to_credits
from covey.hub.db.tables import Run, Task, nodes, submissions, usage_reports
from covey.hub.db.transaction import Transaction
from covey.hub.modes import base
from covey.hub.modes.registry import get_mode
from covey.hub.runs import repositories
from covey.hubclient.runs import Step
from covey.hubclient.tasks import Progress
from covey.protocol.usage import Usage, sum_usage


def build_steps(
    tx: Transaction, run: Run, subtasks: Sequence[Task], report: base.ModeReport, can_read_results: bool
) -> list[Step]:
    assignees = nodes.get_rows_by_id(tx, (task.claimed_by for task in subtasks if task.claimed_by))
    names = {node.id: node.name for node in assignees.values()}
    readable = [task.id for task in subtasks if can_read_results]
    latest = {row.task_id: row for row in submissions.find_rows(tx, task_id=readable, order="created_at")}
    usages: dict[str, list[Usage]] = defaultdict(list)
    for row in usage_reports.find_rows(tx, run_id=run.id):
        usages[row.task_id].append(row.usage)

    def build_step(task: Task) -> Step:
        review, submission = report.scores.get(task.key), latest.get(task.id)
        step = Step(
            task_id=task.id,
            title=task.title,
            role=task.role,
            state="blocked" if task.state == "new" else task.state,
            depends_on=[base.make_task_id(run.id, key) for key in task.depends_on],
            holder=task.claimed_by,
            holder_name=names.get(task.claimed_by or "") or None,
            attempt=task.attempt,
            failovers=task.failovers,
            reward=to_credits(task.reward),
            score=review.score if review else None,
            feedback=(review.feedback if review else task.feedback) if can_read_results else None,
            result=get_asset_content(submission.asset) if submission else None,
            failure="" if task.state == "completed" else task.failure,
            git=repositories.read_commit(task, submission) if submission else None,
            usage=sum_usage(usages[task.id]),
        )
        if task.state == "completed" and run.status == "running" and task.key in report.unscored_keys:
            step.review = "pending"
        elif task.state == "completed" and review:
            step.review = "passed" if review.score >= run.terms.policy.quality_threshold else "failed"
        return step

    return [build_step(task) for task in subtasks]


def list_upcoming_roles(run: Run, phase: str, steps: Sequence[Step]) -> list[str]:
    """Return the roles of the steps that the hub creates only when their dependencies are complete."""
    roles = [step.role for step in steps if step.task_id != run.id]
    return list(get_mode(run).list_upcoming_roles(phase, roles)) if roles else []


def compute_progress(run: Run, steps: Sequence[Step], upcoming_count: int) -> Progress:
    """Count the steps that are done. One that the mode withdrew, or continued without, is left out."""
    omitted_states = {"cancelled"} if run.status != "cancelled" else set()
    if run.status not in ("failed", "expired", "cancelled"):
        omitted_states.add("failed")
    needed = [step for step in steps if step.state not in omitted_states]
    done_count = sum(step.state == "completed" and step.review in (None, "passed") for step in needed)
    return Progress(done_count, len(needed) + upcoming_count)
