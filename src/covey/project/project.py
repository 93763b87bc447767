"""A repository together with the approved configuration that applies to it."""

import functools
from collections.abc import Callable
from pathlib import Path

import msgspec

from covey.config.redaction import Redactor
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.git.checkout import find_checkout
from covey.git.local_files import list_requested_files, list_tool_settings
from covey.git.repository import Repository, find_operation_in_progress
from covey.git.status import is_cache
from covey.git.worktree import Worktree
from covey.git.worktree_pool import WorktreePool
from covey.project.approval import ApprovalStore
from covey.project.config import CONFIG_FILE, ProjectConfig, read_config
from covey.system.process_runner import StopCondition

Log = Callable[[str], None]


class Project:
    """`config.target` is empty if work starts from a detached HEAD. Thread-safe."""

    def __init__(
        self, repository: Repository, config: ProjectConfig, state_directory: StateDirectory, log: Log
    ) -> None:
        self.repository = repository
        self.config = config
        self.approvals = ApprovalStore(state_directory, repository.key)
        self.worktrees = WorktreePool(repository, state_directory, log)

    @functools.cached_property
    def copied_files(self) -> list[str]:
        return list_requested_files(self.repository, self.config.copy)

    @functools.cached_property
    def local_files(self) -> list[str]:
        """The untracked files that each worktree receives from the user's checkout."""
        return [*self.copied_files, *list_tool_settings(self.repository)]

    @functools.cached_property
    def redactor(self) -> Redactor:
        redactor = Redactor(self.repository.git.environment)
        self._add_file_secrets(redactor, self.repository.root)
        return redactor

    def check_out(self, worktree: Worktree, commit: str, should_stop: StopCondition) -> None:
        """Reset `worktree` to `commit` with the local files, and learn any new secret in them."""
        worktree.check_out(commit, self.local_files, should_stop)
        self._add_file_secrets(self.redactor, worktree.root)

    def _add_file_secrets(self, redactor: Redactor, root: Path) -> None:
        redactor.add_files(root / path for path in self.copied_files if not is_cache(root, path))
        settings = self.local_files[len(self.copied_files) :]
        redactor.add_files(
            (root / path for path in settings if path.endswith((".json", ".toml"))), by_name_only=True
        )

    def get_target_head(self) -> str:
        target = self.config.target
        head = self.repository.find_branch_head(target) if target else self.repository.find_commit("HEAD")
        if head is None:
            hint = f"Create it, or set `target` in {CONFIG_FILE} and run `covey init`."
            raise CoveyError(
                f"The target branch, {target}, does not exist.", code="missing_target", hint=hint
            )
        return head

    def require_target_branch(self) -> None:
        """Raise CoveyError unless the target is an existing branch with no git operation in progress."""
        repository, target = self.repository, self.config.target
        git_directory = (
            repository.find_branch_checkout(target)
            if target
            else Path(repository.git.run("rev-parse", "--absolute-git-dir"))
        )
        if git_directory and (operation := find_operation_in_progress(git_directory)):
            raise CoveyError(
                f"A {operation} is in progress in {repository.get_worktree_root(git_directory)}.",
                code="operation_in_progress",
                hint=f"Finish it, or run `git {operation} --abort`.",
            )
        if not target:
            hint = "Check out the branch that work should be merged into."
            raise CoveyError("HEAD is detached, so there is no target.", code="missing_target", hint=hint)
        self.get_target_head()


def find_config_file(cwd: str | Path) -> Path | None:
    """Return the `covey.toml` of the checkout at `cwd`, or else that of its repository's main checkout."""
    if (checkout := find_checkout(cwd)) is None:
        return None
    roots = [checkout.root, *[checkout.repository.parent] * (checkout.repository.name == ".git")]
    return next((root / CONFIG_FILE for root in roots if (root / CONFIG_FILE).exists()), None)


def load_config(
    repository: Repository, state_directory: StateDirectory, log: Log, *, check: str | None, setup: str | None
) -> ProjectConfig:
    """Return the approved configuration, overridden by the `check` and `setup` that the user typed.

    A `covey.toml` that differs from the approved one is an error, unless `check` is given.
    """
    config = ProjectConfig()
    if path := find_config_file(repository.root):
        file_config = read_config(path)
        approval = ApprovalStore(state_directory, repository.key).read_approval()
        if file_config == approval.config:
            config = msgspec.structs.replace(file_config, target=approval.target)
        else:
            problem = _describe_unapproved_file(path, file_config, approval.config)
            if check is None:
                hint = "Run `covey init` to review and approve it."
                raise CoveyError(problem, code="project_not_approved", hint=hint)
            log(f"{problem} It is ignored.")
    return msgspec.structs.replace(
        config,
        check=config.check if check is None else check,
        setup=config.setup if setup is None else setup,
        target=config.target or repository.get_current_branch() or "",
    )


def _describe_unapproved_file(path: Path, config: ProjectConfig, approved: ProjectConfig | None) -> str:
    if approved is None:
        return f"{path} has not been approved on this machine."
    keys = [f"`{key}`" for key in config.__struct_fields__ if getattr(config, key) != getattr(approved, key)]
    return f"{path} has changed since it was approved: {', '.join(keys)}."
