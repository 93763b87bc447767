"""Erases the text of deleted tasks from the audit archive."""

import os
import re
from collections.abc import Collection

from covey.node.report.markdown import format_code

_HEADING_PREFIX = b"### ["
_TEXT_FIELD = re.compile(rb"- \*\*(Title|Detail|Paths):\*\* ")


def erase_task_text(archive_path: str, task_ids: Collection[str]) -> None:
    """Rewrite the archive without the fields that quote one of `task_ids`. It holds one line in memory."""
    task_lines = {f"- **Task:** {format_code(task_id)}\n".encode() for task_id in task_ids}
    # The name is fixed, so that the next attempt overwrites a copy that a crash left.
    temporary_path = archive_path + ".tmp"
    with open(archive_path, "rb") as source, open(temporary_path, "wb", opener=_open_private) as target:
        is_deleted_entry = False
        for line in source:
            is_deleted_entry = line in task_lines or (
                is_deleted_entry and not line.startswith(_HEADING_PREFIX)
            )
            if not (is_deleted_entry and _TEXT_FIELD.match(line)):
                target.write(line)
        target.flush()
        os.fsync(target.fileno())
    os.replace(temporary_path, archive_path)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
