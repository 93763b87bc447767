"""Reads Jira's CSV export, with all fields or the current ones."""

import re

from covey.taskfile.csv_table import find_table
from covey.taskfile.document import Document
from covey.taskfile.fields import is_finished, lookup_field
from covey.taskfile.models import Row, TaskFile
from covey.taskfile.readers import tracker
from covey.taskfile.readers.jira_locales import COLUMN_KEYS, translate_value

_PARENT_KEYS = ("parentkey", "parent", "parentid", "customfieldepiclink", "epiclink", "customfieldparentlink")
_ANNOTATION_KEYS = {"Type": "issuetype", "Assignee": "assignee", "Sprint": "sprint", "Labels": "labels"}
_ANNOTATION_KEYS |= {"Components": "components", "Due": "duedate"}


def is_jira(document: Document) -> bool:
    table = find_table(document.text, COLUMN_KEYS)
    keys = table.keys if table else []
    has_own_columns = tracker.has_covey_keys(keys) or "after" in map(lookup_field, keys)
    return "summary" in keys and "issuekey" in keys and not has_own_columns


def read_jira(document: Document, file: TaskFile) -> None:
    file.id_kind = "global"
    table = find_table(document.text, COLUMN_KEYS)
    keys = table.keys if table else []
    criteria_keys = [key for key in dict.fromkeys(keys) if "acceptancecriteria" in key]
    issue_keys_by_number: dict[str, str] = {}
    blockers: dict[str, list[str]] = {}
    for record in tracker.iter_records(table, file):
        row = Row(line=record.line, id=record.get_value("issuekey", "key"), title=record.get_value("summary"))
        sections = {
            "Acceptance criteria": "\n".join(record.list_values(*criteria_keys)),
            "Environment": record.get_value("environment"),
        }
        row.detail = tracker.join_sections(record.get_value("description"), sections)
        row.parent_id = _trim_number(record.get_value(*_PARENT_KEYS))
        row.annotations = {name: ", ".join(record.list_values(key)) for name, key in _ANNOTATION_KEYS.items()}
        tracker.set_status(
            file, row, translate_value(record.get_value("status")), is_done=_is_resolved(record, keys)
        )
        tracker.set_priority(file, row, record.get_value("priority"))
        # The inward description of the link type Blocks is "is blocked by".
        blockers.setdefault(row.id, []).extend(record.list_values("inwardissuelinkblocks"))
        for blocked_key in record.list_values("outwardissuelinkblocks"):
            blockers.setdefault(blocked_key, []).append(row.id)
        if number := _trim_number(record.get_value("issueid")):
            issue_keys_by_number[number] = row.id
        file.rows.append(row)
    for row in file.rows:
        row.after, row.parent_id = blockers[row.id], issue_keys_by_number.get(row.parent_id, row.parent_id)


def _trim_number(text: str) -> str:
    """Remove the fraction that a spreadsheet or a data frame appends to a whole number."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def _is_resolved(record: tracker.Record, keys: list[str]) -> bool | None:
    """Return whether the columns that every workflow shares say that `record` is finished, or None."""
    category, status, resolution = (
        translate_value(record.get_value(key)) for key in ("statuscategory", "status", "resolution")
    )
    if (is_done := is_finished(category)) is not None and category:
        return is_done
    # A workflow can close an issue without a resolution, and reopen one without clearing it.
    if (is_done := is_finished(status)) is not None and status:
        return is_done
    return resolution.casefold() not in ("", "unresolved") if "resolution" in keys else None
