"""Runs a program to completion with a timeout, an output limit and a way to stop it."""

import contextlib
import itertools
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Literal

import msgspec
import psutil

from covey.system import PROCESS_MARKER_PREFIX
from covey.system.child_processes import ChildProcesses, kill_marked_processes, spawn_process

StopReason = Literal["timeout", "output_limit", "requested"]
StopCondition = Callable[[], bool]

POLL_SECONDS = 0.25
TAIL_BYTES = 64 * 1024
"""The amount that is kept of a stream whose start is not needed."""

_GRACE_SECONDS = 5
_EXIT_SECONDS = 3
_DRAIN_SECONDS = 1


class ProcessResult(msgspec.Struct, frozen=True):
    """How a process ended. `stop_reason` is None if it exited by itself."""

    exit_status: int
    stdout: bytes
    stderr: bytes
    """The last TAIL_BYTES."""
    stop_reason: StopReason | None
    seconds: float

    @property
    def succeeded(self) -> bool:
        return self.exit_status == 0 and self.stop_reason is None

    def describe_exit(self) -> str:
        """Return the predicate of a sentence about a process that exited by itself."""
        return describe_exit_status(self.exit_status)


def describe_exit_status(exit_status: int) -> str:
    if exit_status < 0:
        return f"was ended by signal {-exit_status} ({signal.strsignal(-exit_status)})"
    return f"exited with status {exit_status}"


