"""Runs a project's set-up and check commands."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from covey.config.redaction import Redactor
from covey.errors import CoveyError
from covey.git.command import OperationStopped
from covey.git.status import get_file_signature
from covey.git.worktree import Worktree
from covey.project.config import build_pathspecs
from covey.project.environment import build_worktree_environment, remove_checkout_virtual_environment
from covey.project.log_excerpt import extract_log_excerpt
from covey.project.project import Log, Project
from covey.protocol.canonical_json import compute_short_hash
from covey.protocol.delivery import CheckReport
from covey.system.process_runner import ProcessRunner, StopCondition, build_shell_command

MAX_OUTPUT_BYTES = 64 * 1024 * 1024

_MIN_SETUP_TIMEOUT_SECONDS = 1800
_PROGRESS_INTERVAL_SECONDS = 30
_SIMPLE_WORD = re.compile(r"[\w./+@-]+")
_SHELL_WORDS = frozenset(
    [
        ".",
        "call",
        "case",
        "cd",
        "command",
        "echo",
        "eval",
        "exec",
        "exit",
        "export",
        "false",
        "for",
        "if",
        "printf",
        "read",
        "set",
        "source",
        "test",
        "trap",
        "true",
        "type",
        "ulimit",
        "umask",
        "unset",
        "until",
        "while",
    ]
)


class MissingProgramError(CoveyError):
    """The program that a set-up or check command starts with does not exist."""

    code = "missing_program"


class CommandRunner(msgspec.Struct, frozen=True):
    """Runs the commands that the user approved in a shell. No task's text is ever part of one."""

    runner: ProcessRunner
    redactor: Redactor
    log: Log
    should_stop: StopCondition

    def run_command(
        self,
        label: str,
        command: str,
        directory: Path,
        environment: Mapping[str, str],
        timeout_seconds: float,
    ) -> CheckReport:
        """Run `command`, and log its progress under `label`. Raise OperationStopped if it is stopped."""
        self.log(f"running {label}: {command}")
        result = self.runner.run_process(
            build_shell_command(command),
            directory,
            {**environment, "PWD": str(directory)},
            timeout_seconds=timeout_seconds,
            should_stop=report_progress(label, self.log, self.should_stop),
            max_output_bytes=MAX_OUTPUT_BYTES,
            merge_output=True,
        )
        if result.stop_reason == "requested":
            raise OperationStopped(f"{label.capitalize()} was stopped.")
        redacted_command, seconds = self.redactor.redact_text(command)[:1000], round(result.seconds, 2)
        if result.succeeded:
            return CheckReport(passed=True, command=redacted_command, seconds=seconds)
        ending = {
            "timeout": f"was stopped after {timeout_seconds:g} s",
            "output_limit": f"was stopped after printing {MAX_OUTPUT_BYTES // 2**20} MiB",
            None: result.describe_exit(),
        }[result.stop_reason]
        # Absolute paths would lead an agent in another worktree to this one.
        output = result.stderr.decode(errors="replace").replace(f"{directory}{os.sep}", "")
        log = extract_log_excerpt(
            self.redactor.redact_text(f"{output.rstrip()}\n{label.capitalize()} {ending}.")
        )
        return CheckReport(passed=False, command=redacted_command, seconds=seconds, log=log)


