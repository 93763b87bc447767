"""Finds the program that started a `covey` process."""

import contextlib
import os
import re
from collections.abc import Collection

import psutil

from covey.system import PROCESS_MARKER_PREFIX

_SHELLS = frozenset(
    {"sh", "ash", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh", "nu", "cmd", "powershell", "pwsh"}
)
_MAX_COMPARED_WORDS = 2
_START_TIME_ERROR_SECONDS = 1
"""Linux gives a start time relative to the boot time, which it rounds down to a second."""


def find_client_pid(pid: int, subcommand: str) -> int | None:
    """Return the nearest ancestor of `pid` that is not a wrapper of `subcommand`, such as a shell, `uvx` or a
    launcher.
    """
    try:
        process = psutil.Process(pid)
        command_line = process.cmdline()
        arguments = command_line[command_line.index(subcommand) :] if subcommand in command_line else None
        while parent := process.parent():
            is_shell = parent.name().lower().removesuffix(".exe") in _SHELLS
            if not (is_shell or (arguments and parent.cmdline()[-len(arguments) :] == arguments)):
                return parent.pid
            process = parent
    except psutil.Error:
        pass
    return None


def is_started_by_worker(pid: int, worker_pids: Collection[int]) -> bool:
    """Return whether `pid` descends from one of `worker_pids`, or has the marker of a worker's process.

    The search ends at the calling process: a worker may have started the node, whose pages act for the user.
    """
    try:
        process = psutil.Process(pid)
        lineage = [each.pid for each in (process, *process.parents())]
        ancestors = lineage[1 : lineage.index(os.getpid())] if os.getpid() in lineage else lineage[1:]
        return any(ancestor in worker_pids for ancestor in ancestors) or any(
            name.startswith(PROCESS_MARKER_PREFIX) for name in process.environ()
        )
    except psutil.Error, OSError:
        return False


def has_started_command(pid: int, command: str, since: float) -> bool:
    """Return whether a descendant of `pid` that started after the Unix time `since` runs `command`.

    Clients wrap and quote a command in different ways, so only its words are compared.
    """
    words = re.findall(r"\w+", command)[:_MAX_COMPARED_WORDS]
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.create_time() >= since - _START_TIME_ERROR_SECONDS:
                    command_line = " ".join(process.cmdline())
                    if words and all(word in command_line for word in words):
                        return True
    return False
