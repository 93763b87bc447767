"""Parses a Docs API document into text blocks with their index ranges."""

import msgspec

from covey.gdocs.sections import Outline, Section, parse_heading, parse_outline
from covey.protocol.canonical_json import compute_short_hash, count_utf16_units

_RANGE_NAME_PREFIX = "covey."


class _ApiStruct(msgspec.Struct, rename="camel"):
    pass


class _TextRun(_ApiStruct):
    content: str = ""
    suggested_insertion_ids: list[str] = []


class _ChipText(_ApiStruct):
    name: str = ""
    email: str = ""
    uri: str = ""
    display_text: str = ""


class _Chip(_ApiStruct):
    person_properties: _ChipText | None = None
    rich_link_properties: _ChipText | None = None
    date_element_properties: _ChipText | None = None
    suggested_insertion_ids: list[str] = []


class _Element(_ApiStruct):
    text_run: _TextRun | None = None
    person: _Chip | None = None
    rich_link: _Chip | None = None
    date_element: _Chip | None = None


class _Style(_ApiStruct):
    named_style_type: str = ""


class _Paragraph(_ApiStruct):
    elements: list[_Element] = []
    paragraph_style: _Style | None = None


class _Content(_ApiStruct):
    content: list[_StructuralElement] = []


class _Row(_ApiStruct):
    table_cells: list[_Content] = []


class _Table(_ApiStruct):
    table_rows: list[_Row] = []


class _StructuralElement(_ApiStruct):
    start_index: int = 0
    end_index: int = 0
    paragraph: _Paragraph | None = None
    table: _Table | None = None


class _Range(_ApiStruct):
    start_index: int = 0
    end_index: int = 0


class _NamedRange(_ApiStruct):
    named_range_id: str
    ranges: list[_Range] = []


class _NamedRanges(_ApiStruct):
    named_ranges: list[_NamedRange] = []


class GoogleDocument(_ApiStruct):
    """The fields of a `documents.get` response that Covey reads."""

    document_id: str
    title: str = ""
    revision_id: str = ""
    """Present only if the account may edit the document."""
    body: _Content = msgspec.field(default_factory=_Content)
    named_ranges: dict[str, _NamedRanges] = {}


class Block(msgspec.Struct, frozen=True):
    """A paragraph or another top-level element, such as a table. Indexes count UTF-16 code units."""

    start: int
    end: int
    text: str
    is_paragraph: bool
    section: Section | None
    named_range_id: str | None
    """The ID of Covey's named range, if Covey wrote this paragraph and its text is unchanged."""


class ParsedDocument:
    """One revision of a document, as blocks that are each assigned to a section."""

    def __init__(self, document: GoogleDocument) -> None:
        self.title = document.title
        self.revision = document.revision_id
        self.blocks: list[Block] = []
        range_ids = {
            (name, span.start_index, span.end_index): mark.named_range_id
            for name, group in document.named_ranges.items()
            for mark in group.named_ranges
            for span in mark.ranges
        }
        section = None
        for element in document.body.content:
            text, start, end = _extract_text(element), element.start_index, element.end_index
            heading_section = parse_heading(text) if element.paragraph else None
            section = heading_section or section
            is_plain_text = section in ("status", "plan") and count_utf16_units(text) == end - start - 1
            mark = range_ids.get((build_range_name(text), start, end - 1)) if is_plain_text else None
            self.blocks.append(Block(start, end, text, bool(element.paragraph), section, mark))

    def get_outline(self) -> Outline:
        return parse_outline("\n".join(block.text for block in self.blocks))

    def get_section(self, section: Section) -> list[Block]:
        """Return the heading of `section` and the blocks that follow it, up to the next heading."""
        return [block for block in self.blocks if block.section == section]


def build_range_name(line: str) -> str:
    """Return the name of the range over `line`. Named ranges record which lines Covey wrote."""
    return _RANGE_NAME_PREFIX + compute_short_hash(line.encode(errors="replace"))


def _extract_text(element: _StructuralElement) -> str:
    if element.table:
        rows = (
            (" ".join(map(_extract_text, cell.content)) for cell in row.table_cells)
            for row in element.table.table_rows
        )
        return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    if element.paragraph is None:
        return ""
    text = "".join(map(_extract_element_text, element.paragraph.elements)).removesuffix("\n")
    # The Docs editor converts a typed `## Plan` into a styled heading and removes the `##`.
    style = element.paragraph.paragraph_style
    if style and style.named_style_type.startswith("HEADING") and parse_heading(f"## {text}"):
        return f"## {text}"
    return text


def _extract_element_text(element: _Element) -> str:
    """Return the text of `element`, without suggestions, since their author may lack edit access."""
    if run := element.text_run:
        return "" if run.suggested_insertion_ids else run.content
    chip = element.person or element.rich_link or element.date_element
    if chip is None or chip.suggested_insertion_ids:
        return ""
    properties = (
        chip.person_properties or chip.rich_link_properties or chip.date_element_properties or _ChipText()
    )
    return properties.name or properties.email or properties.uri or properties.display_text