class WorktreeChecker:
    """Keeps one worktree set up, and runs the check in it. `job_index` becomes $COVEY_JOB_INDEX."""

    def __init__(
        self, project: Project, worktree: Worktree, log: Log, should_stop: StopCondition, job_index: int
    ) -> None:
        self._project = project
        self._worktree = worktree
        self._job_index = job_index
        self._commands = CommandRunner(project.repository.git.runner, project.redactor, log, should_stop)

    def build_environment(self) -> dict[str, str]:
        repository = self._project.repository
        environment = build_worktree_environment(
            repository.git.environment, repository.root, self._worktree.root
        )
        return environment | {"COVEY_JOB_INDEX": str(self._job_index)}

    def ensure_setup(self, agent_files: list[str] | None = None) -> CheckReport | None:
        """Run set-up if its command or inputs have changed, and return its report if it failed.

        The working tree must match HEAD. `agent_files` are ignored files that must be preserved later.
        """
        config, worktree = self._project.config, self._worktree
        if not config.setup:
            return None
        pathspecs = build_pathspecs(config.setup_inputs)
        inputs = worktree.git.run("ls-files", "--stage", "--", *pathspecs) if pathspecs else ""
        fingerprint = compute_short_hash(os.fsencode(f"{config.setup}\0{inputs}"))
        if fingerprint == worktree.state.setup_fingerprint:
            return None
        worktree.state.setup_fingerprint = ""
        worktree.save_state()
        environment = self.build_environment()
        remove_checkout_virtual_environment(environment, self._project.repository.root)
        timeout_seconds = max(config.check_timeout_seconds, _MIN_SETUP_TIMEOUT_SECONDS)
        report = self._run_step(
            "set-up", config.setup, environment, timeout_seconds, agent_files or [], keep_untracked=True
        )
        if not report.passed:
            return report
        worktree.state.setup_fingerprint = fingerprint
        worktree.save_state()
        return None

    def require_check_program(self) -> None:
        require_program("check", self._project.config.check, self._worktree.root, self.build_environment())

    def run_check(
        self, tree: str, agent_files: list[str] | None = None, extra_environment: Mapping[str, str] = {}
    ) -> CheckReport:
        """Check `tree`, which is checked out, and return the report of set-up instead if that fails."""
        config = self._project.config
        report = self.ensure_setup(agent_files)
        if report is None:
            self._worktree.remove_stale_bytecode(tree)
            environment = {**self.build_environment(), **extra_environment}
            report = self._run_step(
                "the check", config.check, environment, config.check_timeout_seconds, agent_files or []
            )
        return msgspec.structs.replace(report, tree=tree)

    def _run_step(
        self,
        label: str,
        command: str,
        environment: Mapping[str, str],
        timeout_seconds: float,
        agent_files: list[str],
        *,
        keep_untracked: bool = False,
    ) -> CheckReport:
        worktree = self._worktree
        signatures = {path: get_file_signature(worktree.root / path) for path in agent_files}
        try:
            return self._commands.run_command(label, command, worktree.root, environment, timeout_seconds)
        finally:
            worktree.discard_outputs(signatures, keep_untracked=keep_untracked)


def require_program(key: str, command: str, directory: Path, environment: Mapping[str, str]) -> None:
    """Raise MissingProgramError if the shell command `command`, the value of `key`, cannot start."""
    try:
        words = shlex.split(command, posix=os.name != "nt")
    except ValueError:
        return
    if not words or words[0] in _SHELL_WORDS or not _SIMPLE_WORD.fullmatch(program := words[0]):
        return
    path = str(directory / program) if "/" in program else program
    # cmd.exe looks in its working directory first.
    candidates = [path, str(directory / program)] if os.name == "nt" else [path]
    if not any(shutil.which(candidate, path=environment.get("PATH")) for candidate in candidates):
        problem = "is not executable" if "/" in program and os.path.exists(path) else "was not found"
        raise MissingProgramError(
            f"The `{key}` command cannot run: {program} {problem}.",
            hint=f"Correct `{key}`. A worktree has only committed files and what `setup` and `copy` add.",
        )


def report_progress(label: str, log: Log, should_stop: StopCondition) -> StopCondition:
    """Return a stop condition that also logs, at growing intervals, that `label` is still running."""
    started_at, next_report_seconds = time.monotonic(), _PROGRESS_INTERVAL_SECONDS

    def poll() -> bool:
        nonlocal next_report_seconds
        # Several reports are due after a pause in polling, as during a permission request.
        due_seconds = 0
        while time.monotonic() - started_at >= next_report_seconds:
            due_seconds = next_report_seconds
            next_report_seconds += min(next_report_seconds, 10 * _PROGRESS_INTERVAL_SECONDS)
        if due_seconds:
            log(f"{label} is still running, after {due_seconds} s")
        return should_stop()

    return poll
