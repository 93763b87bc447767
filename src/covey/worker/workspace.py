"""Where an attempt runs: the worker's own directory, or a pooled worktree that Covey commits."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from covey.project.check import CommandRunner
from covey.project.config import ProjectConfig
from covey.protocol.delivery import CheckReport, GitState
from covey.worker.outcome import AttemptResult
from covey.worker.task_file import Feedback, TaskFile


class Workspace(Protocol):
    """The stages of an attempt that touch files."""

    directory: Path
    root: Path
    """Where the check runs: `directory`, or the root of the worktree that contains it."""
    is_merging: bool

    def prepare(self, task: TaskFile) -> None:
        """Make the directory ready, and describe it in `task`."""
        ...

    def begin_turn(self) -> dict[str, str]:
        """Note that the agent is about to write, and return its environment."""
        ...

    def end_turn(self) -> Feedback | None:
        """Undo the agent's harm outside the directory, and return any work that it left there."""
        ...

    def apply_conflict_choices(self, task: TaskFile, answer: str) -> str:
        """Keep the sides of conflicts that `answer` chooses, and return it without those lines."""
        ...

    def commit_work(self, task: TaskFile, messages: Sequence[str]) -> Feedback | None:
        """Commit with the first of `messages` that hooks accept, or return what the agent must change."""
        ...

    def run_check(self, task: TaskFile) -> CheckReport | None:
        """Check the committed work, if there is a check."""
        ...

    def finish(self) -> GitState | None:
        """Save whatever the agent left, and return the attempt's commit. Call it once, however that ended."""
        ...

    def should_submit_failure(self, result: AttemptResult) -> bool:
        """Return whether the task is to be completed with the failure in `result`, instead of retried."""
        ...

    def release_task(self) -> None:
        """Remove what only another attempt would need. Call it once the task is recorded as done."""
        ...


class DirectoryWorkspace:
    """The directory in which the worker was started. Nothing is committed."""

    is_merging = False

    def __init__(
        self, directory: Path, environment: Mapping[str, str], config: ProjectConfig, commands: CommandRunner
    ) -> None:
        self.directory = self.root = directory
        self._environment = environment
        self._config = config
        self._commands = commands

    def prepare(self, task: TaskFile) -> None:
        task.check = self._config.check

    def begin_turn(self) -> dict[str, str]:
        return dict(self._environment)

    def end_turn(self) -> Feedback | None:
        return None

    def apply_conflict_choices(self, task: TaskFile, answer: str) -> str:
        return answer

    def commit_work(self, task: TaskFile, messages: Sequence[str]) -> Feedback | None:
        return None

    def run_check(self, task: TaskFile) -> CheckReport | None:
        config = self._config
        if not config.check:
            return None
        return self._commands.run_command(
            "the check", config.check, self.directory, self._environment, config.check_timeout_seconds
        )

    def finish(self) -> GitState | None:
        return None

    def should_submit_failure(self, result: AttemptResult) -> bool:
        return False

    def release_task(self) -> None:
        pass


def write_input_files(directory: Path, contents: Mapping[str, str]) -> None:
    for name, content in contents.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content.encode())


def remove_input_files(directory: Path, contents: Mapping[str, str]) -> None:
    for name in contents:
        (directory / name).unlink(missing_ok=True)
        # Other jobs may share the directory.
        with contextlib.suppress(OSError):
            (directory / name).parent.rmdir()
