"""Lines of styled text that occupy an exact number of terminal cells, whatever their content."""

from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from covey.cli.output import sanitize_text


class Span(NamedTuple):
    """Text with one rich style."""

    text: str
    style: str = ""


Line = list[Span]


def sanitize_span(text: str, style: str = "") -> Span:
    """Return untrusted `text` as a single-line span without control characters."""
    return Span(sanitize_text(" ".join(text.split())), style)


def measure_width(line: Line) -> int:
    return sum(cell_len(span.text) for span in line)


def fit_to_width(line: Line, width: int) -> Line:
    """Pad or truncate `line` to exactly `width` cells."""
    if (padding := width - measure_width(line)) >= 0:
        return [*line, Span(" " * padding)]
    fitted: Line = []
    for text, style in line if width > 0 else ():
        if cell_len(text) >= width:
            return [*fitted, Span(set_cell_size(text, width - 1) + "…", style)]
        fitted.append(Span(text, style))
        width -= cell_len(text)
    return fitted


def render_table(rows: list[list[Line]], width: int) -> list[Line]:
    """Lay out `rows` in columns two cells apart. If they exceed `width`, the widest is truncated first.

    The first column has the ids that a user types, so it is spared while it takes less than half.
    """
    widths = [max(map(measure_width, column)) for column in zip(*rows, strict=True)]
    available_width = width - 2 * (sum(map(bool, widths)) - 1)
    for _ in range(sum(widths) - available_width):
        first_index = int(len(widths) > 1 and widths[0] <= width // 2)
        widest = max(range(first_index, len(widths)), key=widths.__getitem__)
        if widths[widest] <= 1:
            break
        widths[widest] -= 1
    return [
        [
            span
            for cell, size in zip(row, widths, strict=True)
            if size
            for span in (*fit_to_width(cell, size), Span("  "))
        ][:-1]
        for row in rows
    ]


def join_side_by_side(left: list[Line], right: list[Line], left_width: int, gap: int) -> list[Line]:
    height = max(len(left), len(right))
    left, right = (side + [[]] * (height - len(side)) for side in (left, right))
    return [
        [*fit_to_width(left_line, left_width), Span(" " * gap), *right_line]
        for left_line, right_line in zip(left, right, strict=True)
    ]
