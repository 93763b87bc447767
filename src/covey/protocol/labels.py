"""Sanitizes and shortens text for one line of Markdown or a terminal."""

import re
from collections.abc import Sequence

from covey.protocol.canonical_json import replace_surrogates, truncate_utf16

MAX_LABEL_LENGTH = 64

_MARKUP = re.compile(r"[`*_\[\]()<>|\\#]")
_CONTROLS_AND_SPACES = re.compile(
    "[\x00-\x20\x7f-\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]+"
)


def to_single_line(text: str) -> str:
    return _CONTROLS_AND_SPACES.sub(" ", replace_surrogates(text)).strip(" ")


def format_names(names: Sequence[str], limit: int = 10) -> str:
    """Join the first `limit` of `names`, followed by a count of the rest."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def sanitize_label(text: str) -> str:
    return truncate_utf16(to_single_line(_MARKUP.sub("", text)), MAX_LABEL_LENGTH) or "unnamed-peer"


def format_unique_label(label: str, fingerprint: str, all_labels: list[str]) -> str:
    """Return `label`, with its node's fingerprint if `all_labels` has it more than once."""
    return f"{label} ({fingerprint})" if all_labels.count(label) > 1 else label
