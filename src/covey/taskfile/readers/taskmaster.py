"""Reads Task Master's `tasks.json`, with or without tags."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from covey.errors import CoveyError
from covey.taskfile.document import Document
from covey.taskfile.fields import convert_to_text, is_finished
from covey.taskfile.models import Row, TaskFile, format_names
from covey.taskfile.readers import spec_plan, tracker

_DEFAULT_TAG = "master"


class _Task(msgspec.Struct, rename="camel"):
    id: int | float | str
    title: str
    description: str = ""
    details: str = ""
    test_strategy: str = ""
    acceptance_criteria: str | list[str] = ""
    status: str = "pending"
    priority: str = ""
    dependencies: list[int | float | str] = []
    subtasks: list[Any] = []


def is_taskmaster(document: Document) -> bool:
    return len(document.first_objects) == 1 and bool(_list_tags(document.first_objects[0]))


def read_taskmaster(document: Document, file: TaskFile) -> None:
    roots = [value for _, value in document.iter_objects(file)]
    if not (tags := _list_tags(roots[0]) if roots else {}):
        return
    tag = _select_tag(document, file, list(tags))
    is_named = document.path is not None and document.path.name == "tasks.json"
    file.id_kind, file.scope = "position", tag if is_named else spec_plan.make_unnamed_scope(document)
    lines = _map_lines(document.text, roots[0])
    for name, values in tags.items():
        if name != tag and values:
            file.add_notice(f'Read the tag "{tag}", and left out these, which --tag selects', name)
    for value in tags[tag]:
        _add_task(file, value, None, lines)
    known_ids = {row.id for row in file.rows}
    for row in file.rows:
        row.after = [_resolve_dependency(name, row, known_ids) for name in row.after]


def _list_tags(root: dict[str, Any]) -> dict[str, list[Any]]:
    if "title" in root and not isinstance(root["title"], dict):
        return {}
    candidates = {_DEFAULT_TAG: root} | {name: tag for name, tag in root.items() if isinstance(tag, dict)}
    return {name: tag["tasks"] for name, tag in candidates.items() if isinstance(tag.get("tasks"), list)}


def _select_tag(document: Document, file: TaskFile, names: list[str]) -> str:
    current_tag = None
    if document.path:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            current_tag = json.loads((document.path.parent.parent / "state.json").read_bytes()).get(
                "currentTag"
            )
    candidates = [document.tag] if document.tag else [current_tag, _DEFAULT_TAG, *names * (len(names) == 1)]
    if tag := next((name for name in candidates if name in names), None):
        return tag
    raise CoveyError(
        f'{file.name} has no tag "{document.tag or _DEFAULT_TAG}".',
        code="unknown_tag",
        hint=f"Add --tag with one of: {format_names(names)}.",
        details={"tags": names},
    )


def _add_task(file: TaskFile, value: Any, parent: Row | None, lines: dict[int, int]) -> None:
    line = lines.get(id(value), parent.line if parent else 1)
    if not (task := tracker.convert_object(file, line, value, _Task)):
        return
    row = Row(line=line, id=convert_to_text("id", task.id), title=task.title)
    row.after = [convert_to_text("dependencies", name) for name in task.dependencies]
    criteria = task.acceptance_criteria
    sections = {
        "Details": task.details,
        "Acceptance criteria": criteria if isinstance(criteria, str) else "\n".join(criteria),
        "Test strategy": task.test_strategy,
    }
    row.detail = tracker.join_sections(task.description, sections)
    if parent:
        row.id, row.parent_id = f"{parent.id}.{row.id.removeprefix(f'{parent.id}.')}", parent.id
        parent.subtasks.append(row)
    # Task Master never offers the subtasks of a finished task, whatever their status.
    is_under_finished = bool(parent and parent.is_done)
    if is_under_finished and not is_finished(task.status):
        file.leave_out_row(row, "unfinished subtasks of finished tasks")
    tracker.set_status(file, row, task.status, is_done=is_under_finished or None)
    tracker.set_priority(file, row, task.priority)
    if not row.is_done:
        tracker.report_unread_keys(file, value, _Task)
    file.rows.append(row)
    for subtask in task.subtasks:
        _add_task(file, subtask, row, lines)


def _resolve_dependency(name: str, row: Row, known_ids: set[str]) -> str:
    """In a subtask, a plain number means a sibling. If there is none, it means a top-level task."""
    sibling_id = f"{row.parent_id}.{name}"
    return sibling_id if row.parent_id and "." not in name and sibling_id in known_ids else name


def _map_lines(text: str, root: dict[str, Any]) -> dict[int, int]:
    """Return the line on which each object under `root` opens, by the object's identity."""
    lines: dict[int, int] = {}
    line, offset = 1, 0
    braces = (match for match in re.finditer(r'"[^"\\]*(?:\\.[^"\\]*)*"|\{', text) if match[0] == "{")
    for value, brace in zip(_iter_objects(root), braces, strict=False):
        line, offset = line + text.count("\n", offset, brace.start()), brace.start()
        lines[id(value)] = line
    return lines


def _iter_objects(root: object) -> Iterator[object]:
    stack = [root]
    while stack:
        if isinstance(value := stack.pop(), dict):
            yield value
            stack += reversed(value.values())
        elif isinstance(value, list):
            stack += reversed(value)
