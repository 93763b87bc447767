"""Finds the table in CSV text, whatever its separator and whatever precedes its header."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator, Mapping

from covey.taskfile.fields import lookup_field, normalize_column_name

_MAX_ROWS_BEFORE_HEADER = 20
_END_SENTINEL = "\0"


class Table:
    """A CSV table whose header is the row at `header_index`."""

    def __init__(self, text: str, separator: str, header_index: int, keys: list[str]) -> None:
        self._text, self._separator, self._header_index = text, separator, header_index
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        self.header = [cell.strip() for cell in next(itertools.islice(reader, header_index, None))]
        self.header_line = reader.line_num
        self.keys = keys
        """The normalized name of each column."""

    def iter_rows(self, errors: list[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and cells of each row. Malformed rows are appended to `errors` instead."""
        line = self.header_line
        column_count = max(index for index, name in enumerate(self.header) if name) + 1
        # The strict reader rejects spaces after a closing quote, so a sentinel row detects an unclosed quote.
        lines = io.StringIO(f"{self._text}\n{_END_SENTINEL}")
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        try:
            for raw in itertools.islice(reader, self._header_index + 1, None):
                cells, first_line, line = [cell.strip() for cell in raw], line + 1, reader.line_num
                # Text pasted from a chat may repeat the header or include a code fence.
                if raw == [_END_SENTINEL] or not any(cells) or cells in (self.header, ["```"]):
                    continue
                if raw[-1].endswith(_END_SENTINEL):
                    errors.append((first_line, "a quote opens here and is never closed."))
                elif any(cells[column_count:]):
                    message = f"it has more cells than the header. Quote text that holds {self._separator!r}."
                    errors.append((first_line, message))
                else:
                    yield first_line, cells
        except csv.Error as error:
            errors.append((line + 1, f"{error}. Is a quote left open?"))


def find_table(text: str, translations: Mapping[str, str]) -> Table | None:
    """Return the table whose header has the most known columns, or None if no row has a title column.

    `translations` maps normalized column names to the keys that replace them.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text) + 2))
    best_count, best_table = 0, None
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            for index, cells in enumerate(itertools.islice(rows, _MAX_ROWS_BEFORE_HEADER)):
                keys = [translations.get(key, key) for key in map(normalize_column_name, cells)]
                fields = set(map(lookup_field, keys)) - {None}
                if "title" in fields and len(fields) > best_count:
                    best_count, best_table = len(fields), Table(text, separator, index, keys)
    return best_table
