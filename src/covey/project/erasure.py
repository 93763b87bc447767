"""Erases the work of deleted tasks from every repository that one state directory has been used with."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from covey.config.kept_directories import list_kept_directories
from covey.config.state_directory import StateDirectory
from covey.config.unreported import UNREPORTED_DIRECTORY
from covey.errors import CoveyError
from covey.git.checkout import find_checkout
from covey.git.repository import Repository, get_repository_key, get_task_slug
from covey.git.task_erasure import RepositoryEraser
from covey.git.worktree_pool import WorktreePool
from covey.project.approval import iter_approvals
from covey.protocol.deletion import Erasure, KeptWork
from covey.protocol.run_names import find_run_name
from covey.system.files import remove_file, remove_tree
from covey.system.process_runner import ProcessRunner


def erase_task_work(
    state_directory: StateDirectory,
    commits_by_task: Mapping[str, Sequence[str]],
    live_commits: Mapping[str, str],
    heads_by_task: dict[str, set[str]],
) -> Erasure:
    """Erase the work of the tasks in `commits_by_task`, and report what still contains those commits.

    `live_commits` maps the commits that other tasks need to the id of such a task. `heads_by_task` collects
    the commits whose refs were deleted, so that a later call reports them too.
    """
    erasure = Erasure()
    _remove_transfers(state_directory, {get_task_slug(task_id) for task_id in commits_by_task})
    _remove_undelivered_output(state_directory, commits_by_task)
    if not (roots := _find_repositories(state_directory)):
        return erasure
    with contextlib.closing(ProcessRunner()) as runner:
        for root in roots:
            try:
                eraser = RepositoryEraser(
                    WorktreePool(Repository(root, runner), state_directory, lambda _: None), heads_by_task
                )
                erasure.is_complete &= eraser.erase_tasks(commits_by_task, live_commits)
                erasure.kept += eraser.kept
                erasure.unreachable += eraser.unreachable
            except (CoveyError, OSError) as error:
                reason = f"erasing it failed, and will be retried. {str(error).removesuffix('.')}"
                erasure.kept += (KeptWork(task_id, str(root), reason) for task_id in commits_by_task)
                erasure.is_complete = False
    return erasure


def _remove_transfers(state_directory: StateDirectory, task_slugs: set[str]) -> None:
    for path in Path(state_directory.get_path("transfers")).glob("*/*"):
        if path.name.partition(".")[0] in task_slugs:
            (remove_tree if path.is_dir() else remove_file)(path)


def _remove_undelivered_output(state_directory: StateDirectory, task_ids: Collection[str]) -> None:
    labels = {task_id.replace(":", "-") for task_id in task_ids}
    for path in Path(state_directory.get_path(UNREPORTED_DIRECTORY)).glob("*"):
        if (label := path.name.rsplit(".", 2)[0]) in labels or find_run_name(label) in task_ids:
            (remove_tree if path.is_dir() else remove_file)(path)
    for directory, step_id in list_kept_directories(state_directory).items():
        if find_run_name(step_id) in task_ids:
            remove_tree(directory)
            # Its parent holds only the file that makes git ignore it.
            with contextlib.suppress(OSError):
                (Path(directory).parent / ".gitignore").unlink()
                Path(directory).parent.rmdir()


def _find_repositories(state_directory: StateDirectory) -> list[Path]:
    """Return one working tree of each repository that was initialised or has pooled worktrees."""
    roots = {}
    for marker in Path(state_directory.get_path("worktrees")).glob("*/*/.git"):
        # If its repository is gone, the search would find one that contains the state directory.
        checkout = find_checkout(marker.parent)
        if checkout and get_repository_key(checkout.repository) == marker.parent.parent.name:
            roots[checkout.repository] = checkout.root
    for approval in iter_approvals(state_directory):
        root = Path(approval.config_path).parent
        if approval.config_path and (checkout := find_checkout(root)) and checkout.root == root.resolve():
            roots[checkout.repository] = checkout.root
    return list(roots.values())
