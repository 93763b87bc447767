"""The limit on a process's open files and sockets."""

import contextlib
import sys

_TARGET_OPEN_FILE_LIMIT = 65_536


def raise_open_file_limit() -> None:
    """Raise the soft limit, which is usually 1,024 on Linux and 256 on macOS. Windows has no such limit."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        target_limit = (
            _TARGET_OPEN_FILE_LIMIT
            if hard_limit == resource.RLIM_INFINITY
            else min(hard_limit, _TARGET_OPEN_FILE_LIMIT)
        )
        if 0 <= soft_limit < target_limit:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (target_limit, hard_limit))