class ProcessRunner:
    """Runs processes for any number of threads. A process and its descendants never outlive this program.

    Each process inherits a marker variable, by which descendants that left its process group are found.
    """

    def __init__(self) -> None:
        self._marker_name = PROCESS_MARKER_PREFIX + secrets.token_hex(6).upper()
        self._children = ChildProcesses(self._marker_name)
        self._run_numbers = itertools.count(1)

    def run_process(
        self,
        command: Sequence[str] | str,
        cwd: str | Path,
        env: Mapping[str, str],
        *,
        stdin: bytes = b"",
        timeout_seconds: float | None = None,
        should_stop: StopCondition | None = None,
        max_output_bytes: int = sys.maxsize,
        merge_output: bool = False,
        on_stdout: Callable[[bytes], None] | None = None,
        on_stderr: Callable[[bytes], None] | None = None,
        lifetime: Literal["contained", "guarded"] = "contained",
        stdin_file: IO[bytes] | None = None,
        stdout_file: IO[bytes] | None = None,
    ) -> ProcessResult:
        """Run `command` until it exits, times out, exceeds `max_output_bytes` or `should_stop` is true.

        With `merge_output`, the end of both streams is returned as `stderr`. The descendants of a
        `contained` process are killed when it exits. Those of a `guarded` one, such as git's daemons, are
        killed only if it is stopped or this program crashes. Only a `guarded` process can use `stdin_file`
        and `stdout_file` in place of its pipes.
        """
        marker = str(next(self._run_numbers))
        started_at = time.monotonic()
        env = {**env, self._marker_name: marker}
        earlier_pids = psutil.pids() if lifetime == "contained" else []
        if lifetime == "contained":
            process = self._children.start_process(command, str(cwd), env)
        else:
            process = spawn_process(command, str(cwd), env, stdin_file=stdin_file, stdout_file=stdout_file)
        output = _OutputCollector(process, stdin, max_output_bytes, merge_output, on_stdout, on_stderr)
        # Popen.wait polls when it has a timeout, and Thread.join does not.
        waiter = _start_thread(process.wait)
        stop_reason: StopReason | None = None
        try:
            while stop_reason is None and not _join_thread(waiter, POLL_SECONDS):
                if output.exceeded_limit:
                    stop_reason = "output_limit"
                elif timeout_seconds and time.monotonic() - started_at > timeout_seconds:
                    stop_reason = "timeout"
                elif should_stop and should_stop() and waiter.is_alive():
                    stop_reason = "requested"
        finally:
            was_stopped = waiter.is_alive()
            if was_stopped:
                self._children.terminate_process(process)
                _join_thread(waiter, _GRACE_SECONDS)
            # The output may still be passing through a child, such as tee.
            output.wait_until_closed()
            if lifetime == "contained":
                self._children.kill_process(process)
            elif was_stopped:
                process.kill()
            if lifetime == "contained" or was_stopped:
                kill_marked_processes(self._marker_name, marker, earlier_pids)
            waiter.join()
            output.wait_until_closed()
        return ProcessResult(
            process.returncode,
            bytes(output.stdout),
            bytes(output.stderr[-TAIL_BYTES:]),
            "output_limit" if output.exceeded_limit else stop_reason,
            time.monotonic() - started_at,
        )

    @contextlib.contextmanager
    def open_process(
        self, command: Sequence[str], cwd: str | Path, env: Mapping[str, str]
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Yield a contained process, whose three pipes the caller must close.

        Afterwards it has _EXIT_SECONDS to exit by itself, and is then stopped with its descendants.
        """
        marker, earlier_pids = str(next(self._run_numbers)), psutil.pids()
        process = self._children.start_process(command, str(cwd), {**env, self._marker_name: marker})
        try:
            yield process
        finally:
            waiter = _start_thread(process.wait)
            if not _join_thread(waiter, _EXIT_SECONDS):
                self._children.terminate_process(process)
                _join_thread(waiter, _GRACE_SECONDS)
            self._children.kill_process(process)
            kill_marked_processes(self._marker_name, marker, earlier_pids)
            waiter.join()

    def close(self) -> None:
        self._children.close()


def run_uninterruptible(
    command: Sequence[str], cwd: Path, env: Mapping[str, str], timeout_seconds: float
) -> ProcessResult:
    """Run `command` so that it finishes even if this program is killed. Both streams become `stderr`."""
    started_at = time.monotonic()
    stop_reason: StopReason | None = None
    # With a pipe, its next write after this program's death would end it.
    with tempfile.TemporaryFile() as output, spawn_process(command, str(cwd), env, output=output) as process:
        try:
            process.communicate(timeout=timeout_seconds)
        except subprocess.TimeoutExpired:
            stop_reason = "timeout"
            process.terminate()
            process.wait()
        output.seek(0)
        return ProcessResult(
            process.returncode, b"", output.read(TAIL_BYTES), stop_reason, time.monotonic() - started_at
        )


def build_shell_command(command_line: str) -> Sequence[str] | str:
    """Return the command that runs `command_line` in the system's shell."""
    if sys.platform == "win32":
        # A list would be quoted by the C runtime's rules, which cmd.exe does not follow.
        return f'cmd.exe /d /s /c "{command_line}"'
    return ["/bin/sh", "-c", command_line]


class _OutputCollector:
    """Feeds a process's stdin and reads its output, on background threads."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        stdin: bytes,
        max_bytes: int,
        merge_output: bool,
        on_stdout: Callable[[bytes], None] | None,
        on_stderr: Callable[[bytes], None] | None,
    ) -> None:
        self.stdout, self.stderr = bytearray(), bytearray()
        self._remaining_bytes = max_bytes
        self._merge_output = merge_output
        self._on_stdout = on_stdout
        self._on_stderr = on_stderr
        self._lock = threading.Lock()
        if stdin:
            _start_thread(self._write_stdin, process.stdin, stdin)
        elif process.stdin:
            process.stdin.close()
        self._readers = [
            _start_thread(self._read_stream, pipe, keep_whole)
            for pipe, keep_whole in ((process.stdout, not merge_output), (process.stderr, False))
            if pipe
        ]

    @property
    def exceeded_limit(self) -> bool:
        return self._remaining_bytes < 0

    def wait_until_closed(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        for reader in self._readers:
            reader.join(max(0, deadline - time.monotonic()))

    def _write_stdin(self, pipe: IO[bytes], content: bytes) -> None:
        # A process need not read its input.
        with contextlib.suppress(OSError), pipe:
            remaining = memoryview(content)
            while remaining:
                remaining = remaining[pipe.write(remaining) :]

    def _read_stream(self, pipe: IO[bytes], keep_whole: bool) -> None:
        with pipe:
            while not self.exceeded_limit and (chunk := pipe.read(65536)):
                with self._lock:
                    if keep_whole or self._merge_output:
                        self._remaining_bytes -= len(chunk)
                    if keep_whole:
                        self.stdout += chunk
                        if self._on_stdout:
                            self._on_stdout(chunk)
                        continue
                    self.stderr += chunk
                    del self.stderr[:-TAIL_BYTES]
                    if self._on_stderr:
                        self._on_stderr(chunk)


def _start_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _join_thread(thread: threading.Thread, timeout_seconds: float) -> bool:
    thread.join(timeout_seconds)
    return not thread.is_alive()
