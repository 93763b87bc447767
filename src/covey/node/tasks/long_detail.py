"""Stores a detail that is too long for a v4 entry as a head and records of its task.

The head ends in a marker that names its records by digest. Concurrent edits therefore never mix two texts,
and a P2PA peer, which receives no records, can see that it has only the start.
"""

import hashlib
import re
from collections.abc import Mapping

from covey.node.state.replica import read_record
from covey.protocol.canonical_json import count_utf16_units, truncate_utf16
from covey.protocol.crdt.cell import Cell
from covey.protocol.validation import MAX_DETAIL_LENGTH, MAX_INLINE_DETAIL_LENGTH, validate_length

_HEAD_LENGTH = MAX_INLINE_DETAIL_LENGTH - 100
# Fits in one entry even if every character needs a six-character escape.
_PART_LENGTH = 10_000
_MARKER = re.compile(r"… \[continued in the Covey records (detail\.[0-9a-f]{16})\.1-([0-9]{1,2})\]\Z")


def split_detail(detail: str) -> tuple[str, dict[str, str]]:
    """Return the head of `detail`, and the records that hold the rest, by name."""
    if count_utf16_units(detail) <= MAX_INLINE_DETAIL_LENGTH:
        return detail, {}
    validate_length("detail", detail, MAX_DETAIL_LENGTH, 0)
    head = truncate_utf16(detail, _HEAD_LENGTH)
    prefix = "detail." + hashlib.sha256(detail.encode(errors="surrogatepass")).hexdigest()[:16]
    records = {
        f"{prefix}.{number}": detail[start : start + _PART_LENGTH]
        for number, start in enumerate(range(len(head), len(detail), _PART_LENGTH), 1)
    }
    return f"{head}… [continued in the Covey records {prefix}.1-{len(records)}]", records


def join_detail(head: str, records: Mapping[str, Cell]) -> str:
    """Return the detail that starts with `head`, or `head` itself if any of its `records` is missing."""
    if not (head.endswith("]") and (marker := _MARKER.search(head))):
        return head
    cells = [records.get(f"{marker[1]}.{number}") for number in range(1, int(marker[2]) + 1)]
    parts = [part for cell in cells if cell and (part := read_record(cell, str))]
    return head[: marker.start()] + "".join(parts) if len(parts) == len(cells) else head
