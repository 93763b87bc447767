"""File permission checks."""

import os
import sys


def is_readable_by_others(path: str) -> bool:
    """Return whether the group or others can read `path`. Always False on Windows, where mode bits do not
    reflect ACLs.
    """
    return sys.platform != "win32" and os.path.isfile(path) and bool(os.stat(path).st_mode & 0o044)
