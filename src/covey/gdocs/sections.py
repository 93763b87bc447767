"""The document's four sections, and the escaping that distinguishes an agent's text from a user's."""

import re
from typing import Literal, get_args

import msgspec

from covey.errors import CoveyError
from covey.protocol.canonical_json import compute_short_hash, replace_surrogates

Section = Literal["status", "plan", "human", "agent_log"]

HEADINGS: dict[Section, str] = {
    "status": "## Status",
    "plan": "## Plan",
    "human": "## HUMAN directives",
    "agent_log": "## Agent log",
}
AGENT_LINE_PREFIX = "│"
"""Starts each line that an agent wrote, so that none can be a heading or a directive, wherever it ends up."""

MAX_CHARACTERS = 100_000
MAX_LINES = 1_000

_SECTION_BY_HEADING = {heading: section for section, heading in HEADINGS.items()}
# Google drops most control characters and the private use area, which would shift every later index.
# Bidirectional controls could move `AGENT_LINE_PREFIX` to the other end of its line.
_UNWRITABLE_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ue000-\uf8ff\u202a-\u202e\u2066-\u2069]")


class Outline(msgspec.Struct, frozen=True):
    """A document's title and the text of each section."""

    title: str | None
    bodies: dict[Section, str]

    @property
    def directives(self) -> str:
        lines = (line for line in self.bodies["human"].split("\n") if not line.startswith(AGENT_LINE_PREFIX))
        return "\n".join(lines).strip("\n")


def parse_heading(line: str) -> Section | None:
    return _SECTION_BY_HEADING.get(line.strip())


def parse_outline(text: str) -> Outline:
    lines = text.replace("\r\n", "\n").split("\n")
    bodies: dict[Section, list[str]] = {section: [] for section in get_args(Section)}
    body: list[str] = []
    for line in lines:
        if section := parse_heading(line):
            body = bodies[section]
        else:
            body.append(line)
    first_line = next((line.strip() for line in lines if line.strip()), None)
    title = None if first_line in _SECTION_BY_HEADING else first_line
    return Outline(title, {section: "\n".join(body).strip("\n") for section, body in bodies.items()})


def hash_directives(directives: str) -> str:
    return compute_short_hash(replace_surrogates(directives).encode())


def format_agent_lines(content: str, first_line_prefix: str = "") -> list[str]:
    """Validate `content` and split it into prefixed paragraphs. `first_line_prefix` precedes the first line's
    text.
    """
    if len(content) > MAX_CHARACTERS or len(lines := content.strip().splitlines()) > MAX_LINES:
        raise CoveyError(
            f"The document takes up to {MAX_CHARACTERS:,} characters and {MAX_LINES:,} lines at a time. "
            "Publish a summary."
        )
    lines = [sanitize_line(line) for line in lines]
    if not any(line.strip() for line in lines):
        raise CoveyError('"content" is blank. Pass the text to publish.')
    lines[0] = first_line_prefix + lines[0]
    return [f"{AGENT_LINE_PREFIX} {line}".rstrip() for line in lines]


def sanitize_line(line: str) -> str:
    return _UNWRITABLE_PATTERN.sub("", replace_surrogates(line))
