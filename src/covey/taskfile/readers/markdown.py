"""Reads Covey's own Markdown checklist."""

import re
import textwrap

import msgspec

from covey.taskfile.document import Document
from covey.taskfile.fields import is_finished, lookup_field, split_items, suggest_field, truncate_title
from covey.taskfile.markdown_lines import BLOCK_START, BULLET, list_uncommented_lines, measure_indent
from covey.taskfile.models import Row, TaskFile

_CHECKBOX = re.compile(rf"\s*(?:{BULLET}\s*)?(?:\[\s?([xX✓✔/]?)\s?\](?![(\[:])|☐|([☑☒✅]))\s*(.*)")
_AMBIGUOUS_CHECKBOX = re.compile(rf"\s*{BULLET}\s*(\[[^\]\d]\ufe0f?\])\s")
_PLAIN_ITEM = re.compile(rf"{BULLET}\s+(?![-*\s]*$)(.*)")
_FIELD = re.compile(rf"\s*(?:{BULLET}\s+)?\**([A-Za-z][A-Za-z _-]{{0,20}}?)\**:\**(?:\s+|(?=\w))(\S.*)")
_INLINE_FIELDS = ("id", "after", "needs", "priority", "files", "assignee")


class _Item(msgspec.Struct):
    row: Row
    indent: int
    parent_titles: str
    lines: list[str] = []
    fields: dict[str, str] = {}


def read_markdown(document: Document, file: TaskFile) -> None:
    """Append the rows and errors of the checklist `document` to `file`."""
    lines = list_uncommented_lines(document.text, file)
    has_boxes = any(_CHECKBOX.match(line) for _, line, is_code in lines if not is_code)
    base_indent = min(
        (measure_indent(line) for _, line, _ in lines if _PLAIN_ITEM.match(line.lstrip())), default=0
    )
    items: list[_Item] = []
    enclosing: list[_Item] = []
    follows_blank = False
    for line_number, line, is_code in lines:
        indent = measure_indent(line)
        checkbox = None if is_code else _CHECKBOX.match(line)
        plain = None if is_code or has_boxes or indent > base_indent else _PLAIN_ITEM.match(line.lstrip())
        if not (is_code or checkbox) and (ambiguous := _AMBIGUOUS_CHECKBOX.match(line)):
            file.errors.append((line_number, f"{ambiguous[1]} may or may not be finished. Use [ ] or [x]."))
        is_continuation = not (checkbox or follows_blank or BLOCK_START.match(line))
        if line.strip() and not is_continuation:
            # One stray space does not nest an item.
            enclosing = [item for item in enclosing if indent > item.indent + bool(checkbox)]
        follows_blank = not line.strip() and not is_code
        if title := checkbox[3] if checkbox else plain[1] if plain else "":
            row = Row(
                line=line_number,
                is_done=bool(checkbox and (checkbox[1] not in (None, "", "/") or checkbox[2])),
            )
            row.set_field("title", title)
            if enclosing:
                (parent := enclosing[-1].row).subtasks.append(row)
                if parent.is_done and not row.is_done:
                    message = f"it is not ticked, but is part of line {parent.line}, which is."
                    file.errors.append((line_number, f"{message} Tick this, or untick that."))
            items.append(item := _Item(row, indent, " > ".join(outer.row.title for outer in enclosing)))
            enclosing.append(item)
        elif (
            enclosing
            and not checkbox
            and (is_code or not _parse_field_line(enclosing[-1], line, line_number, file))
        ):
            enclosing[-1].lines.append(line if is_code else line.rstrip())
    file.rows += map(_finalize_row, items)


def _finalize_row(item: _Item) -> Row:
    row = item.row
    row.title, full_title = truncate_title(row.title)
    body = textwrap.dedent("\n".join(item.lines)).strip()
    row.detail = "\n\n".join(
        filter(None, [full_title, body, item.parent_titles and f"Part of: {item.parent_titles}"])
    )
    return row


def _parse_field_line(item: _Item, line: str, line_number: int, file: TaskFile) -> bool:
    """Return whether `line` sets a field of `item`: `needs: rust` does; `Needs: more thought` is prose."""
    field_match = _FIELD.match(line)
    if not field_match or field_match[1].casefold() in ("for", "key"):
        return False
    name, value = field_match[1], field_match[2].strip().strip("`")
    field = lookup_field(name) or suggest_field(name)
    if field == "status" and is_finished(value) and not item.row.is_done:
        file.errors.append(
            (line_number, f'it says "{value}", but is not ticked. Tick it, or remove this line.')
        )
    has_phrases = any(" " in part for part in split_items(re.sub("`[^`]*`", "code", field_match[2])))
    if field not in _INLINE_FIELDS or (has_phrases and field in ("id", "needs", "files")):
        return False
    if not lookup_field(name):
        if not item.row.is_done:
            message = f'"{name}" is not a field. Did you mean "{field}"? If it is prose, drop the colon.'
            file.errors.append((line_number, message))
        return False
    if field in item.fields and field not in ("after", "needs", "files"):
        file.errors.append((line_number, f"{field} is given twice."))
    else:
        item.fields[field] = f"{item.fields[field]}\n{value}" if field in item.fields else value
        file.set_row_field(item.row, field, item.fields[field], line_number)
    return True
