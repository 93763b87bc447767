"""Checks candidate commits in the merge queue's own worktree."""

import contextlib

from covey.git.submodules import SubmoduleError
from covey.git.worktree import Worktree
from covey.project.check import WorktreeChecker
from covey.project.check_cache import PassCache
from covey.project.project import Log, Project
from covey.protocol.delivery import CheckReport
from covey.system.process_runner import StopCondition


class Verifier:
    """Runs the check, or answers from the cache. The worktree is acquired at the first check."""

    def __init__(self, project: Project, log: Log, should_stop: StopCondition) -> None:
        self.run_count = 0
        self._project = project
        self._log = log
        self._should_stop = should_stop
        self._cleanup = contextlib.ExitStack()
        self._worktree: Worktree | None = None
        self._reports: dict[str, CheckReport] = {}

    def verify_commit(self, commit: str, label: str, *, use_cache: bool = True) -> CheckReport:
        """Return the check's report on `commit`. Only a pass is cached, so a failure is always fresh.

        Without `use_cache`, only a pass from this verifier's own lifetime is reused.
        """
        project = self._project
        tree = project.repository.get_tree(commit)
        if self._worktree is None:
            self._worktree = self._cleanup.enter_context(project.worktrees.acquire_merge_worktree())
        cache = PassCache(project)
        if tree in self._reports:
            return self._reports[tree]
        if use_cache and cache.has_passed(tree):
            return CheckReport(
                passed=True, command=project.redactor.redact_text(project.config.check), tree=tree
            )
        self._log(f"checking {label}")
        try:
            checker = self._check_out(self._worktree, commit)
        except SubmoduleError as error:
            # One task's commit may be at fault, and must not stop the others.
            return CheckReport(
                False, "git submodule update", tree, log=project.redactor.redact_text(str(error))
            )
        self.run_count += 1
        report = checker.run_check(tree)
        cache.record_result(tree, passed=report.passed)
        if report.passed:
            self._reports[tree] = report
        self._log(f"the check {'passed' if report.passed else 'failed'} in {report.seconds:.1f} s")
        return report

    def require_check_program(self) -> None:
        """Raise MissingProgramError if the commit that was checked last lacks the check's program."""
        assert self._worktree
        WorktreeChecker(
            self._project, self._worktree, self._log, self._should_stop, 0
        ).require_check_program()

    def close(self) -> None:
        self._cleanup.close()

    def _check_out(self, worktree: Worktree, commit: str) -> WorktreeChecker:
        self._project.check_out(worktree, commit, self._should_stop)
        return WorktreeChecker(self._project, worktree, self._log, self._should_stop, job_index=0)
