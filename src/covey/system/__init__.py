"""Everything that differs between Linux, macOS and Windows. Imports little: the MCP proxy loads it."""

import os
import sys

# Importing `typing` would add a third to the MCP proxy's startup time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    import asyncio
    import subprocess
    from collections.abc import Callable
    from typing import IO

PROCESS_MARKER_PREFIX = "COVEY_PROCESS_"
"""Starts the name of the variable by which a worker finds the descendants of its commands."""
HAS_UNIX_SOCKETS = sys.platform != "win32"


def convert_uri_path(path: str) -> str:
    """Return `path` in this system's form. On Windows, Cursor gives the path of a URI, such as `/c:/src`."""
    return path[1:] if sys.platform == "win32" and path[:1] == "/" and path[2:3] == ":" else path


def is_process_running(pid: int) -> bool:
    if sys.platform == "win32":
        import ctypes

        kernel = ctypes.windll.kernel32
        synchronize, still_running = 0x100000, 0x102
        process = kernel.OpenProcess(synchronize, False, pid)
        running = bool(process) and kernel.WaitForSingleObject(process, 0) == still_running
        kernel.CloseHandle(process)
        return running
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def start_detached(command: list[str], cwd: str, output: IO[bytes]) -> subprocess.Popen[bytes]:
    """Start `command` so that it outlives this process, its terminal and its process group."""
    import subprocess

    def start_process(creation_flags: int = 0) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            cwd=cwd,
            env={
                name: value
                for name, value in os.environ.items()
                if not name.startswith(PROCESS_MARKER_PREFIX)
            },
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            creationflags=creation_flags,
        )

    if sys.platform != "win32":
        return start_process()
    flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    # Clients and terminals put their children in a job object that kills them when it closes.
    try:
        return start_process(flags | subprocess.CREATE_BREAKAWAY_FROM_JOB)
    # The job does not let a process leave it.
    except PermissionError:
        return start_process(flags)


def new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        import asyncio

        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def add_termination_handler(callback: Callable[[], None]) -> None:
    """Call `callback` on the running event loop on SIGINT or SIGTERM."""
    import asyncio
    import signal

    loop = asyncio.get_running_loop()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if sys.platform == "win32":
            signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(callback))
        else:
            loop.add_signal_handler(signal_number, callback)
