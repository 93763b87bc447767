"""Tables that fit a terminal's width. Output to a pipe or a file is never truncated."""

import unicodedata
from collections.abc import Collection

from covey.cli.invocation import get_invocation
from covey.cli.output import print_line, print_table, sanitize_text

_COLUMN_GAP = 2
_MIN_COLUMN_WIDTH = 8


def print_fitted_table(rows: list[list[str]], text_columns: Collection[int], indent: str = "") -> None:
    """Print `rows`. On a terminal, truncate the widest of the columns at the indexes `text_columns`."""
    if not (terminal_columns := get_invocation().terminal_columns):
        print_table(rows, indent)
        return
    cells = [[sanitize_text(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(_measure_width, column)) for column in zip(*cells, strict=True)]
    available_width = terminal_columns - len(indent) - _COLUMN_GAP * (sum(map(bool, widths)) - 1)
    for _ in range(sum(widths) - available_width):
        if widths[widest := max(text_columns, key=widths.__getitem__)] <= _MIN_COLUMN_WIDTH:
            break
        widths[widest] -= 1
    gap = " " * _COLUMN_GAP
    lines = (
        gap.join(_fit_cell(cell, width) for cell, width in zip(row, widths, strict=True) if width)
        for row in cells
    )
    print_line("\n".join(indent + line.rstrip() for line in lines))


def _measure_width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_get_character_width, text))


def _get_character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _fit_cell(text: str, width: int) -> str:
    if _measure_width(text) > width:
        text = text[: width - 1]
        while _measure_width(text) >= width:
            text = text[:-1]
        text = text.rstrip() + "…"
    return text + " " * (width - _measure_width(text))
