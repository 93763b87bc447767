"""Turns the lines of a diff into HTML, with their syntax and their changed parts marked."""

import functools
import html
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from markupsafe import Markup
from pygments.lexers import find_lexer_class_for_filename
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String

from covey.web.diff_parser import FileDiff

MAX_LINE_LENGTH = 5_000
_MAX_LEXED_LINE_LENGTH = 500
"""Some lexers take quadratic time in the length of a line."""
_CLASS_BY_TOKEN_TYPE = {
    Comment: "c",
    Comment.Preproc: "k",
    Keyword: "k",
    Keyword.Constant: "n",
    Operator.Word: "k",
    String: "s",
    Number: "n",
    Name.Builtin: "n",
    Name.Constant: "n",
    Name.Attribute: "n",
    Name.Function: "f",
    Name.Class: "f",
    Name.Decorator: "f",
    Name.Tag: "t",
    Generic.Heading: "n",
    Generic.Subheading: "n",
}
# Control characters, and the invisible ones that make code read differently from how it runs.
_HIDDEN_CHARACTER = re.compile(
    r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060\u2066-\u2069\ufeff\ud800-\udfff]"
)
_WORD = re.compile(r"\w+|\W")

type _Tokens = list[tuple[str, str]]
"""The CSS class and the text of each part of a line."""


def render_text(text: str) -> Markup:
    """Escape the single line `text`, and show each hidden character as its code point."""
    return Markup(_escape_text(text))


def render_lines(file: FileDiff, highlighted_count: int | None = None) -> list[str]:
    """Return the HTML of each line of `file`. Only the first `highlighted_count` are highlighted."""
    rendered: list[str] = []
    pairs = (pair for hunk in file.hunks for pair in itertools.pairwise([*hunk.lines, " "]))
    terminated_lines = (line for line, following in pairs if "\\" not in (line[0], following[0]))
    # In a file that mixes line endings, a carriage return may be the only change.
    suffix = "\r" * all(line.endswith("\r") for line in terminated_lines)
    for hunk in file.hunks:
        lines = [line.removesuffix(suffix) for line in hunk.lines]
        count = len(lines) if highlighted_count is None else max(0, highlighted_count - len(rendered))
        if count:
            rendered += _highlight_lines(lines[:count], _find_lexer(file.path.rpartition("/")[2]))
        rendered += map(_render_plain_line, lines[count:])
    return rendered


@functools.lru_cache(maxsize=256)
def _find_lexer(file_name: str) -> Any:
    lexer_class = find_lexer_class_for_filename(file_name)
    return lexer_class and lexer_class()


def _highlight_lines(lines: Sequence[str], lexer: Any) -> Iterator[str]:
    tokens: dict[int, _Tokens] = {}
    # Each side is valid code by itself, and the two interleaved are not.
    for marker in {line[0] for line in lines} & {"+", "-"} or {"+"} if lexer else ():
        indexes = [index for index, line in enumerate(lines) if line[0] in (" ", marker)]
        texts = [lines[index][1:] * (len(lines[index]) <= _MAX_LEXED_LINE_LENGTH) for index in indexes]
        for index, line_tokens in zip(indexes, _iter_line_tokens(lexer, texts), strict=False):
            if marker == "+" or index not in tokens:
                tokens[index] = line_tokens
    changed_ranges = dict(_iter_changed_ranges(lines))
    for index, line in enumerate(lines):
        line_tokens = tokens.get(index, [])
        if len(line) > MAX_LINE_LENGTH:
            yield _render_plain_line(line)
            continue
        # A lexer must not change what the reviewer reads.
        if "".join(text for _, text in line_tokens) != line[1:]:
            line_tokens = [("", line[1:])]
        if index in changed_ranges:
            start, end = changed_ranges[index]
            slices = ((0, start), (start, end), (end, len(line)))
            before, changed, after = (_render_tokens(_slice_tokens(line_tokens, *each)) for each in slices)
            yield f"{before}<mark>{changed}</mark>{after}"
        else:
            yield _render_tokens(line_tokens)


def _iter_line_tokens(lexer: Any, texts: Sequence[str]) -> Iterator[_Tokens]:
    tokens: _Tokens = []
    for _, token_type, value in lexer.get_tokens_unprocessed("\n".join(texts) + "\n"):
        css_class = _get_css_class(token_type)
        for index, part in enumerate(value.split("\n")):
            if index:
                yield tokens
                tokens = []
            if tokens and tokens[-1][0] == css_class:
                tokens[-1] = css_class, tokens[-1][1] + part
            elif part:
                tokens.append((css_class, part))


@functools.cache
def _get_css_class(token_type: Any) -> str:
    return _CLASS_BY_TOKEN_TYPE.get(token_type) or _get_css_class(token_type.parent) if token_type else ""


def _iter_changed_ranges(lines: Sequence[str]) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield the index and the changed range of each line that replaces, or is replaced by, a similar one."""
    runs = [
        (marker, list(indexes))
        for marker, indexes in itertools.groupby(range(len(lines)), lambda index: lines[index][0])
    ]
    for (old_marker, old_indexes), (new_marker, new_indexes) in itertools.pairwise(runs):
        if (old_marker, new_marker) != ("-", "+") or len(old_indexes) != len(new_indexes):
            continue
        for pair in zip(old_indexes, new_indexes, strict=True):
            old, new = (_WORD.findall(lines[index][1:MAX_LINE_LENGTH]) for index in pair)
            prefix = _list_common_prefix(old, new)
            suffix = _list_common_prefix(old[len(prefix) :][::-1], new[len(prefix) :][::-1])
            start, suffix_length = sum(map(len, prefix)), sum(map(len, suffix))
            if "".join([*prefix, *suffix]).strip():
                ends = {index: len(lines[index]) - 1 - suffix_length for index in pair}
                yield from ((index, (start, end)) for index, end in ends.items() if end > start)


def _list_common_prefix(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _slice_tokens(tokens: _Tokens, start: int, end: int) -> _Tokens:
    sliced, offset = [], 0
    for css_class, text in tokens:
        if part := text[max(start - offset, 0) : max(end - offset, 0)]:
            sliced.append((css_class, part))
        offset += len(text)
    return sliced


def _render_tokens(tokens: _Tokens) -> str:
    return "".join(
        f'<span class="{css_class}">{_escape_text(text)}</span>' if css_class else _escape_text(text)
        for css_class, text in tokens
    )


def _render_plain_line(line: str) -> str:
    if (excess := len(line) - MAX_LINE_LENGTH) > 0:
        return f'{_escape_text(line[1:MAX_LINE_LENGTH])}<span data-note="{excess:,} more characters"></span>'
    return _escape_text(line[1:])


def _escape_text(text: str) -> str:
    return _HIDDEN_CHARACTER.sub(
        lambda match: f'<span data-note="U+{ord(match[0]):04X}"></span>', html.escape(text, quote=False)
    )
