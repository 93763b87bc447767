"""Cuts a failed command's output down to the part that explains the failure."""

import re
from collections.abc import Iterable

from covey.protocol.delivery import MAX_LOG_LENGTH

_MAX_LINE_LENGTH = 240
_MIN_TAIL_LENGTH = 1_200
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\0-\x08\x0e-\x1f]")
# How pytest, unittest, mocha, node, jest, vitest, cargo, go and compilers begin to report a failure.
_FIRST_FAILURE = re.compile(
    r"^\W*(FAILURES|ERRORS|Traceback|FAIL\b|ERROR:|not ok|failing tests|\d+ failing|failures:)"
    r"|^error(\[\w+\])?:|panicked at|: error\b"
)


def extract_log_excerpt(output: str) -> str:
    """Return at most MAX_LOG_LENGTH characters of `output`, as a terminal would show them.

    That is its end, after the first failure if a report such as a coverage table has pushed that out.
    """
    raw_lines = _TERMINAL_CODES.sub("", output).strip().split("\n")
    lines = [_truncate_line(line.rstrip().rpartition("\r")[2]) for line in raw_lines]
    tail = _take_lines(reversed(lines), MAX_LOG_LENGTH)
    start = next((index for index, line in enumerate(lines) if _FIRST_FAILURE.search(line)), len(lines))
    if start >= len(lines) - len(tail):
        return "\n".join(reversed(tail))
    tail = _take_lines(reversed(lines), _MIN_TAIL_LENGTH)
    failure = _take_lines(lines[start : -len(tail)], MAX_LOG_LENGTH - _MIN_TAIL_LENGTH - 2)
    return "\n".join([*failure, "…", *reversed(tail)])


def _truncate_line(line: str) -> str:
    return line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}…"


def _take_lines(lines: Iterable[str], max_length: int) -> list[str]:
    taken = []
    for line in lines:
        if (max_length := max_length - len(line) - 1) < 0:
            break
        taken.append(line)
    return taken
