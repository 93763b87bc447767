"""A user's comments on the lines of a commit, and the text in which an agent receives them."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from covey.protocol.canonical_json import encode_compact

MAX_COMMENT_COUNT = 200
MAX_COMMENT_LENGTH = 4_000
MAX_CODE_LENGTH = 10_000
_MAX_QUOTED_LENGTH = 2_000
_MAX_PART_LENGTH = 7_500
"""A longer text is not put in an agent's prompt, but in a file that the prompt names."""


class ReviewComment(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """A comment on the lines from `line` to `end_line`, whose content is `code`."""

    path: Annotated[str, Meta(min_length=1, max_length=1_000)]
    line: Annotated[int, Meta(ge=0)] = 0
    """0 for a comment on the whole file."""
    end_line: Annotated[int, Meta(ge=0)] = 0
    side: Literal["old", "new"] = "new"
    """`old` if the lines were removed, and so are numbered as before the change."""
    code: Annotated[str, Meta(max_length=2 * MAX_CODE_LENGTH)] = ""
    """Senders truncate it to MAX_CODE_LENGTH, which redaction may then exceed."""
    text: Annotated[str, Meta(pattern=r"\S", max_length=MAX_COMMENT_LENGTH)]


ReviewComments = Annotated[list[ReviewComment], Meta(max_length=MAX_COMMENT_COUNT)]


def format_review(commit: str, text: str, comments: Sequence[ReviewComment]) -> list[str]:
    """Return the review of `commit` in parts that each fit in an instruction. No comment is split."""
    heading = f"I reviewed your commit {commit[:12]}, and request changes."
    parts = ["\n\n".join(filter(None, [heading, text.strip()]))]
    for paragraph in map(_format_comment, comments):
        if len(parts[-1]) + len(paragraph) > _MAX_PART_LENGTH:
            parts.append(f"My review of commit {commit[:12]} continues.")
        parts[-1] += f"\n\n{paragraph}"
    return parts


def fence_text(text: str) -> str:
    """Wrap `text` in a code fence that is longer than any inside it, so that it cannot close the fence."""
    fence = "`" * (1 + max(map(len, re.findall("`{3,}", text)), default=2))
    return f"{fence}\n{text}\n{fence}"


def _format_comment(comment: ReviewComment) -> str:
    # An agent chose the path and wrote the code, so neither may read as the user's words.
    location = encode_compact(comment.path).decode()
    if comment.line:
        is_range = comment.end_line > comment.line
        location += f", lines {comment.line}-{comment.end_line}" if is_range else f", line {comment.line}"
        location += " of the old version, which you removed" * (comment.side == "old")
    code = comment.code[:_MAX_QUOTED_LENGTH] + "…" * (len(comment.code) > _MAX_QUOTED_LENGTH)
    paragraphs = (f"### On {location}", code and fence_text(code), comment.text.strip())
    return "\n".join(filter(None, paragraphs))
