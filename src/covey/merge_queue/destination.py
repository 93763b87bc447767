"""Where checked commits go: the target branch, or a pull request against it."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from covey.errors import CoveyError
from covey.git.command import build_git_error
from covey.git.task_refs import CANDIDATE_REF
from covey.merge_queue.batch import Entry
from covey.project.project import Project

_GH_TIMEOUT_SECONDS = 120
_INDEX_LOCK_TIMEOUT_SECONDS = 10


class MergeBlockedError(CoveyError):
    """The user's checkout is in the way of a fast-forward."""

    code = "merge_blocked"


class Destination(Protocol):
    def get_head(self) -> str:
        """Return the commit to merge onto."""
        ...

    def advance(self, old_head: str, new_head: str) -> bool:
        """Move to `new_head`, which passed the check. Return False if the head is no longer `old_head`."""
        ...


class BranchDestination:
    """The project's target branch."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._repository = project.repository

    def get_head(self) -> str:
        return self._project.get_target_head()

    def advance(self, old_head: str, new_head: str) -> bool:
        repository, target = self._repository, self._project.config.target
        self._project.require_target_branch()
        if git_directory := repository.find_branch_checkout(target):
            _wait_for_index_lock(git_directory)
        if self.get_head() != old_head:
            return False
        checkout_root = git_directory and repository.get_worktree_root(git_directory)
        git, arguments = repository.git, ["update-ref", "-m", "covey merge", f"refs/heads/{target}"]
        if checkout_root:
            git = git.with_directory(checkout_root).with_options("-c", f"branch.{target}.mergeOptions=")
            arguments = ["merge", "--quiet", "--ff-only", "--no-autostash", "--no-overwrite-ignore", new_head]
        else:
            arguments += [new_head, old_head]
        # A fast-forward that was killed halfway would leave the user's files partly updated.
        result = git.run_unchecked(
            *arguments, extra_environment={"GIT_REFLOG_ACTION": "covey merge"}, must_finish=True
        )
        if result.succeeded:
            repository.git.run("update-ref", "-d", CANDIDATE_REF)
            return True
        if self.get_head() != old_head:
            return False
        if not checkout_root:
            raise build_git_error(arguments, result)
        repository.git.run("update-ref", CANDIDATE_REF, new_head)
        raise MergeBlockedError(
            f"The check passed, but {target} cannot be fast-forwarded in {checkout_root}. Your files were "
            f"not touched, and the checked commit is kept as {CANDIDATE_REF}. git said:\n"
            f"{result.stderr.decode(errors='replace').strip()}\n",
            hint="Commit, move or stash (with --all) any files that it names, then run `covey merge`.",
        )


def _wait_for_index_lock(git_directory: Path) -> None:
    """Wait for a git command of the user's, or of their editor's, to end. git itself would fail at once."""
    deadline = time.monotonic() + _INDEX_LOCK_TIMEOUT_SECONDS
    while (git_directory / "index.lock").exists() and time.monotonic() < deadline:
        time.sleep(0.02)


class PullRequestDestination:
    """Accumulates checked commits on top of the target, which does not move."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._git = git = project.repository.git
        self._head = project.get_target_head()
        self._gh = shutil.which("gh")
        if self._gh is None:
            raise CoveyError(
                "--pr needs GitHub's `gh` program, which was not found.", hint="Install it and log in."
            )
        keys = (
            f"branch.{project.config.target}.pushRemote",
            "remote.pushDefault",
            f"branch.{project.config.target}.remote",
        )
        self._remote = next(filter(None, (git.query("config", key) for key in keys)), "origin")
        if git.query("remote", "get-url", "--", self._remote) is None:
            raise CoveyError(f"--pr needs a remote to push to, and there is none called {self._remote}.")

    def get_head(self) -> str:
        return self._head

    def advance(self, old_head: str, new_head: str) -> bool:
        self._git.run("update-ref", CANDIDATE_REF, new_head)
        self._head = new_head
        return True

    def open_pull_request(self, entries: Sequence[Entry]) -> str:
        """Push the accumulated commit, and return the URL of a pull request that lists `entries`."""
        project, git = self._project, self._git
        # Named by its tree, so that a run after a crash finds the same branch and pull request.
        branch = f"covey/pr-{project.repository.get_tree(self._head)[:12]}"
        if not git.run("ls-remote", "--", self._remote, f"refs/heads/{branch}"):
            git.run(
                "push", "--quiet", "--", self._remote, f"{self._head}:refs/heads/{branch}", run_hooks=True
            )
        elif url := self._run_gh("pr", "list", f"--head={branch}", "--json=url", "--jq=.[0].url // empty"):
            return url
        titles = [" ".join(entry.candidate.title.split()) for entry in entries]
        # An indented code block, in which a title cannot mention a user or close an issue.
        listing = "\n".join(
            f"    {entry.task_id}: {title}" for entry, title in zip(entries, titles, strict=True)
        )
        body = project.redactor.redact_text(
            f"Tasks:\n\n{listing}\n\nThis tree passed:\n\n    {' '.join(project.config.check.split())}\n"
        )
        title = titles[0] if len(titles) == 1 else f"Merge {len(titles)} tasks"
        options = (f"--base={project.config.target}", f"--head={branch}", f"--title={title}", "--body-file=-")
        return self._run_gh("pr", "create", *options, stdin=body).rpartition("\n")[2]

    def _run_gh(self, *arguments: str, stdin: str = "") -> str:
        assert self._gh
        result = self._git.runner.run_process(
            [self._gh, *arguments],
            self._git.directory,
            self._git.environment,
            stdin=stdin.encode(errors="replace"),
            timeout_seconds=_GH_TIMEOUT_SECONDS,
            lifetime="guarded",
        )
        if not result.succeeded:
            output = result.stderr.decode(errors="replace").strip()
            raise CoveyError(
                f"The checked commit was pushed, but gh {result.describe_exit()}: {output}\n",
                hint="Run `covey merge --pr` again once gh works.",
            )
        return result.stdout.decode(errors="replace").strip()
