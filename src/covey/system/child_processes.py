"""Child processes that can be killed with all their descendants, and that never outlive this process.

On Unix each child is a session leader. A guard process receives their ids through a pipe, and kills those
that remain when the pipe closes, which happens however this process exits. Windows uses job objects.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO

_GUARD_GRACE_SECONDS = 0.5
_CLEAN_EXIT = -1


def add_interrupt_handler(callback: Callable[[int], None]) -> None:
    """Call `callback` with the signal number on Ctrl-C, a termination request or terminal hangup."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        signal_number = getattr(signal, name, None)
        is_under_nohup = (
            name == "SIGHUP" and signal_number and signal.getsignal(signal_number) == signal.SIG_IGN
        )
        if signal_number and not is_under_nohup:
            signal.signal(signal_number, lambda received, _frame: callback(received))


def kill_marked_processes(name: str, value: str | None = None, skipped_pids: Iterable[int] = ()) -> None:
    """End each process whose environment has the variable `name`, with `value` unless that is None."""
    # Imported lazily: a guard without a marker runs without site-packages.
    import psutil

    checked_pids = {*skipped_pids, os.getpid()}
    # A process may fork while the others are being ended.
    while True:
        processes = []
        for pid in set(psutil.pids()) - checked_pids:
            checked_pids.add(pid)
            with contextlib.suppress(psutil.Error, OSError):
                marker = (process := psutil.Process(pid)).environ().get(name)
                if marker is not None and value in (None, marker):
                    process.terminate()
                    processes.append(process)
        if not processes:
            return
        for process in psutil.wait_procs(processes, _GUARD_GRACE_SECONDS)[1]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def spawn_process(
    command: Sequence[str] | str,
    cwd: str,
    env: Mapping[str, str],
    preexec_fn: Callable[[], None] | None = None,
    creation_flags: int = 0,
    output: IO[bytes] | None = None,
    *,
    stdin_file: IO[bytes] | None = None,
    stdout_file: IO[bytes] | None = None,
) -> subprocess.Popen[bytes]:
    """Start `command` in a new session where Ctrl-C does not reach it.

    Each stream that is given no file is a pipe. `output` receives both stdout and stderr.
    """
    pipe, group = subprocess.PIPE, getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    if sys.platform == "win32":
        # Imported lazily: the guard runs this file as a script.
        from covey.system.batch_files import build_batch_command_line, is_batch_file

        if not isinstance(command, str) and is_batch_file(command[0]):
            command = build_batch_command_line(command)
        # Python programs would otherwise use a legacy code page on these pipes.
        env = {"PYTHONIOENCODING": "utf-8", **env}
    return subprocess.Popen(
        command,
        bufsize=0,
        cwd=cwd,
        env=env,
        stdin=stdin_file or pipe,
        stdout=stdout_file or output or pipe,
        stderr=output or pipe,
        start_new_session=True,
        creationflags=group | creation_flags,
        preexec_fn=preexec_fn,
    )


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    import psutil

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE
    _EXTENDED_LIMITS, _KILL_ON_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x101
    _CREATE_SUSPENDED = 0x4

    class ChildProcesses:
        """Starts child processes, and kills them with their descendants."""

        def __init__(self, marker_name: str = "") -> None:
            self._jobs: dict[int, wintypes.HANDLE] = {}

        def start_process(
            self, command: Sequence[str] | str, cwd: str, env: Mapping[str, str]
        ) -> subprocess.Popen[bytes]:
            job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
            limits = (ctypes.c_uint32 * (36 if sys.maxsize > 2**32 else 28))()
            # The flags follow two 64-bit time limits.
            limits[4] = _KILL_ON_CLOSE
            _kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
            try:
                # Suspended, so that it starts no process of its own before it is in the job.
                child = spawn_process(command, cwd, env, creation_flags=_CREATE_SUSPENDED)
            except OSError:
                _kernel.CloseHandle(job)
                raise
            handle = wintypes.HANDLE(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, child.pid))
            _kernel.AssignProcessToJobObject(job, handle)
            _kernel.CloseHandle(handle)
            self._jobs[child.pid] = job
            psutil.Process(child.pid).resume()
            return child

        def terminate_process(self, child: subprocess.Popen[bytes]) -> None:
            with contextlib.suppress(OSError):
                child.send_signal(signal.CTRL_BREAK_EVENT)

        def kill_process(self, child: subprocess.Popen[bytes]) -> None:
            _kernel.CloseHandle(self._jobs.pop(child.pid))
            child.kill()

        def close(self) -> None:
            while self._jobs:
                _kernel.CloseHandle(self._jobs.popitem()[1])

else:

    class ChildProcesses:
        """Starts child processes, and kills them with their descendants.

        If this process crashes, the guard also ends every process that has the variable `marker_name`.
        """

        def __init__(self, marker_name: str = "") -> None:
            read_fd, self._guard_pipe = os.pipe()
            self._guard = subprocess.Popen(
                [sys.executable, *(["-P"] if marker_name else ["-I", "-S"]), __file__, marker_name],
                cwd="/",
                stdin=read_fd,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            os.close(read_fd)

        def start_process(
            self, command: Sequence[str] | str, cwd: str, env: Mapping[str, str]
        ) -> subprocess.Popen[bytes]:
            """Start a command, with a pipe for each of its three streams."""
            # The child registers itself with the guard; otherwise this process could die between the fork and
            # the registration. Registering takes no lock, so it is safe in a multithreaded process.
            register_with_guard = (
                (lambda: self._notify_guard(os.getpid())) if self._guard.poll() is None else None
            )
            try:
                return spawn_process(command, cwd, env, register_with_guard)
            except OSError:
                self._notify_guard(0)
                raise

        def terminate_process(self, child: subprocess.Popen[bytes]) -> None:
            _signal_group(child.pid, signal.SIGTERM)

        def kill_process(self, child: subprocess.Popen[bytes]) -> None:
            """Kill whatever is left of a command. Call it once for each."""
            _signal_group(child.pid, signal.SIGKILL)
            self._notify_guard(-child.pid)

        def close(self) -> None:
            self._notify_guard(_CLEAN_EXIT)
            os.close(self._guard_pipe)
            self._guard.wait()

        def _notify_guard(self, number: int) -> None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._guard_pipe, b"%d\n" % number)

    def _signal_group(group_id: int, signal_number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group_id, signal_number)

    def _group_exists(group_id: int) -> bool:
        try:
            os.killpg(group_id, 0)
        except OSError:
            return False
        return True

    def _run_guard(marker_name: str) -> None:
        """Track process groups from stdin, and kill those that remain at EOF.

        Each line is the id of a group that has started or, if negative, ended. 0 means that one failed to
        start, and _CLEAN_EXIT that the parent is closing normally.
        """
        groups: set[int] = set()
        number = 0
        for number in map(int, sys.stdin):
            (groups.add if number > 0 else groups.discard)(abs(number))
            # The id of a group that has exited may be reused by an unrelated process.
            groups = set(filter(_group_exists, groups))
        for group in groups:
            _signal_group(group, signal.SIGTERM)
        if marker_name and number != _CLEAN_EXIT:
            kill_marked_processes(marker_name)
        time.sleep(_GUARD_GRACE_SECONDS if groups else 0)
        for group in groups:
            _signal_group(group, signal.SIGKILL)

    if __name__ == "__main__":
        _run_guard(sys.argv[1])
