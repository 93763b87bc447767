"""The format-independent model of a task file."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from covey.errors import CoveyError
from covey.protocol.task_origin import TaskOrigin
from covey.taskfile.fields import (
    EMPTY_VALUES,
    FIELD_BY_ALIAS,
    convert_to_text,
    is_finished,
    lookup_field,
    normalize_column_name,
    parse_priority,
    split_items,
    suggest_field,
)

IdKind = Literal["global", "project", "position"]
"""How a tool's ids identify tasks: everywhere, within one project, or only until it renumbers the file."""

_MAX_DISPLAYED_ERRORS = 10
_MAX_DISPLAYED_NAMES = 8


class Row(msgspec.Struct, kw_only=True, eq=False):
    """One task of a file, with the line number at which it starts."""

    line: int
    title: str = ""
    detail: str = ""
    id: str = ""
    after: str | list[str] = ""
    """Ids or titles. Text is split only once the titles are known, since they may hold commas."""
    needs: list[str] = []
    priority: int | None = None
    files: list[str] = []
    assignee: str = ""
    is_done: bool = False
    subtasks: list[Row] = []
    """The items nested under it in a checklist."""
    parent_id: str = ""
    """The id of its parent, in a format that does not nest rows."""
    predecessors: list[Row] = []
    """The rows that precede it by position, by phase or by wave."""
    status: str = ""
    """The status as the tool names it."""
    is_paused: bool = False
    is_left_out: bool = False
    """Whether it counts as done although it is unfinished, because its tool does not offer it as work."""
    is_optional: bool = False
    """Whether its parent and later rows start without it."""
    annotations: dict[str, str] = {}
    """Fields that a task does not have, such as labels, which are appended to its detail."""
    origin: TaskOrigin | None = None

    def set_field(self, field: str, value: Any) -> None:
        """Parse `value` and assign it to `field`. Raise ValueError if it is invalid."""
        if value is None or (field == "assignee" and str(value).strip().casefold() in EMPTY_VALUES):
            return
        if field in ("after", "needs", "files"):
            items = (
                [convert_to_text(field, item) for item in value]
                if isinstance(value, list)
                else convert_to_text(field, value)
            )
            setattr(self, field, items if field == "after" else split_items(items))
        elif field == "priority":
            self.priority = parse_priority(convert_to_text(field, value))
        elif field == "status":
            text = str(value) if isinstance(value, bool) else convert_to_text(field, value)
            if (is_done := is_finished(text)) is None:
                raise ValueError(
                    f'status is "{text[:40]}", which may or may not be finished. Use open or done.'
                )
            self.is_done = is_done
        else:
            setattr(
                self,
                field,
                " ".join(convert_to_text(field, value).split())
                if field == "title"
                else convert_to_text(field, value),
            )


class TaskFile(msgspec.Struct):
    """The rows of one file, and its errors as (line number, message)."""

    name: str
    rows: list[Row] = []
    errors: list[tuple[int, str]] = []
    ignored_columns: dict[str, None] = {}
    """Columns or keys that mean nothing to a task."""
    format: str = ""
    """The name of its format, as `--format` spells it."""
    id_kind: IdKind | None = None
    """None for Covey's own formats, whose ids are task ids."""
    scope: str = ""
    """The feature, tag, project or repository within which its ids are unique."""
    notices: dict[str, list[str]] = {}
    """For each kind of omission or adjustment, the names of the items that it applies to."""
    paths_by_line: dict[int, str] = {}
    """In a directory with one file for each task, the file that each row's `line` stands for."""

    def add_notice(self, text: str, name: str) -> None:
        self.notices.setdefault(text, []).append(name)

    def leave_out_row(self, row: Row, reason: str) -> None:
        row.is_done = row.is_left_out = True
        self.add_notice(f"Left out {reason}", row.id)

    def list_warnings(self) -> list[str]:
        notices = {f"Ignored in {self.name}": list(self.ignored_columns), **self.notices}
        return [f"{text}: {format_names(names)}." for text, names in notices.items() if names]

    def map_columns(self, names: Iterable[str], line: int) -> list[str | None]:
        """Return the field for each column in `names`. Of two aliases of one field, the first in
        `_FIELD_ALIASES` wins.
        """
        names = list(names)
        fields: list[str | None] = [None] * len(names)
        ranks = {alias: rank for rank, alias in enumerate(FIELD_BY_ALIAS)}
        for index in sorted(
            range(len(names)), key=lambda index: ranks.get(normalize_column_name(names[index]), len(ranks))
        ):
            name, field = names[index].strip(), lookup_field(names[index])
            if field and field not in fields:
                fields[index] = field
            elif field and (
                field == "after"
                or normalize_column_name(name) == normalize_column_name(names[fields.index(field)])
            ):
                self.errors.append((line, f'"{name}" and "{names[fields.index(field)]}" are the same field.'))
            elif name and name not in self.ignored_columns:
                self.ignored_columns[name] = None
                if (suggestion := suggest_field(name)) and suggestion not in fields:
                    self.errors.append((line, f'"{name}" is not a field. Did you mean "{suggestion}"?'))
        return fields

    def add_row(self, line: int, values: Iterable[tuple[str | None, Any]]) -> None:
        self.rows.append(row := Row(line=line))
        for field, value in values:
            if field:
                self.set_row_field(row, field, value, line)

    def set_row_field(self, row: Row, field: str, value: Any, line: int) -> None:
        try:
            row.set_field(field, value)
        except ValueError as error:
            self.errors.append((line, str(error)))

    def raise_for_errors(self) -> None:
        if self.errors:
            errors = [
                {"location": self.paths_by_line.get(line, f"line {line}"), "message": message}
                for line, message in sorted(set(self.errors))
            ]
            lines = [f"{error['location']}: {error['message']}" for error in errors]
            hidden_count = len(lines) - _MAX_DISPLAYED_ERRORS
            lines[_MAX_DISPLAYED_ERRORS:] = [f"and {hidden_count:,} more"] * (hidden_count > 0)
            raise CoveyError(
                "\n  ".join([f"No task was added from {self.name}.", *lines]),
                code="invalid_task_file",
                details={"errors": errors},
            )


def format_names(names: list[str]) -> str:
    """Join the first of the distinct `names`, and count the rest."""
    names = list(dict.fromkeys(names))
    hidden_count = len(names) - _MAX_DISPLAYED_NAMES
    return ", ".join(names[:_MAX_DISPLAYED_NAMES]) + f" and {hidden_count:,} more" * (hidden_count > 0)
