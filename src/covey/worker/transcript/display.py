"""Prepares a transcript's text for a terminal or a page."""

import difflib
import re

from covey.worker.drivers.events import FileEdit

_COLOR_SEQUENCE = re.compile(r"\x1b\[[0-9;]*[mK]")
_WORKTREE_PREFIX = re.compile(r"\A.*?[/\\]worktrees[/\\][^/\\]+[/\\]job-[0-9]+[/\\]")
_MAX_DIFFED_LINES = 2000
"""difflib takes quadratic time or worse."""


def normalize_output(text: str) -> str:
    """Test runners colour their output, and progress bars return to the start of the line."""
    return _COLOR_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")


def shorten_path(path: str) -> str:
    """Return `path` relative to the job's worktree, if it is in one."""
    return _WORKTREE_PREFIX.sub("", path)


def list_edit_lines(edit: FileEdit) -> list[str]:
    """Return the lines of a diff of `edit`, each starting with " ", "+" or "-", and "..." between hunks."""
    texts = (normalize_output(text).removesuffix("\n") for text in (edit.old_text or "", edit.new_text))
    old_lines, new_lines = (text.split("\n") if text else [] for text in texts)
    if len(old_lines) + len(new_lines) > _MAX_DIFFED_LINES:
        return [*(f"-{line}" for line in old_lines), *(f"+{line}" for line in new_lines)]
    # The texts may be fragments, so the hunks' line numbers would be wrong.
    diff = list(difflib.unified_diff(old_lines, new_lines, lineterm=""))[3:]
    return ["..." if line.startswith("@@") else line for line in diff]
