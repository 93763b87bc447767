"""Commits a worktree's changes through the user's hooks and signing configuration."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from covey.errors import CoveyError
from covey.git.command import Git, GitError, build_git_error
from covey.git.repository import SigningError, encode_message
from covey.git.status import WorktreeStatus
from covey.git.worktree import Worktree

_MAX_RESTAGES = 2
_MAX_PATHSPECS = 50


class HookRejectedError(CoveyError):
    """A git hook refused a commit. `output` is what git and the hook printed."""

    def __init__(self, hook_name: str, output: str) -> None:
        super().__init__(f"The {hook_name} hook refused the commit")
        self.hook_name = hook_name
        self.output = output


class HookTimeoutError(GitError):
    """A commit did not finish within the timeout."""


def commit_changes(
    worktree: Worktree, git: Git, status: WorktreeStatus, messages: Sequence[str], *, amend: bool
) -> None:
    """Commit every change in `status`, with the first of `messages` that the commit-msg hook accepts.

    If a hook rewrites files, as a formatter does, they are staged and the commit is tried again. `git` is the
    worktree's, with the caller's timeout and stop condition.
    """
    remaining_messages, restage_count = list(messages), 0
    trace_path = worktree.root.with_suffix(".trace")
    arguments = (
        "commit",
        "--quiet",
        "--allow-empty",
        "--cleanup=whitespace",
        "--file=-",
        *["--amend"] * amend,
    )
    first_rejection = None
    _stage_changes(git, status)
    while True:
        # git's exit status does not say which hook failed, and its messages are localised.
        trace_path.unlink(missing_ok=True)
        result = git.run_unchecked(
            *arguments,
            stdin=encode_message(remaining_messages[0]),
            run_hooks=True,
            extra_environment={"GIT_TRACE2_EVENT": str(trace_path)},
        )
        hook_statuses = _read_hook_statuses(trace_path)
        if result.stop_reason:
            hook = next(
                (f" in the {name} hook" for name, status in hook_statuses.items() if status is None), ""
            )
            raise HookTimeoutError(f"git commit was stopped after {git.timeout_seconds:g} s{hook}")
        failed_hook = next((name for name, status in hook_statuses.items() if status), None)
        if not result.succeeded and failed_hook is None:
            error = build_git_error(arguments, result)
            raise (
                SigningError(f"The commit could not be signed. {error}")
                if (worktree.repository.signs_commits)
                else error
            )
        may_restage = "pre-commit" in hook_statuses and restage_count < _MAX_RESTAGES
        if may_restage and git.query("diff", "--quiet", "--ignore-submodules") is None:
            restage_count += 1
            git.run("add", "--all")
            arguments += ("--amend",) * result.succeeded
            continue
        if result.succeeded:
            return
        assert failed_hook
        rejection = HookRejectedError(failed_hook, (result.stdout + result.stderr).decode(errors="replace"))
        if failed_hook != "commit-msg":
            raise rejection
        first_rejection = first_rejection or rejection
        if not (remaining_messages := remaining_messages[1:]):
            raise first_rejection


def _stage_changes(git: Git, status: WorktreeStatus) -> None:
    """Name the paths if they are few, which spares git a scan of every file."""
    pathspecs = [f":(literal){path}" for path in (*status.changed, *status.untracked)]
    # git refuses some paths by name, such as one whose deletion is staged already.
    if len(pathspecs) > _MAX_PATHSPECS or git.query("add", "--all", "--", *pathspecs) is None:
        git.run("add", "--all")


def _read_hook_statuses(trace_path: Path) -> dict[str, int | None]:
    """Return the exit status of each hook that a traced git command ran, or None for one still running."""
    hook_names: dict[int, str] = {}
    statuses: dict[str, int | None] = {}
    with (
        contextlib.suppress(OSError, ValueError),
        trace_path.open(encoding="utf-8", errors="replace") as trace,
    ):
        for event in map(json.loads, trace):
            # The session id of a git command that a hook ran is nested under its parent's.
            if "/" in event["sid"]:
                continue
            if event["event"] == "child_start" and "hook_name" in event:
                hook_names[event["child_id"]] = event["hook_name"]
                statuses[event["hook_name"]] = None
            elif event["event"] == "child_exit" and event["child_id"] in hook_names:
                statuses[hook_names[event["child_id"]]] = event["code"]
    trace_path.unlink(missing_ok=True)
    return statuses
