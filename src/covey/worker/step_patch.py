"""Adds a worktree's changes to the files of a hub's task that is not part of a repository run."""

import re
from pathlib import Path

from covey.git.command import build_git_error
from covey.git.repository import Repository
from covey.operations.results import Assignment
from covey.protocol.delivery import GitState


def write_step_patch(repository: Repository, assignment: Assignment, git: GitState) -> None:
    """Write `git` as a patch in the task's directory, so that later steps and the owner receive the work."""
    # A step with a schema plans, reviews or summarises.
    if not assignment.folder or assignment.result_schema is not None or git.no_change or not git.base:
        return
    arguments = ("diff-tree", "--patch", "--binary", "--find-renames", git.base, git.commit)
    if not (result := repository.git.run_unchecked(*arguments)).succeeded:
        raise build_git_error(arguments, result)
    name = re.sub(r"[^\w-]", "", assignment.task_id.partition("-")[2])
    path = Path(assignment.folder, f"{name or 'answer'}.patch")
    path.unlink(missing_ok=True)
    path.write_bytes(result.stdout)
