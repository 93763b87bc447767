"""The commits of a repository run: which a task receives, and which it must return.

The hub never runs git. It stores each commit's id with the result, and its bundle as a file of the run.
"""

import msgspec

from covey.hub.db.tables import Node, Run, Submission, Task, run_deletions, submissions, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import build_validation_error
from covey.hubclient.commit_files import select_chunks
from covey.hubclient.files import ArtifactView
from covey.hubclient.tasks import Outcome
from covey.protocol.delivery import GitState
from covey.protocol.repository_runs import (
    CommitId,
    RepositoryStep,
    StepAction,
    StepCommit,
    get_bundle_name,
)

_ACTIONS_BY_ROLE: dict[str, StepAction] = {
    "builder": "build",
    "contributor": "build",
    "solver": "build",
    "step": "build",
    "aggregator": "integrate",
}


def get_step_action(task: Task) -> StepAction:
    return _ACTIONS_BY_ROLE.get(task.role, "read")


def read_commit(task: Task, submission: Submission) -> GitState | None:
    """Return the commit of `submission`. Only a task that returns one has had it validated."""
    if task.repository is None or get_step_action(task) == "read" or "git" not in submission.asset:
        return None
    return msgspec.convert(submission.asset["git"], GitState)


def find_answer_commit(tx: Transaction, run: Run) -> StepCommit | None:
    """Return the commit of the answer of `run`, with the task whose bundle holds it."""
    if not (run.terms.repository and run.answer_id) or run_deletions.get_row(tx, run.user_id, run.id):
        return None
    git = submissions.require_row(tx, run.answer_id).asset.get("git")
    task_ids = [task.id for task in tasks.find_rows(tx, run_id=run.id)]
    rows = submissions.find_rows(tx, task_id=task_ids, order="created_at id")
    # The answer's own submission may be a copy, which has no bundle.
    rows.sort(key=lambda row: row.task_id == run.id)
    return next(
        iter(_list_step_commits(tx, [row for row in rows if git and row.asset.get("git") == git])), None
    )


def validate_commit(task: Task, outcome: Outcome) -> None:
    """Raise a 400 unless `outcome` has the commit and the bundle that `task` must return, and no other."""
    git, repository = outcome.git, task.repository
    if repository is None or get_step_action(task) == "read":
        if git:
            raise build_validation_error("This task returns no commit.", "Remove git.")
        return
    if git is None or outcome.result is None:
        raise build_validation_error(
            "A step of a repository run needs result and git.", "Let `covey work` complete the task."
        )
    try:
        msgspec.convert([git.commit, git.base], list[CommitId])
    except msgspec.ValidationError:
        raise build_validation_error("git.commit and git.base must be full commit ids.") from None
    filename = get_bundle_name(task.id, git.commit)
    if git.commit != repository.base and all(each.filename != filename for each in outcome.attachments):
        raise build_validation_error(f"attachments lacks {filename}, the bundle of git.commit.")


def build_step(tx: Transaction, task: Task) -> RepositoryStep:
    assert task.repository
    inputs = [submissions.require_row(tx, submission_id) for submission_id in task.inputs]
    own_results = [row for row in inputs if row.task_id == task.id] or submissions.find_rows(
        tx, task_id=task.id, order="created_at id"
    )
    earlier_commits = _list_step_commits(tx, own_results)
    return RepositoryStep(
        task.run_id,
        get_step_action(task),
        task.repository.base,
        _list_step_commits(tx, [row for row in inputs if row.task_id != task.id]),
        earlier_commits[-1] if earlier_commits else None,
        is_candidate=bool(task.panel),
    )


def select_bundles(
    task: Task, step: RepositoryStep, node: Node | None, files: list[ArtifactView]
) -> list[ArtifactView]:
    """Return those of the run's `files` that `node` needs for `step`."""
    assert task.repository
    names = [task.repository.find_base_bundle(node.clone) if node else None]
    names += (get_bundle_name(each.task_id, each.git.commit) for each in step.list_commits())
    return [chunk for name in dict.fromkeys(names) if name for chunk in select_chunks(files, name)]


def _list_step_commits(tx: Transaction, rows: list[Submission]) -> list[StepCommit]:
    pairs = ((tasks.require_row(tx, row.task_id), row) for row in rows)
    return [StepCommit(task.id, task.title, git) for task, row in pairs if (git := read_commit(task, row))]
