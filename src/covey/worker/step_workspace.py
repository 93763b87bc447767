"""The workspace of a step of a repository run. It starts from the run's commits, and returns a bundle."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import msgspec

from covey.git import run_commits
from covey.git.bundle import BundleError, is_commit_hash, keep_commit
from covey.git.command import GitError
from covey.git.commit_archive import create_archive
from covey.git.repository import get_task_branch
from covey.git.start_point import StartPoint, compute_start_point
from covey.merge_queue.integration import stack_parts, verify_parts
from covey.protocol.delivery import CheckReport, GitState
from covey.protocol.repository_runs import (
    BASE_BUNDLE,
    DIFF_CUT_NOTICE,
    MAX_BUNDLE_BYTES,
    MAX_DIFF_BYTES,
    RESULT_BUNDLE,
    RepositoryStep,
    get_diff_name,
    get_run_name,
)
from covey.worker.clone_profile import CloneProfile
from covey.worker.outcome import AttemptResult, Outcome
from covey.worker.task_file import Change, Feedback, TaskFile
from covey.worker.worktree_workspace import WorktreeWorkspace

_DIFF_OPTIONS = (
    "--no-color",
    "--no-ext-diff",
    "--no-textconv",
    "--find-renames",
    "--src-prefix=a/",
    "--dst-prefix=b/",
)


class StepWorkspace(WorktreeWorkspace):
    """The node puts the bundles of `step` in `bundle_directory`, and sends the one that is written there."""

    def __init__(
        self,
        step: RepositoryStep,
        bundle_directory: Path,
        clone_profile: CloneProfile,
        *arguments: Any,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._step = step
        self._bundle_directory = bundle_directory
        self._clone_profile = clone_profile
        self._is_read_only = step.action == "read"
        self._merge_check: CheckReport | None = None
        self._branch = self._branch_head = ""

    @override
    def prepare(self, task: TaskFile) -> None:
        step, self._branch = self._step, get_task_branch(task.task_id)
        filenames = {step.base: BASE_BUNDLE}
        for each in step.list_commits():
            filenames.setdefault(each.git.commit, f"{each.git.commit}.zip")
        bundle_paths = {commit: self._bundle_directory / name for commit, name in filenames.items()}
        run_commits.receive_commits(self._repository, step.run_id, step.base, bundle_paths)
        super().prepare(task)
        if self._is_read_only:
            # It cannot fix a set-up that failed.
            task.feedback = None
        elif self._merge_check and not self._merge_check.passed:
            task.feedback = Feedback("check", self._merge_check.log)
        task.base, task.is_read_only, task.changes = step.base, self._is_read_only, self._list_changes(task)

    @override
    def commit_work(self, task: TaskFile, messages: Sequence[str]) -> Feedback | None:
        if self._step.action == "read":
            return None
        if self._is_read_only:
            return self._write_bundle(self._start.head)
        if feedback := super().commit_work(task, messages):
            return feedback
        assert self._committed_status
        return self._write_bundle(self._committed_status.head)

    @override
    def run_check(self, task: TaskFile) -> CheckReport | None:
        return self._merge_check if self._is_read_only else super().run_check(task)

    @override
    def finish(self) -> GitState | None:
        git = super().finish()
        # Any other attempt made no commit and left nothing, so there is nothing to keep.
        if git and (self._committed_status or git.commit != git.base or self._step.action == "integrate"):
            self._branch_head = git.commit
        if git is None or self._step.action == "read":
            return None
        if self._is_read_only:
            git = GitState(self._start.head, base=self._step.base, check=self._merge_check)
        self._write_diffs(git)
        # Local branches and paths mean nothing on another machine.
        return msgspec.structs.replace(git, branch="", preserved="")

    @override
    def should_submit_failure(self, result: AttemptResult) -> bool:
        """A candidate's commit is submitted with its failed check, which eliminates it."""
        has_failed_check = result.outcome == Outcome.CHECK_FAILED and self._check and not self._check.passed
        return self._step.is_candidate and bool(has_failed_check)

    @override
    def release_task(self) -> None:
        """Record the run's base, and replace the task's branch with a ref that `git branch` does not list."""
        self._clone_profile.record_base(self._step)
        if not (head := self._branch_head):
            return
        with contextlib.suppress(GitError):
            keep_commit(self._repository.git, get_run_name(self._step.run_id), head)
            self._repository.git.query("update-ref", "-d", f"refs/heads/{self._branch}", head)

    @override
    def _compute_start(self, task: TaskFile, branch: str) -> tuple[str, StartPoint]:
        step, repository = self._step, self._repository
        input_commits = [each.git.commit for each in step.inputs]
        if step.action == "read":
            # A judge's inputs are alternatives, so they are not merged.
            if task.role == "judge" or not input_commits:
                head = step.base
            elif len(input_commits) == 1:
                head = input_commits[0]
            else:
                head, _ = stack_parts(self._project, step.base, step.inputs)
            return step.base, StartPoint(base=head, head=head)
        earlier_commit = step.earlier.git.commit if step.earlier else None
        earlier_work = list(filter(None, [earlier_commit, repository.find_branch_head(branch)]))
        if step.action == "build":
            return step.base, compute_start_point(repository, step.base, input_commits, earlier_work)
        # The earlier merge may hold resolved conflicts.
        head, conflicting_commits = stack_parts(self._project, earlier_commit or step.base, step.inputs)
        start = compute_start_point(repository, head, conflicting_commits, earlier_work)
        if not start.pending_tree:
            if self._project.config.check:
                self._merge_check = verify_parts(self._project, start.head, self._log, self._should_stop)
            self._is_read_only = self._merge_check is None or self._merge_check.passed
        return step.base, start

    def _list_changes(self, task: TaskFile) -> list[Change]:
        step, start = self._step, self._start
        if step.action == "integrate":
            diff = self._read_diff(step.base, start.pending_tree or start.head)
            passed = self._merge_check is not None and self._merge_check.passed
            return [Change(task.task_id, step.base, start.head, passed, diff)]
        changes = []
        for each in step.inputs if step.action == "read" else ():
            base = each.git.base if is_commit_hash(each.git.base) else step.base
            passed = each.git.check is not None and each.git.check.passed
            changes.append(
                Change(each.task_id, base, each.git.commit, passed, self._read_diff(base, each.git.commit))
            )
        return changes

    def _read_diff(self, base: str, revision: str) -> str:
        diff = os.fsencode(self._repository.git.run("diff", *_DIFF_OPTIONS, base, revision, "--"))
        if len(diff) <= MAX_DIFF_BYTES:
            return diff.decode(errors="replace")
        # Cut at the end of a line, because half of a secret would not be redacted.
        whole_lines = diff[:MAX_DIFF_BYTES].rpartition(b"\n")[0]
        return f"{whole_lines.decode(errors='replace')}\n{DIFF_CUT_NOTICE}"

    def _write_diffs(self, git: GitState) -> None:
        """Write the diffs that the hub's pages show. A step is not failed for lack of them."""
        if (self._bundle_directory / RESULT_BUNDLE).exists():
            for base in {git.base, self._step.base}:
                with contextlib.suppress(GitError, OSError):
                    diff = self._read_diff(base, git.commit)
                    (self._bundle_directory / get_diff_name(base, git.commit)).write_bytes(diff.encode())

    def _write_bundle(self, commit: str) -> Feedback | None:
        path = self._bundle_directory / RESULT_BUNDLE
        path.unlink(missing_ok=True)
        if commit == self._step.base:
            return None
        try:
            create_archive(self._repository.git, commit, [self._step.base], path, MAX_BUNDLE_BYTES)
            if self._is_read_only and (secret := self._find_secret(commit)):
                raise BundleError(f"{secret}.", code="has_secret")
        except BundleError as error:
            path.unlink(missing_ok=True)
            if self._is_read_only:
                raise
            return Feedback("unsendable", error.message)
        return None

    @override
    def _list_received_commits(self) -> list[str]:
        return [self._step.base, *(each.git.commit for each in self._step.list_commits())]
