"""Paginates results. Every truncated result says how to get the rest."""

from collections.abc import Callable, Iterable

from covey.errors import CoveyError
from covey.operations.results import Result
from covey.protocol.canonical_json import encode_compact
from covey.tools.call_context import UNLIMITED_BYTES, UNTRUSTED_TEXT_NOTICE, Reply


def fill_page[Item](
    items: Iterable[Item], max_bytes: int, get_size: Callable[[Item], int] | None = None
) -> tuple[list[Item], Item | None]:
    """Return as many `items` as fit in `max_bytes` (at least one), and the first item that did not fit."""
    if max_bytes == UNLIMITED_BYTES:
        return list(items), None
    page: list[Item] = []
    for item in items:
        max_bytes -= (get_size(item) if get_size else len(encode_compact(item))) + 1
        if max_bytes < 0 and page:
            return page, item
        page.append(item)
    return page, None


def parse_offset(cursor: str | None) -> int:
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
        raise make_cursor_error(cursor)
    return int(cursor or 0)


def make_cursor_error(cursor: str) -> CoveyError:
    return CoveyError(
        f'"{cursor[:80]}" is not a cursor for this call.',
        code="invalid_cursor",
        hint="Pass the one that its last result gave, or none.",
    )


def truncate_text(text: str, max_bytes: int) -> str:
    """Return a prefix of `text` that takes at most `max_bytes` as a JSON string."""
    prefix = text[: max(max_bytes, 0)]
    while prefix and (size := len(encode_compact(prefix))) > max_bytes:
        prefix = prefix[: min(len(prefix) - 1, len(prefix) * max_bytes // size)]
    return prefix


def paginate_text(text: str, start: int, max_bytes: int, format_cursor: Callable[[int], str] = str) -> Reply:
    """Return the page of `text` at offset `start`, unescaped so that pages can be concatenated."""
    if start > len(text):
        raise make_cursor_error(format_cursor(start))
    page = text[start : start + max_bytes].encode()[:max_bytes].decode(errors="ignore")
    end = start + len(page)
    cursor = format_cursor(end) if end < len(text) else None
    span = f" Characters {start:,} to {end:,} of {len(text):,}." if start or cursor else ""
    more_hint = f' For the rest, repeat with cursor="{cursor}".' if cursor else ""
    return Reply(Result(cursor=cursor), UNTRUSTED_TEXT_NOTICE + span + more_hint, data=page)
