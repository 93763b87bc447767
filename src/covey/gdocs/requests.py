"""Builds the `batchUpdate` requests for each change. They delete only lines that Covey wrote.

Each function returns no requests if the document already has the change, so a write whose response was lost
can be rebuilt from a fresh read.
"""

from typing import Any

from covey.errors import CoveyError
from covey.gdocs.document import Block, ParsedDocument, build_range_name
from covey.gdocs.sections import AGENT_LINE_PREFIX, HEADINGS, Section, sanitize_line
from covey.protocol.canonical_json import count_utf16_units

Request = dict[str, Any]

_USAGE_TEXT = (
    "Write what you want from the agents under HUMAN directives; they get it within seconds. "
    f"Lines that start with {AGENT_LINE_PREFIX} are the agents' own, and never count as directives."
)


class MissingHeadingError(CoveyError):
    """A section's heading has been deleted from the document."""


def build_layout_requests(document: ParsedDocument) -> list[Request]:
    """Append the missing headings, and a title if the document is blank."""
    paragraphs = []
    if is_blank := all(block.end <= 2 for block in document.blocks):
        paragraphs += [
            (" ".join(sanitize_line(document.title).split()) or "Covey", "TITLE"),
            (_USAGE_TEXT, "NORMAL_TEXT"),
        ]
    for section, heading in HEADINGS.items():
        if not document.get_section(section):
            paragraphs += [(heading, "HEADING_2"), ("", "NORMAL_TEXT")]
    if not paragraphs:
        return []
    insert_index = document.blocks[-1].end - 1
    start = insert_index if is_blank else insert_index + 1
    requests = _insert_paragraphs(insert_index, start, [text for text, _ in paragraphs])
    for text, style in paragraphs:
        if style != "NORMAL_TEXT":
            requests.append(_set_paragraph_style(start, start + count_utf16_units(text), style))
        start += count_utf16_units(text) + 1
    return requests


def build_replace_requests(document: ParsedDocument, section: Section, lines: list[str]) -> list[Request]:
    """Insert `lines` under the heading of `section`, replacing the lines that Covey last wrote there."""
    heading, *body = _require_section(document, section)
    own_blocks = [block for block in body if block.named_range_id]
    if [block.text for block in own_blocks] == lines:
        return []
    requests: list[Request] = [
        {"deleteNamedRange": {"namedRangeId": block.named_range_id}} for block in own_blocks
    ]
    paragraph_starts = {block.start for block in document.blocks if block.is_paragraph}
    spans: list[tuple[int, int]] = []
    for block in own_blocks:
        # Google rejects deleting the newline that ends the document or precedes a table.
        end = block.end if block.end in paragraph_starts else block.end - 1
        spans.append((spans.pop()[0] if spans and spans[-1][1] == block.start else block.start, end))
    requests += [{"deleteContentRange": {"range": _build_range(*span)}} for span in reversed(spans)]
    requests += _insert_after(heading, lines)
    start = heading.end
    for line in lines:
        span = _build_range(start, start + count_utf16_units(line))
        requests.append({"createNamedRange": {"name": build_range_name(line), "range": span}})
        start += count_utf16_units(line) + 1
    return requests


def build_append_requests(document: ParsedDocument, section: Section, lines: list[str]) -> list[Request]:
    """Append `lines` to `section`. The first line must be unique among the section's entries."""
    blocks = _require_section(document, section)
    if any(block.text == lines[0] for block in blocks):
        return []
    return _insert_after([block for block in blocks if block.is_paragraph and block.text][-1], lines)


def _require_section(document: ParsedDocument, section: Section) -> list[Block]:
    if blocks := document.get_section(section):
        return blocks
    raise MissingHeadingError(f'The document has lost its "{HEADINGS[section]}" heading. Try again.')


def _insert_after(paragraph: Block, lines: list[str]) -> list[Request]:
    # Insert before the paragraph's newline: the index after it may be in a table, or past the end.
    return _insert_paragraphs(paragraph.end - 1, paragraph.end, lines)


def _insert_paragraphs(insert_index: int, start: int, lines: list[str]) -> list[Request]:
    """Insert `lines` as paragraphs from `start`, and clear the formatting that they inherit at
    `insert_index`.
    """
    text = "\n".join(lines)
    span = _build_range(start, start + count_utf16_units(text))
    return [
        {"insertText": {"location": {"index": insert_index}, "text": "\n" * (start - insert_index) + text}},
        {"deleteParagraphBullets": {"range": span}},
        _set_paragraph_style(start, start + count_utf16_units(text) + (lines[-1] == ""), "NORMAL_TEXT"),
        {"updateTextStyle": {"range": span, "textStyle": {}, "fields": "*"}},
    ]


def _set_paragraph_style(start: int, end: int, name: str) -> Request:
    change = {
        "paragraphStyle": {"namedStyleType": name},
        "fields": "namedStyleType,indentStart,indentFirstLine",
    }
    return {"updateParagraphStyle": {"range": _build_range(start, end), **change}}


def _build_range(start: int, end: int) -> dict[str, int]:
    return {"startIndex": start, "endIndex": end}
