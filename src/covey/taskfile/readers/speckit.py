"""Reads spec-kit's `tasks.md`: phases in order, in which consecutive `[P]` tasks run in parallel."""

import itertools
import re

from covey.taskfile.checklist import Item, Section
from covey.taskfile.document import Document
from covey.taskfile.models import Row, TaskFile
from covey.taskfile.readers import spec_plan

_ID_PATTERN = r"T\d{3,}[a-zA-Z]?(?:\.\d+)?"
_MARKER = r"\[[^\]]{1,24}\](?!\()"
_TASK_TEXT = re.compile(
    rf"(?P<before>(?:\[P\]\s*)?)(?P<bold>\*\*)?\[?(?P<id>{_ID_PATTERN}|TXXX)\b\]?(?P<after>(?:[\s:*]*{_MARKER})*)"
    r"(?:[\s:.]|\*\*(?=[\s:])|[-–—]\s)*(?P<title>.*)"
)
_PHASE_FIELD = re.compile(r"\*\*(Purpose|Goal|Independent Test|Checkpoint)\b[^*]*\*\*:?\s*(.+)")
_DONE_HEADING = re.compile(r"\[[xX]\]|✅")


def is_speckit(document: Document) -> bool:
    items = _list_task_items(document)
    heading_lines = {item.line for item in items}
    top_count = sum(
        not item.parent and item.section.line not in heading_lines for item in document.checklist.items
    )
    has_signature = len(items) * 2 > top_count or spec_plan.is_under(document, "specs")
    return bool(items and has_signature) and not spec_plan.has_covey_fields(document)


def read_speckit(document: Document, file: TaskFile) -> None:
    items = _list_task_items(document)
    rows = spec_plan.add_rows(document, file, items, _parse_text)
    phase_fields = {section: _read_phase_fields(section) for section in {item.section for item in items}}
    for item, row in rows.items():
        row.files = spec_plan.find_paths(row.title) or row.files
        row.annotations["Markers"] = " ".join(_list_markers(item))
        row.annotations |= phase_fields[item.section]
        spec_plan.order_sequentially(row.subtasks)
    _keep_unnumbered_items(document, file, rows)
    spec_plan.read_dependencies(file, _ID_PATTERN)
    top_items = (item for item in items if item.parent not in rows)
    stages = itertools.groupby(top_items, lambda item: item.section if "[P]" in _list_markers(item) else item)
    spec_plan.order_stages([rows[item] for item in stage] for _, stage in stages)


def _list_task_items(document: Document) -> list[Item]:
    checklist = document.checklist
    items = [item for item in checklist.items if _TASK_TEXT.match(item.text)]
    sections = [section for section in checklist.sections if _TASK_TEXT.match(section.title)]
    return items if len(items) >= len(sections) else [_convert_heading(section) for section in sections]


def _convert_heading(section: Section) -> Item:
    """Return the item for a task that is written as a heading, as early versions of spec-kit allowed."""
    status_lines = (line for line in section.lines if line.lstrip("*- ").startswith("Status"))
    is_done = any(map(_DONE_HEADING.search, [section.title, *status_lines]))
    return Item(
        line=section.line,
        indent=0,
        mark="x" * is_done,
        has_asterisk=False,
        text=section.title,
        section=section.parent or section,
        parent=None,
        lines=section.lines,
    )


def _parse_text(item: Item) -> tuple[str, str]:
    match = _match_task_text(item)
    title = match["title"]
    return match["id"], title.replace("**", "", 1) if title.count("**") % 2 and match["bold"] else title


def _list_markers(item: Item) -> list[str]:
    match = _match_task_text(item)
    return re.findall(_MARKER, match["before"] + match["after"])


def _match_task_text(item: Item) -> re.Match[str]:
    match = _TASK_TEXT.match(item.text)
    assert match
    return match


def _read_phase_fields(section: Section) -> dict[str, str]:
    matches = (_PHASE_FIELD.match(line) for outer in section.list_path() for line in outer.lines)
    return {f"Phase {match[1].lower()}": match[2].strip() for match in matches if match}


def _keep_unnumbered_items(document: Document, file: TaskFile, rows: dict[Item, Row]) -> None:
    """Append each checkbox without an id to the task that encloses it, as an acceptance criterion."""
    rows_by_line = {row.line: row for row in rows.values()}
    for item in document.checklist.items:
        if item in rows:
            continue
        parent = item.parent
        while parent and parent not in rows:
            parent = parent.parent
        if row := rows[parent] if parent else rows_by_line.get(item.section.line):
            row.detail = "\n".join([row.detail, f"- [{item.mark or ' '}] {item.text}", *item.lines]).strip()
        elif not item.is_done:
            file.add_notice("Left out checkboxes that have no task id", f"line {item.line}")
