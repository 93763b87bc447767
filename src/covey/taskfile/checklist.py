"""Parses the nested checklists that spec-kit, Kiro and OpenSpec write."""

import re

import msgspec

from covey.taskfile.markdown_lines import BLOCK_START, BULLET, list_uncommented_lines, measure_indent
from covey.taskfile.models import TaskFile

_CHECKBOX = re.compile(rf"\s*{BULLET}\s*\[\s*([^\]\s\d]\ufe0f?)?\s*\](?![(\[])(\\?\*(?!\*))?\s*(.*)")
_HEADING = re.compile(r" {0,3}(#{1,6})\s+(.*)")
_DONE_MARKS = ("x", "X", "✓", "✔", "✅")


class Section(msgspec.Struct, eq=False):
    """A heading and the text under it that belongs to no item."""

    line: int
    level: int
    title: str
    parent: Section | None = None
    lines: list[str] = []

    def list_path(self) -> list[Section]:
        """Return this section and those that enclose it, outermost first, without the document's title."""
        return [*(self.parent.list_path() if self.parent else ()), self] if self.level > 1 else []


class Item(msgspec.Struct, eq=False, kw_only=True):
    """A checkbox and the text that is nested under it."""

    line: int
    indent: int
    mark: str
    has_asterisk: bool
    text: str
    section: Section
    parent: Item | None
    lines: list[str] = []

    @property
    def is_done(self) -> bool:
        return self.mark.startswith(_DONE_MARKS)


class Checklist(msgspec.Struct):
    """The sections and items of a document, in order, and its errors as (line number, message)."""

    sections: list[Section]
    items: list[Item]
    errors: list[tuple[int, str]]


def parse_checklist(text: str) -> Checklist:
    scratch_file = TaskFile("")
    sections, items = [Section(0, 0, "")], list[Item]()
    enclosing: list[Item] = []
    is_in_paragraph = False
    for line_number, line, is_code in list_uncommented_lines(text, scratch_file):
        indent = measure_indent(line)
        checkbox = None if is_code else _CHECKBOX.match(line)
        is_text = bool(line.strip()) and not (is_code or checkbox or BLOCK_START.match(line))
        if is_text and is_in_paragraph and not line.lstrip().startswith(("**", "_")):
            enclosing[-1].text += " " + line.strip()
            continue
        if line.strip() and not (is_text and is_in_paragraph):
            # One stray space does not nest an item.
            enclosing = [item for item in enclosing if indent > item.indent + bool(checkbox)]
        is_in_paragraph = False
        if not is_code and not enclosing and (heading := _HEADING.match(line)):
            parent = sections[-1]
            while parent.parent and parent.level >= len(heading[1]):
                parent = parent.parent
            sections.append(Section(line_number, len(heading[1]), heading[2].strip(), parent))
        elif checkbox and checkbox[3]:
            item = Item(
                line=line_number,
                indent=indent,
                mark=checkbox[1] or "",
                has_asterisk=bool(checkbox[2]),
                text=checkbox[3].strip(),
                section=sections[-1],
                parent=enclosing[-1] if enclosing else None,
            )
            items.append(item)
            enclosing.append(item)
            is_in_paragraph = True
        else:
            (enclosing[-1] if enclosing else sections[-1]).lines.append(line)
    return Checklist(sections, items, scratch_file.errors)
