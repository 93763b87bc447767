"""The one way in which workers and the merge queue run git: with a timeout, and without a terminal."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import msgspec

from covey.errors import CoveyError
from covey.system.process_runner import ProcessResult, ProcessRunner, StopCondition, run_uninterruptible

DEFAULT_TIMEOUT_SECONDS = 600

_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_SETTINGS = (
    "maintenance.auto=false",
    "core.longpaths=true",
    "submodule.recurse=false",
    "log.showSignature=false",
)
_OPTIONS = tuple(argument for setting in _SETTINGS for argument in ("-c", setting))
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}")


class GitError(CoveyError):
    """A git command failed or timed out."""


class OperationStopped(CoveyError):
    """A process was stopped because its stop condition became true."""


def get_clean_environment() -> dict[str, str]:
    """Return the environment without the variables that would point git at another checkout."""
    return {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}


class Git(msgspec.Struct, frozen=True):
    """Runs git in `directory`. `options` go before each subcommand."""

    runner: ProcessRunner
    directory: Path
    environment: Mapping[str, str]
    options: tuple[str, ...] = ()
    should_stop: StopCondition | None = None
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS

    def run(self, *arguments: str, stdin: bytes = b"", run_hooks: bool = False) -> str:
        """Return the stdout of a command without its final line break, or raise GitError."""
        result = self.run_unchecked(*arguments, stdin=stdin, run_hooks=run_hooks)
        if not result.succeeded:
            raise build_git_error(arguments, result)
        return _decode_output(result.stdout)

    def list_entries(self, *arguments: str) -> list[str]:
        """Return the NUL-terminated entries that a command prints."""
        return [entry for entry in self.run(*arguments).split("\0") if entry]

    def query(self, *arguments: str, run_hooks: bool = False) -> str | None:
        """Return the stdout of a command, or None if its exit status is not 0."""
        result = self.run_unchecked(*arguments, run_hooks=run_hooks)
        if result.stop_reason:
            raise build_git_error(arguments, result)
        return None if result.exit_status else _decode_output(result.stdout)

    def run_unchecked(
        self,
        *arguments: str,
        stdin: bytes = b"",
        run_hooks: bool = False,
        extra_environment: Mapping[str, str] = {},
        must_finish: bool = False,
        stdin_file: IO[bytes] | None = None,
        stdout_file: IO[bytes] | None = None,
    ) -> ProcessResult:
        """Run a command. With `must_finish`, it runs on even if this program is interrupted or killed."""
        options = (*_OPTIONS, *self.options, *(() if run_hooks else _NO_HOOKS))
        command = ["git", *options, *arguments]
        environment = {**self.environment, "GIT_TERMINAL_PROMPT": "0", **extra_environment}
        try:
            if must_finish:
                return run_uninterruptible(command, self.directory, environment, self.timeout_seconds)
            result = self.runner.run_process(
                command,
                self.directory,
                environment,
                stdin=stdin,
                timeout_seconds=self.timeout_seconds,
                should_stop=self.should_stop,
                lifetime="guarded",
                stdin_file=stdin_file,
                stdout_file=stdout_file,
            )
        except FileNotFoundError as error:
            raise GitError(f"git could not be started: {error.filename or 'git'} was not found.") from None
        if result.stop_reason == "requested":
            raise OperationStopped(f"git {arguments[0]} was stopped.")
        return result

    def with_directory(self, directory: Path) -> Git:
        return msgspec.structs.replace(self, directory=directory)

    def with_options(self, *options: str) -> Git:
        return msgspec.structs.replace(self, options=(*self.options, *options))

    def with_stop_condition(self, should_stop: StopCondition | None) -> Git:
        return msgspec.structs.replace(self, should_stop=should_stop)


def run_standalone_git(
    directory: str | Path, *arguments: str, timeout_seconds: float
) -> subprocess.CompletedProcess[bytes]:
    """Run a command that needs no repository and starts no other process."""
    return subprocess.run(
        ["git", *arguments],
        cwd=directory,
        env=get_clean_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=timeout_seconds,
        check=False,
    )


def build_git_error(arguments: Sequence[str], result: ProcessResult) -> GitError:
    if result.stop_reason:
        return GitError(f"git {arguments[0]} was stopped after {result.seconds:.0f} s.")
    output = (result.stderr or result.stdout).decode(errors="replace").strip()
    return GitError(f"git {arguments[0]} {result.describe_exit()}: {output[-2000:]}")


def _decode_output(output: bytes) -> str:
    # On Windows, os.fsdecode rejects bytes that are not UTF-8, which a commit message may contain.
    return output.decode(sys.getfilesystemencoding(), "surrogateescape").rstrip("\r\n")
