"""The standard streams of this process."""

import io
import os
import sys
import time

_POLL_SECONDS = 0.1


def configure_standard_streams() -> None:
    """Use UTF-8 on pipes and files, where Windows defaults to a legacy code page that loses characters.

    A terminal keeps its own encoding, and so does every stream if $PYTHONIOENCODING names one.
    """
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            keeps_encoding = stream.isatty() or os.environ.get("PYTHONIOENCODING")
            stream.reconfigure(encoding=stream.encoding if keeps_encoding else "utf-8", errors="replace")


def writes_utf8() -> bool:
    """Return whether stdout and stderr both exist and, once configured, use UTF-8."""
    return all(stream and stream.encoding == "utf-8" for stream in (sys.stdout, sys.stderr))


def get_terminal_columns() -> int:
    """Return 0 unless stdout is a terminal whose size is known."""
    return size.columns if (size := get_terminal_size()) else 0


def get_terminal_size() -> os.terminal_size | None:
    """Return None unless stdout is a terminal whose size is known."""
    try:
        size = os.get_terminal_size(sys.stdout.fileno())
    except OSError, ValueError, AttributeError:
        return None
    return size if size.columns and size.lines else None


def wait_for_pipe_close(descriptor: int) -> None:
    """Block until the pipe `descriptor`, to which nothing is written, has been closed by its writer."""
    # On Windows, a pending read of stdin blocks any thread that loads a library such as numpy's.
    os.set_blocking(descriptor, sys.platform != "win32")
    while True:
        try:
            os.read(descriptor, 1)
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
        else:
            return
