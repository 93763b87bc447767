"""Reads the output of `gh issue list --json`, with any choice of fields that includes number and title."""

import re

import msgspec

from covey.taskfile.document import Document
from covey.taskfile.fields import lookup_field
from covey.taskfile.models import Row, TaskFile
from covey.taskfile.readers import tracker

_ISSUE_URL = re.compile(r"/([^/]+/[^/]+)/issues/\d+$")
_PRIORITY_LABEL = re.compile(
    r"\W*(?:p\d\b|pri(?:o|ority)?\b|\w+\W+priority|(?:urgent|critical)$)", re.IGNORECASE
)


class _Name(msgspec.Struct):
    """A label, a user, a milestone or an issue type."""

    name: str | None = None
    login: str = ""
    title: str = ""


class _Reference(msgspec.Struct):
    number: int
    url: str = ""
    state: str = ""


class _References(msgspec.Struct):
    nodes: list[_Reference] = []


class _Issue(msgspec.Struct, rename="camel"):
    number: int
    title: str
    body: str = ""
    state: str = ""
    closed: bool = False
    closed_at: str = ""
    url: str = ""
    labels: list[_Name | str] = []
    assignees: list[_Name | str] = []
    milestone: _Name | str = ""
    issue_type: _Name | str = ""
    parent: _Reference | None = None
    sub_issues: _References = msgspec.field(default_factory=_References)
    blocked_by: _References = msgspec.field(default_factory=_References)
    blocking: _References = msgspec.field(default_factory=_References)


def is_github(document: Document) -> bool:
    if not document.first_objects:
        return False
    value = document.first_objects[0]
    own_keys = {"id", "title", "body", "state", "blockedBy", "assignee"}
    has_other_fields = any(lookup_field(key) for key in value.keys() - own_keys)
    return (
        str(value.get("number")).removesuffix(".0").isdigit()
        and ("title" in value or "/issues/" in str(value.get("url")))
        and not has_other_fields
    )


def read_github(document: Document, file: TaskFile) -> None:
    file.id_kind = "project"
    blockers: dict[str, list[str]] = {}
    parent_ids: dict[str, str] = {}
    for line, value in document.iter_objects(file):
        if "title" not in value:
            file.errors.append((line, "an issue has no title. Add title and body to `gh issue list --json`."))
            continue
        if not (issue := tracker.convert_object(file, line, value, _Issue)):
            continue
        if "pull_request" in value:
            file.add_notice("Left out pull requests", str(issue.number))
            continue
        tracker.report_unread_keys(file, value, _Issue)
        file.scope = file.scope or _get_repository(issue.url)
        file.rows.append(row := _build_row(file, line, issue))
        row.after = blockers.setdefault(row.id, [])
        row.after += [_make_id(file, each) for each in issue.blocked_by.nodes if each.state != "CLOSED"]
        for reference in issue.blocking.nodes:
            blockers.setdefault(_make_id(file, reference), []).append(row.id)
        parent_ids |= {_make_id(file, reference): row.id for reference in issue.sub_issues.nodes}
    for row in file.rows:
        row.parent_id = row.parent_id or parent_ids.get(row.id, "")


def _build_row(file: TaskFile, line: int, issue: _Issue) -> Row:
    row = Row(line=line, id=_make_id(file, issue), title=issue.title)
    row.detail = issue.body.replace("\r\n", "\n").strip()
    # Go writes the time of an issue that was never closed as year 1.
    has_close_time = issue.closed_at[:4] not in ("", "0001")
    row.is_done = issue.state.upper() != "OPEN" if issue.state else issue.closed or has_close_time
    row.parent_id = _make_id(file, issue.parent) if issue.parent else ""
    labels = list(map(_get_name, issue.labels))
    priorities = (tracker.lookup_priority(label) for label in labels if _PRIORITY_LABEL.match(label))
    row.priority = max(filter(None, priorities), default=None)
    row.annotations = {
        "Type": _get_name(issue.issue_type),
        "Assignee": ", ".join(map(_get_name, issue.assignees)),
        "Milestone": _get_name(issue.milestone),
        "Labels": ", ".join(labels),
        "URL": issue.url,
    }
    return row


def _make_id(file: TaskFile, issue: _Issue | _Reference) -> str:
    """Return `gh-12` for issue 12 of the file's repository, and `owner-name-12` for one of another."""
    repository = _get_repository(issue.url)
    is_local = not file.scope or repository in ("", file.scope)
    return f"{'gh' if is_local else repository.replace('/', '-')}-{issue.number}"


def _get_repository(url: str) -> str:
    return match[1] if (match := _ISSUE_URL.search(url)) else ""


def _get_name(value: _Name | str) -> str:
    return value if isinstance(value, str) else value.login or value.name or value.title
