"""Reads Linear's CSV export of a workspace or a view."""

import re

from covey.taskfile.document import Document
from covey.taskfile.fields import is_finished, split_items
from covey.taskfile.models import Row, TaskFile
from covey.taskfile.readers import tracker

_SIGNATURE_KEYS = {"cyclenumber", "cyclename", "parentissue", "triaged", "slastatus"}
_SIGNATURE_VALUES = {"triage", "no priority"}
_ANNOTATION_KEYS = {"Assignee": "assignee", "Project": "project", "Milestone": "projectmilestone"}
_ANNOTATION_KEYS |= {"Cycle": "cyclename", "Labels": "labels", "Due": "duedate"}
_PRIORITY_BY_NUMBER = {"0": "No priority", "1": "Urgent", "2": "High", "3": "Medium", "4": "Low"}
# Linear prefixes a quote to text that a spreadsheet would evaluate as a formula.
_FORMULA_ESCAPE = re.compile(r"^'(?=[-+=@>∑√∏<])")


def is_linear(document: Document) -> bool:
    table = document.table
    if not table or not {"id", "title"} <= set(table.keys) or tracker.has_covey_keys(table.keys):
        return False
    return not _SIGNATURE_KEYS.isdisjoint(table.keys) or any(
        tracker.ISSUE_KEY.fullmatch(record.get_value("id"))
        and not _SIGNATURE_VALUES.isdisjoint(map(str.casefold, record.list_values("status", "priority")))
        for record in tracker.iter_records(table, TaskFile(""))
    )


def read_linear(document: Document, file: TaskFile) -> None:
    file.id_kind = "global"
    has_completion_times = bool(document.table and "completed" in document.table.keys)
    blockers: dict[str, list[str]] = {}
    for record in tracker.iter_records(document.table, file):
        row = Row(line=record.line, id=record.get_value("id"), parent_id=record.get_value("parentissue"))
        row.title = _FORMULA_ESCAPE.sub("", record.get_value("title"))
        row.detail = _FORMULA_ESCAPE.sub("", record.get_value("description"))
        row.annotations = {name: record.get_value(key) for name, key in _ANNOTATION_KEYS.items()}
        status, priority = record.get_value("status"), record.get_value("priority")
        has_end_time = bool(record.get_value("completed", "canceled"))
        is_done = is_finished(status) if status else None
        if is_done is None and has_completion_times:
            is_done = has_end_time
        tracker.set_status(file, row, status, is_done=is_done)
        if record.get_value("archived") and not row.is_done:
            file.leave_out_row(row, "archived issues")
        tracker.set_priority(file, row, _PRIORITY_BY_NUMBER.get(priority, priority))
        row.after = blockers.setdefault(row.id, [])
        row.after += split_items(record.get_value("blockedby"))
        for blocked_id in split_items(record.get_value("blocks")):
            blockers.setdefault(blocked_id, []).append(row.id)
        file.rows.append(row)
