"""Escapes agents' text for Markdown, so that it cannot inject headings, links, HTML or terminal codes."""

import re

from covey.protocol.canonical_json import replace_surrogates
from covey.protocol.labels import to_single_line

_MARKUP = re.compile(r"[\\`*_\[\]<>|#&~]|(?<=\w):(?=//)")
_LINE_BREAK = re.compile("\r\n|[\n\r\x0b\x0c\x1c-\x1e\x85\u2028\u2029]")
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029`]")
_BLOCK_START = re.compile(r"^(?=[-+=])")


def escape_inline(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", to_single_line(text))


def format_code(name: object) -> str:
    """Format a key, id or address as a code span."""
    return f"`{to_single_line(str(name)).replace('`', '').replace('|', '')}`"


def format_blockquote(text: str) -> str:
    return "\n".join("> " + _BLOCK_START.sub(r"\\", escape_inline(line)) for line in _LINE_BREAK.split(text))


def format_json_block(text: str) -> str:
    """Put `text` in a code fence. Characters that could end a line or the fence occur only in strings, and
    are escaped.
    """
    escaped = _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", replace_surrogates(text))
    return f"```json\n{escaped}\n```"


def format_table(headers: list[str], rows: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cell or '—' for cell in row)} |" for row in [headers, ["---"] * len(headers), *rows]
    )
