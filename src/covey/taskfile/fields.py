"""Parses the names and values of a task's fields."""

import contextlib
import functools
import re
from typing import Any

from covey.protocol.canonical_json import count_utf16_units, truncate_utf16

_MAX_TITLE_LENGTH = 200
EMPTY_VALUES = ("", "-", "–", "—", "none", "n/a")
"""Placeholders that mean an empty cell."""

_FIELD_ALIASES = {
    "title": "title, task, task title, task name, name, summary, subject, todo, item",
    "detail": "detail, details, description, body, notes, note, prompt",
    "id": "id, task id, key, issue key",
    "after": "after, deps, dep, depends, depends on, dependency, dependencies, blocked by, predecessors",
    "needs": "needs, capabilities, capability",
    "priority": "priority, pri, prio",
    "files": "files, file, reserve, paths",
    "assignee": "assignee, for, assigned to",
    "status": "status, state, done, completed",
}
FIELD_BY_ALIAS = {
    word.replace(" ", ""): field for field, words in _FIELD_ALIASES.items() for word in words.split(", ")
}
PRIORITY_WORDS = {"highest": 9, "urgent": 9, "critical": 9, "high": 7}
PRIORITY_WORDS |= {"medium": 5, "normal": 5, "low": 3, "lowest": 1}
_DONE_STATUSES = (
    "done closed complete completed finished resolved fixed merged shipped x yes y true 1 100% ✓ ✔ ✅ ☑ ☒"
)
_CANCELLED_STATUSES = (
    "cancelled canceled wontdo willnotdo wontfix willnotfix rejected declined duplicate notplanned"
)
_CANCELLED_STATUSES += " invalid obsolete deprecated superseded abandoned dropped skipped"
_OPEN_STATUSES = (
    "open todo new backlog ready pending planned notstarted unstarted notdone incomplete reopened blocked"
)
_OPEN_STATUSES += " inprogress doing started active wip selectedfordevelopment no n false 0 0% ☐ ⬜"
_IS_FINISHED = dict.fromkeys(f"{_DONE_STATUSES} {_CANCELLED_STATUSES}".split(), True) | dict.fromkeys(
    ["", *_OPEN_STATUSES.split()], False
)


def lookup_field(name: str) -> str | None:
    return FIELD_BY_ALIAS.get(normalize_column_name(name))


@functools.lru_cache(1024)
def suggest_field(name: str) -> str | None:
    """Return the field of which `name` is probably a misspelling, if any."""
    import difflib

    normalized = normalize_column_name(name)
    swaps = (
        normalized[:index] + normalized[index + 1] + normalized[index] + normalized[index + 2 :]
        for index in range(len(normalized) - 1)
    )
    candidates = [swap for swap in swaps if swap in FIELD_BY_ALIAS and len(swap) > 3]
    candidates += difflib.get_close_matches(normalized, FIELD_BY_ALIAS, n=1, cutoff=0.85)
    return FIELD_BY_ALIAS[candidates[0]] if candidates else None


def is_finished(status: str) -> bool | None:
    """Return whether `status` means finished, or None if it is unknown.

    An emoji beside a word is ignored, unless it contradicts the word.
    """
    if status.casefold() in EMPTY_VALUES:
        return False
    stripped = re.sub(r"[\s\ufe0f_'’*\[\].!-]", "", status.casefold())
    word = re.sub(r"[^\w\x00-\x7f]", "", stripped)
    if word in _DONE_STATUSES.split() and re.search("[❌✗✘❓]", stripped):
        return None
    return _IS_FINISHED.get(word or stripped)


def split_items(value: str | list[str]) -> list[str]:
    """Split `value` on commas, semicolons and newlines, except inside a glob's braces."""
    items = re.findall(r"(?:\{[^{}]*\}|[^,;\n])+", value) if isinstance(value, str) else value
    return [
        stripped for item in items if (stripped := item.strip().strip("`")).casefold() not in EMPTY_VALUES
    ]


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def convert_to_text(field: str, value: Any) -> str:
    if isinstance(value, bool | list | tuple):
        raise ValueError(f"{field} must be text or a number.")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def parse_priority(text: str) -> int | None:
    if text.casefold() in EMPTY_VALUES:
        return None
    with contextlib.suppress(ValueError):
        if (number := float(text.replace(",", "."))) in range(10) and not re.search(r",\d{3}", text):
            return int(number)
    if text.casefold() not in PRIORITY_WORDS:
        raise ValueError(
            f'priority is "{text[:40]}". Use 0 to 9, where 9 goes first, or high, medium or low.'
        )
    return PRIORITY_WORDS[text.casefold()]


def truncate_title(title: str) -> tuple[str, str]:
    """Return `title` cut to a task's limit, and the whole of it if it was cut."""
    if count_utf16_units(title) <= _MAX_TITLE_LENGTH:
        return title, ""
    return truncate_utf16(title, _MAX_TITLE_LENGTH - 1) + "…", title
