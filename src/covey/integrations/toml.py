"""Edits TOML in place, with the interface of `JsoncEditor`. Imports tomlkit only for an edit."""

import io
import tomllib
from typing import Any

from covey.integrations.jsonc import KeyPath


class TomlEditor:
    """A TOML document whose `text` is edited by key path."""

    def __init__(self, text: str, newline: str) -> None:
        """Raise ValueError if `text` is not TOML."""
        self.text = text
        self._newline = newline
        self._value = tomllib.loads(text)

    def get_value(self, path: KeyPath) -> Any:
        value: Any = self._value
        for key in path:
            value = None if value is None else value.get(key)
        return value

    def set_value(self, path: KeyPath, value: object) -> None:
        import tomlkit

        if self.get_value(path[:-1]) is None:
            self.set_value(path[:-1], {path[-1]: value})
            return
        _get_table(self._value, path[:-1])[path[-1]] = value
        text = self.text.replace(self._newline, "\n")
        document = tomlkit.parse(text)
        _get_table(document, path[:-1])[path[-1]] = value
        candidates = [document.as_string()]
        if isinstance(value, dict) and len(path) <= 2:
            # Prefer to append a new table, so that it does not separate a comment from the table below it.
            new_table: Any = value
            for key in reversed(path):
                new_table = {key: new_table}
            separator = "" if not text else "\n" if text.endswith("\n") else "\n\n"
            candidates.insert(0, text + separator + tomlkit.dumps(new_table))
        self._apply_first_valid(candidates)

    def remove_value(self, path: KeyPath) -> None:
        import tomlkit

        _get_table(self._value, path[:-1]).pop(path[-1], None)
        text = self.text.replace(self._newline, "\n")
        document = tomlkit.parse(text)
        _get_table(document, path[:-1]).pop(path[-1], None)
        after = _restore_comments(text, document.as_string())
        # Remove the blank line that preceded the last table.
        if after.endswith("\n\n") and not text.endswith("\n\n"):
            after = after[:-1]
        if (
            len(path) > 1
            and not self.get_value(path[:-1])
            and path[-2] not in _get_table(tomllib.loads(after), path[:-2])
        ):
            # The parent table was implicit: it had no header.
            del _get_table(self._value, path[:-2])[path[-2]]
        self._apply_first_valid([after])

    def is_empty(self, path: KeyPath) -> bool:
        # Any remaining header was written by the user.
        return False

    def _restore_line_endings(self, text: str) -> str:
        """Give unchanged lines of `text` their original endings, even in a file that mixes LF and CRLF."""
        import difflib

        old, new = _split_lines(self.text), _split_lines(text)
        output_lines = [line.replace("\n", self._newline) for line in new]
        matcher = difflib.SequenceMatcher(None, _split_lines(self.text.replace("\r\n", "\n")), new)
        for old_index, new_index, length in matcher.get_matching_blocks():
            output_lines[new_index : new_index + length] = old[old_index : old_index + length]
        return "".join(output_lines)

    def _apply_first_valid(self, candidates: list[str]) -> None:
        """Adopt the first of `candidates` that parses to the expected value, or raise ValueError."""
        for text in candidates:
            try:
                if tomllib.loads(text) == self._value:
                    self.text = self._restore_line_endings(text)
                    return
            except ValueError:
                continue
        raise ValueError("no edit keeps its meaning")


def _get_table(table: Any, path: KeyPath) -> Any:
    for key in path:
        table = table[key]
    return table


def _split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline="\n").readlines()


def _restore_comments(before: str, after: str) -> str:
    """Restore the comments above a table, which tomlkit removes as part of the preceding table."""
    import difflib

    lines = difflib.ndiff(_split_lines(before), _split_lines(after))
    return "".join(line[2:] for line in lines if line[0] in " +" or line.startswith("- #"))
