"""Edits JSON with comments in place, and preserves every byte outside the edit."""

import json
import re
from typing import Any, NamedTuple

KeyPath = tuple[str | int, ...]

_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_COMMENT_OR_STRING = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*.*?\*/)", re.DOTALL)
_TRAILING_COMMA_OR_STRING = re.compile(rf"{_STRING}|(,)(?=\s*[}}\]])")
_SEPARATORS = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class _Item(NamedTuple):
    key: str | int
    start: int
    value_start: int
    end: int


class JsoncEditor:
    """A JSONC document whose `text` is edited by key path."""

    def __init__(self, text: str, newline: str) -> None:
        """Raise ValueError if `text` is not JSON, apart from comments and trailing commas."""
        self._newline = newline
        self._parse_text(
            text if _mask_matches(_COMMENT_OR_STRING, text).strip() else self._append_empty_object(text)
        )
        indented = re.search(r'(?m)^([ \t]+)"', self._strict_json)
        self._indent = indented[1] if indented else "  "

    def get_value(self, path: KeyPath) -> Any:
        value = self._value
        for key in path:
            value = value.get(key) if isinstance(value, dict) else value[key]
            if value is None:
                break
        return value

    def set_value(self, path: KeyPath, value: object) -> None:
        """Set the member or item at `path`, and create missing parents. An index past the end appends."""
        parent, key = path[:-1], path[-1]
        if self.get_value(parent) is None:
            self.set_value(parent, [value] if isinstance(key, int) else {key: value})
            return
        opening, items, closing = self._locate_container(parent)
        if (old := _find_last_item(items, key)) is None:
            self._append_item(opening, items, closing, key, value)
        elif self.get_value(path) != value:
            self._apply_edits(
                (old.value_start, old.end, self._serialize_value(value, self._get_line_indent(old.start)))
            )

    def remove_value(self, path: KeyPath) -> None:
        opening, items, closing = self._locate_container(path[:-1])
        if (item := _find_last_item(items, path[-1])) is None:
            return
        index, start = items.index(item), item.start
        own_comma = self._find_comma_after(item)
        comma = own_comma if own_comma is not None or not index else self._find_comma_after(items[index - 1])
        rest_of_line = self.text[item.end :].partition("\n")[0]
        before = self.text[:start].rstrip()
        if not rest_of_line.strip(", \t\r") or len(before) == len(self._uncommented[:start].rstrip()):
            # Also remove the preceding whitespace, unless that would move the following text into a comment.
            start = len(before)
        is_emptied = len(items) == 1 and start == opening + 1
        if is_emptied and not self.text[item.end : closing].strip(", \t\r\n"):
            self._apply_edits((start, closing, ""))
        else:
            self._apply_edits((start, item.end, ""), *([] if comma is None else [(comma, comma + 1, "")]))

    def is_empty(self, path: KeyPath) -> bool:
        """Return whether `path` is an object or list that contains nothing, not even a comment."""
        if self.get_value(path) not in ({}, []):
            return False
        opening, _, closing = self._locate_container(path)
        return not self.text[opening + 1 : closing].strip()

    def _parse_text(self, text: str) -> None:
        # Both copies preserve every offset, so positions from the standard parser are valid in the original
        # text.
        self.text = self._uncommented = self._strict_json = text
        try:
            self._value = json.loads(text)
        except ValueError:
            self._uncommented = _mask_matches(_COMMENT_OR_STRING, text)
            self._strict_json = _mask_matches(_TRAILING_COMMA_OR_STRING, self._uncommented)
            self._value = json.loads(self._strict_json)

    def _append_empty_object(self, comments: str) -> str:
        gap = self._newline if comments and not comments.endswith("\n") else ""
        return f"{comments}{gap}{{}}{self._newline}"

    def _locate_container(self, path: KeyPath) -> tuple[int, list[_Item], int]:
        opening = self._skip_separators(0)
        items, closing = self._scan_items(opening)
        for key in path:
            item = _find_last_item(items, key)
            assert item is not None
            opening = item.value_start
            items, closing = self._scan_items(opening)
        return opening, items, closing

    def _scan_items(self, opening: int) -> tuple[list[_Item], int]:
        items: list[_Item] = []
        position = self._skip_separators(opening + 1)
        while self._strict_json[position] not in "}]":
            key, value_start = len(items), position
            if self._strict_json[opening] == "{":
                key, end = _DECODER.raw_decode(self._strict_json, position)
                value_start = self._skip_separators(end)
            _, end = _DECODER.raw_decode(self._strict_json, value_start)
            items.append(_Item(key, position, value_start, end))
            position = self._skip_separators(end)
        return items, position

    def _append_item(
        self, opening: int, items: list[_Item], closing: int, key: str | int, value: object
    ) -> None:
        outer_indent = self._get_line_indent(opening)
        is_multiline = bool(items) and "\n" in self.text[opening : items[0].start]
        indent = self._get_line_indent(items[0].start) if is_multiline else outer_indent + self._indent
        label = "" if isinstance(key, int) else f"{json.dumps(key)}: "
        entry = f"{self._newline}{indent}{label}{self._serialize_value(value, indent)}"
        offset = len(self.text[:closing].rstrip())
        if not items:
            self._apply_edits(
                (
                    offset,
                    offset,
                    entry if "\n" in self.text[offset:closing] else entry + self._newline + outer_indent,
                )
            )
        elif self._find_comma_after(items[-1]) is not None:
            self._apply_edits((offset, offset, f"{entry},"))
        else:
            self._apply_edits((items[-1].end, offset, f",{self.text[items[-1].end : offset]}{entry}"))

    def _find_comma_after(self, item: _Item) -> int | None:
        comma = self._uncommented.find(",", item.end, self._skip_separators(item.end))
        return None if comma < 0 else comma

    def _skip_separators(self, position: int) -> int:
        separators = _SEPARATORS.match(self._strict_json, position)
        assert separators is not None
        return separators.end()

    def _get_line_indent(self, position: int) -> str:
        line = self.text[self.text.rfind("\n", 0, position) + 1 : position]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def _serialize_value(self, value: object, indent: str) -> str:
        lines = json.dumps(value, indent=self._indent, ensure_ascii=False)
        return lines.replace("\n", self._newline + indent)

    def _apply_edits(self, *edits: tuple[int, int, str]) -> None:
        text = self.text
        for start, end, replacement in sorted(edits, reverse=True):
            text = text[:start] + replacement + text[end:]
        self._parse_text(text)


def _find_last_item(items: list[_Item], key: str | int) -> _Item | None:
    """Return the last item with `key`, which is the duplicate that parsers keep."""
    return next((item for item in reversed(items) if item.key == key), None)


def _mask_matches(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: re.sub(r"[^\n]", " ", match[1]) if match[1] else match[0], text)
