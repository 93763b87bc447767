"""What the exports of issue trackers have in common: statuses, priorities, sections and CSV records."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from covey.taskfile.csv_table import Table
from covey.taskfile.fields import (
    EMPTY_VALUES,
    PRIORITY_WORDS,
    is_finished,
    lookup_field,
    normalize_column_name,
)
from covey.taskfile.models import Row, TaskFile

PRIORITY_BY_RANK = (9, 7, 5, 3, 1)
"""The priorities of P0 to P4."""
ISSUE_KEY = re.compile(r"[A-Za-z][A-Za-z0-9_]*-\d+")

_PRIORITIES = PRIORITY_WORDS | {"blocker": 9, "major": 7, "minor": 3, "trivial": 1}
_PRIORITIES |= {f"p{rank}": priority for rank, priority in enumerate(PRIORITY_BY_RANK)}
_PAUSED_STATUSES = ("deferred", "onhold", "paused", "postponed", "draft", "icebox", "someday")
_UNFINISHED_STATUS = re.compile(
    r"review|triage|test|qa\b|progress|waiting|ready|develop|hooked", re.IGNORECASE
)
_COVEY_ONLY_KEYS = {"after", "deps", "needs", "capabilities", "files", "paths", "reserve", "detail", "prompt"}


def has_covey_keys(names: Iterable[str]) -> bool:
    """Return whether any of `names` is a field that only Covey's own formats have."""
    return not _COVEY_ONLY_KEYS.isdisjoint(map(normalize_column_name, names))


def set_status(file: TaskFile, row: Row, status: str, *, is_done: bool | None = None) -> None:
    """Set the `status` of `row`. `is_done` is the tool's own completion flag, if it exports one."""
    row.status, row.is_paused = status, normalize_column_name(status) in _PAUSED_STATUSES
    if is_done is None and (is_done := is_finished(status)) is None:
        is_done = False
        if not (row.is_paused or _UNFINISHED_STATUS.search(status)):
            message = f'status is "{status[:40]}", which may or may not be finished. Use open or done.'
            file.errors.append((row.line, message))
    row.is_done = is_done


def lookup_priority(name: str) -> int | None:
    """Return the priority that a tracker calls `name`, such as `High`, `P1` or `2 - Major`."""
    words = re.findall(r"[a-z][a-z0-9]*", name.casefold())
    return next((_PRIORITIES[word] for word in words if word in _PRIORITIES), None)


def set_priority(file: TaskFile, row: Row, name: str) -> None:
    row.priority = lookup_priority(name)
    if row.priority is None and name.casefold() not in (*EMPTY_VALUES, "no priority", "undefined"):
        row.annotations["Priority"] = name
        if not row.is_done:
            file.add_notice("Unknown priorities, for which the default is used", name)


def join_sections(description: str | None, sections: Mapping[str, str | None]) -> str:
    """Return `description`, followed by each of `sections` that has text, under its name."""
    parts = [f"## {name}\n\n{text.strip()}" for name, text in sections.items() if text and text.strip()]
    return "\n\n".join([(description or "").strip(), *parts]).strip()


def convert_object[Model](file: TaskFile, line: int, value: Any, model: type[Model]) -> Model | None:
    """Return `value` as `model`, in which a null is the same as an absent key, or record an error."""
    try:
        is_object = isinstance(value, dict)
        fields = {key: item for key, item in value.items() if item is not None} if is_object else value
        return msgspec.convert(fields, model, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        file.errors.append((line, f"{error}."))
        return None


def report_unread_keys(file: TaskFile, value: Mapping[str, Any], model: type[msgspec.Struct]) -> None:
    unread_keys = (key for key, item in value.items() if item and key not in model.__struct_encode_fields__)
    file.ignored_columns |= dict.fromkeys(unread_keys)


class Record:
    """One row of a CSV export, in which a column may repeat. It tracks which columns are read."""

    def __init__(self, line: int, keys: list[str], cells: list[str]) -> None:
        self.line = line
        self.read_keys: set[str] = set()
        self.values: dict[str, list[str]] = {}
        for key, cell in zip(keys, cells, strict=False):
            if cell:
                self.values.setdefault(key, []).append(cell)

    def list_values(self, *keys: str) -> list[str]:
        self.read_keys.update(keys)
        return [value for key in keys for value in self.values.get(key, ())]

    def get_value(self, *keys: str) -> str:
        """Return the first value in any of the columns `keys`, or an empty string."""
        return next(iter(self.list_values(*keys)), "")


def iter_records(table: Table | None, file: TaskFile) -> Iterator[Record]:
    """Yield each row of `table`, then report the columns with values that were not read."""
    if not table:
        return
    unread_keys: set[str] = set()
    for line, cells in table.iter_rows(file.errors):
        yield (record := Record(line, table.keys, cells))
        unread_keys |= record.values.keys() - record.read_keys
    names = (name for name, key in zip(table.header, table.keys, strict=True) if name and key in unread_keys)
    file.ignored_columns |= dict.fromkeys(sorted(names, key=lambda name: lookup_field(name) is None))
