"""Classifies Markdown line by line, since hand-written lists are often not valid Markdown."""

import re

from covey.taskfile.models import TaskFile

BULLET = r"(?:[-*+•]|\d{1,9}[.)])"
BLOCK_START = re.compile(rf"\s*(?:{BULLET}\s|[#>|]|[-=_*]{{3}})")
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")


def list_uncommented_lines(text: str, file: TaskFile) -> list[tuple[int, str, bool]]:
    """Return (line number, text, is in a code block) for each line outside HTML comments."""
    lines, fence, in_comment, opened_at = [], "", False, 0
    for line_number, line in enumerate(text.split("\n"), 1):
        fence_match = _FENCE.match(line)
        if fence or (fence_match and not in_comment):
            lines.append((line_number, line, True))
            if fence_match and not fence:
                fence, opened_at = fence_match[1], line_number
            elif fence_match and fence_match[1].startswith(fence) and line.strip() == fence_match[1]:
                fence = ""
        elif in_comment or line.lstrip().startswith("<!--"):
            opened_at, in_comment = opened_at if in_comment else line_number, "-->" not in line
        else:
            lines.append((line_number, line, False))
    if fence or in_comment:
        block_type = "code block" if fence else "comment"
        file.errors.append(
            (opened_at, f"this {block_type} is never closed, so it would hide the tasks below.")
        )
    return lines


def measure_indent(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs(4))
