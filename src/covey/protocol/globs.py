"""Glob patterns for file reservations, and whether two of them can match the same file.

`*` and `?` match within a path segment, and `**` matches any number of directories. Brackets are literal, as
in `app/[id]/page.tsx`. Matching is case-insensitive, as on macOS and Windows.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import takewhile

ItemMatcher = Callable[[str, str], bool]

_WILDCARD = re.compile(r"[*?]")


def is_glob(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def get_literal_prefix(pattern: str) -> str:
    """Return the segments of `pattern` before its first wildcard, each followed by a slash."""
    literal = ""
    for segment in _split_segments(pattern):
        if is_glob(segment):
            break
        literal += segment + "/"
    return literal


def patterns_overlap(first: str, second: str) -> bool:
    """Return whether some path matches both `first` and `second`."""
    return _sequences_overlap(_split_segments(first), _split_segments(second), "**", _segments_overlap)


def pattern_contains(outer: str, inner: str) -> bool:
    """Return whether `outer` matches every path that `inner` does. Conservative: False for `*?` and `?*`."""
    return _match_sequence(_split_segments(outer), _split_segments(inner), "**", _segment_contains)


def _split_segments(pattern: str) -> list[str]:
    return unicodedata.normalize("NFC", pattern).casefold().split("/")


def _segments_overlap(first: str, second: str) -> bool:
    if first == second or not is_glob(first + second):
        return first == second
    return _sequences_overlap(first, second, "*", lambda a, b: a == b or "?" in (a, b))


def _segment_contains(outer: str, inner: str) -> bool:
    return inner != "**" and _match_sequence(
        outer, inner, "*", lambda a, b: a == b or (a == "?" and b != "*")
    )


def _sequences_overlap(
    first: Sequence[str], second: Sequence[str], star: str, items_match: ItemMatcher
) -> bool:
    """Return whether some sequence matches both `first` and `second`. `star` matches any run of items."""
    if star not in first:
        return _match_sequence(second, first, star, items_match)
    if star not in second:
        return _match_sequence(first, second, star, items_match)
    # Each star can absorb the whole middle of the other pattern, so only the two ends can conflict.
    ends = zip(first, second, strict=False), zip(reversed(first), reversed(second), strict=False)
    return all(items_match(a, b) for end in ends for a, b in takewhile(lambda pair: star not in pair, end))


def _match_sequence(
    pattern: Sequence[str], items: Sequence[str], star: str, items_match: ItemMatcher
) -> bool:
    pattern_index = item_index = 0
    backtrack: tuple[int, int] | None = None
    while item_index < len(items):
        if pattern_index < len(pattern) and pattern[pattern_index] == star:
            pattern_index += 1
            backtrack = pattern_index, item_index + 1
        elif pattern_index < len(pattern) and items_match(pattern[pattern_index], items[item_index]):
            pattern_index, item_index = pattern_index + 1, item_index + 1
        # The latest star consumes one more item; earlier stars never need to.
        elif backtrack is not None:
            pattern_index, item_index = backtrack
            backtrack = pattern_index, item_index + 1
        else:
            return False
    return all(rest == star for rest in pattern[pattern_index:])
