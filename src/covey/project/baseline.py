"""Tries a configuration on the target's head in a fresh worktree, before the user's approval is recorded."""

import tempfile
from pathlib import Path

from covey.errors import CoveyError
from covey.project.check import WorktreeChecker, require_program
from covey.project.check_cache import PassCache
from covey.project.project import Log, Project
from covey.protocol.delivery import CheckReport
from covey.system.process_runner import StopCondition


def run_baseline(project: Project, log: Log, should_stop: StopCondition) -> CheckReport:
    """Run set-up and the check, and return the check's report.

    Raise CoveyError, and remove the worktree, if the configuration could never verify a task.
    """
    head = project.get_target_head()
    with project.worktrees.acquire_merge_worktree(fresh=True) as worktree:
        try:
            log(f"checking out {project.config.target} in a fresh worktree")
            project.check_out(worktree, head, should_stop)
            checker = WorktreeChecker(project, worktree, log, should_stop, job_index=0)
            require_program("setup", project.config.setup, worktree.root, checker.build_environment())
            if failure := checker.ensure_setup():
                hint = "Give a command that works in a fresh clone with --setup."
                raise CoveyError(f"Set-up failed:\n{failure.log}\n", code="setup_failed", hint=hint)
            checker.require_check_program()
            tree = project.repository.get_tree(head)
            # Python mirrors the path of each module that it imports under this prefix.
            with tempfile.TemporaryDirectory(
                prefix="covey-", ignore_cleanup_errors=True
            ) as bytecode_directory:
                probe = {"PYTHONPYCACHEPREFIX": bytecode_directory, "PYTHONDONTWRITEBYTECODE": ""}
                report = checker.run_check(tree, extra_environment=probe)
                _reject_checkout_imports(project, Path(bytecode_directory))
        except BaseException:
            project.worktrees.remove_worktree(worktree)
            raise
        PassCache(project).record_result(tree, passed=report.passed)
        return report


def _reject_checkout_imports(project: Project, bytecode_directory: Path) -> None:
    root = project.repository.root
    mirror = bytecode_directory.joinpath(*root.parts[1:])
    imported_paths = {
        (path.parent.relative_to(mirror) / f"{path.name.partition('.')[0]}.py").as_posix()
        for path in mirror.rglob("*.pyc")
    }
    tracked_paths = project.repository.git.list_entries("ls-files", "-z", "*.py") if imported_paths else []
    if leaked_paths := sorted(imported_paths.intersection(tracked_paths)):
        raise CoveyError(
            f"The check imports {root / leaked_paths[0]} from your checkout, not from its worktree, so it "
            "would not test an agent's changes.",
            code="check_imports_checkout",
            hint="Give a --setup that installs the project, and a --check without absolute paths.",
        )
