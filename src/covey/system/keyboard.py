"""Reading key presses and lines from a terminal, with a timeout."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator


def wait_for_terminal_input(timeout_seconds: float) -> bool:
    """Return whether stdin, a terminal, has a whole line within `timeout_seconds`; on Windows, any key."""
    if sys.platform == "win32":
        import msvcrt

        deadline = time.monotonic() + timeout_seconds
        while not msvcrt.kbhit() and time.monotonic() < deadline:
            time.sleep(0.05)
        return bool(msvcrt.kbhit())
    import select

    return bool(select.select([sys.stdin], [], [], timeout_seconds)[0])


def discard_terminal_input() -> None:
    """Discard what has been typed at stdin, a terminal, and not yet read."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


@contextlib.contextmanager
def open_key_reader() -> Iterator[Callable[[float], str]]:
    """Yield a function that waits up to a timeout in seconds, and returns the keys pressed or an empty
    string.
    """
    if not (sys.stdin and sys.stdin.isatty()):
        yield lambda timeout_seconds: time.sleep(timeout_seconds) or ""  # type: ignore[func-returns-value]
    elif sys.platform == "win32":
        import msvcrt

        def read_keys(timeout_seconds: float) -> str:
            return msvcrt.getwch() if wait_for_terminal_input(timeout_seconds) else ""

        yield read_keys
    else:
        import termios
        import tty

        stdin_fd = sys.stdin.fileno()

        def read_keys(timeout_seconds: float) -> str:
            if not wait_for_terminal_input(timeout_seconds):
                return ""
            # Report a closed terminal as Ctrl-D.
            return os.read(stdin_fd, 64).decode(errors="ignore") or "\x04"

        original_attributes = termios.tcgetattr(stdin_fd)
        tty.setcbreak(stdin_fd)
        try:
            yield read_keys
        finally:
            termios.tcsetattr(stdin_fd, termios.TCSADRAIN, original_attributes)
