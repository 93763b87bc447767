"""Finds what a task changed in a clone."""

from typing import NamedTuple

from covey.config.state_directory import StateDirectory
from covey.git.checkout import COMMIT_PATTERN
from covey.git.repository import Repository, get_task_branch
from covey.operations.results import TaskView
from covey.project.approval import ApprovalStore

DIFF_OPTIONS = ("--no-color", "--no-ext-diff", "--find-renames")


class TaskChange(NamedTuple):
    """A task's work is `base..commit`."""

    base: str
    commit: str


def find_task_commit(repository: Repository, task: TaskView) -> str | None:
    """Return the latest commit of `task`, which may not have reached `repository` yet."""
    commit = task.commit or (task.attempt and task.attempt.commit)
    return commit or repository.find_branch_head(get_task_branch(task.task_id))


def get_recorded_change(task: TaskView, commit: str) -> TaskChange | None:
    """Return the change as the task's worker recorded it. A clone may lack either commit."""
    # An approval covers all that the merge would bring, including the work of dependencies.
    if task.attempt is None or task.merge == "needs_approval":
        return None
    change = TaskChange(task.attempt.base, commit)
    return change if all(map(COMMIT_PATTERN.fullmatch, change)) else None


def find_task_change(
    repository: Repository, state_directory: StateDirectory, task: TaskView, commit: str
) -> TaskChange:
    """`repository` must have `commit`."""
    if (change := get_recorded_change(task, commit)) and repository.has_commit(change.base):
        return change
    # An agent outside a worker records no base. Its work is what the target lacked, or else its last commit.
    target = ApprovalStore(state_directory, repository.key).read_approval().target
    base = repository.git.query("merge-base", f"refs/heads/{target}" if target else "HEAD", commit)
    if not base or base == commit:
        base = repository.find_commit(f"{commit}^") or commit
    return TaskChange(base, commit)
