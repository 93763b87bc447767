"""Reads the JSON Lines that beads exports, and the output of `bd list --json`."""

import time
from datetime import datetime

import msgspec

from covey.taskfile.document import Document
from covey.taskfile.fields import is_finished
from covey.taskfile.models import Row, TaskFile
from covey.taskfile.readers import tracker

_BLOCKING_TYPES = ("blocks", "waits-for", "conditional-blocks")
_INTERNAL_TYPES = ("message", "gate", "agent", "role", "rig", "event", "convoy", "slot")


class _Dependency(msgspec.Struct):
    depends_on_id: str = ""
    type: str = "blocks"
    id: str = ""
    """With `dependency_type`, the form that `bd show --json` prints."""
    dependency_type: str = ""


class _Issue(msgspec.Struct):
    id: str
    title: str
    description: str = ""
    design: str = ""
    acceptance_criteria: str = ""
    notes: str = ""
    status: str = "open"
    priority: int = 0
    """Some versions omit a zero, which is the highest priority."""
    issue_type: str = ""
    assignee: str = ""
    labels: list[str] = []
    external_ref: str = ""
    parent: str = ""
    dependencies: list[_Dependency] = []
    defer_until: str = ""
    ephemeral: bool = False
    pinned: bool = False
    is_template: bool = False


def is_beads(document: Document) -> bool:
    return any(
        str(value.get("_schema")).startswith("beads")
        or value.get("_type") in ("issue", "memory")
        or ({"id", "title", "issue_type"} <= value.keys() and not _has_covey_fields(value))
        or "'depends_on_id':" in repr(value.get("dependencies"))
        for value in document.first_objects
    )


def read_beads(document: Document, file: TaskFile) -> None:
    file.id_kind = "global"
    # After a git merge an issue can appear twice, and beads keeps the last.
    rows: dict[str, Row] = {}
    for line, value in document.iter_objects(file):
        if "_schema" in value or value.get("_type", "issue") != "issue":
            if "_type" in value:
                file.add_notice("Left out records that are not issues", f"line {line}")
        elif issue := tracker.convert_object(file, line, value, _Issue):
            rows[issue.id] = row = _build_row(file, line, issue)
            if not row.is_done:
                tracker.report_unread_keys(file, value, _Issue)
    file.rows += rows.values()


def _has_covey_fields(value: dict[str, object]) -> bool:
    return tracker.has_covey_keys(value) or value.get("priority", 0) not in range(5)


def _build_row(file: TaskFile, line: int, issue: _Issue) -> Row:
    row = Row(line=line, id=issue.id, title=issue.title, parent_id=issue.parent)
    sections = {
        "Design": issue.design,
        "Acceptance criteria": issue.acceptance_criteria,
        "Notes": issue.notes,
    }
    row.detail = tracker.join_sections(issue.description, sections)
    row.annotations = {
        "Type": issue.issue_type,
        "Assignee": issue.assignee,
        "Labels": ", ".join(issue.labels),
    }
    row.annotations |= {"Reference": issue.external_ref, "Deferred until": issue.defer_until}
    is_done = issue.status in ("closed", "tombstone") or bool(is_finished(issue.status) and issue.status)
    tracker.set_status(file, row, issue.status, is_done=is_done)
    row.is_paused |= _is_in_future(issue.defer_until)
    if issue.priority in range(len(tracker.PRIORITY_BY_RANK)):
        row.priority = tracker.PRIORITY_BY_RANK[issue.priority]
    elif not is_done:
        file.errors.append((line, f"priority is {issue.priority}, and beads has 0 to 4."))
    is_internal = issue.ephemeral or issue.pinned or issue.is_template or issue.status == "pinned"
    if not is_done and (is_internal or issue.issue_type in _INTERNAL_TYPES):
        file.leave_out_row(row, "pinned, ephemeral, template and internal issues")
    row.after = []
    for dependency in issue.dependencies:
        kind, target_id = (
            dependency.dependency_type or dependency.type,
            dependency.depends_on_id or dependency.id,
        )
        if kind == "parent-child":
            row.parent_id = target_id
        elif kind in _BLOCKING_TYPES:
            row.after.append(target_id)
            # It should run only if its dependency fails, which Covey cannot express.
            row.is_paused |= kind == "conditional-blocks"
        elif not row.is_done:
            file.add_notice("Left out links that do not block", kind)
    return row


def _is_in_future(timestamp: str) -> bool:
    try:
        return datetime.fromisoformat(timestamp).timestamp() > time.time()
    except ValueError, OverflowError, OSError:
        return False
