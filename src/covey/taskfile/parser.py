"""Recognises the format of a task file by its content, and reads it."""

from collections.abc import Callable
from pathlib import Path
from typing import IO

import msgspec

from covey.errors import CoveyError
from covey.taskfile.document import Document, read_text
from covey.taskfile.models import TaskFile
from covey.taskfile.readers import (
    backlog_md,
    beads,
    github,
    jira,
    kiro,
    linear,
    openspec,
    speckit,
    tables,
    taskmaster,
)
from covey.taskfile.readers.markdown import read_markdown


class Format(msgspec.Struct, frozen=True):
    """A format of task file. `recognize` is None for Covey's own, which are the fallback for their syntax."""

    label: str
    syntax: str
    read: Callable[[Document, TaskFile], None]
    recognize: Callable[[Document], bool] | None = None


FORMATS = {
    "taskmaster": Format("Task Master", "jsonl", taskmaster.read_taskmaster, taskmaster.is_taskmaster),
    "beads": Format("beads", "jsonl", beads.read_beads, beads.is_beads),
    "github": Format("GitHub issues", "jsonl", github.read_github, github.is_github),
    "backlog": Format("Backlog.md", "markdown", backlog_md.read_backlog_md, backlog_md.is_backlog_md),
    "jira": Format("Jira", "csv", jira.read_jira, jira.is_jira),
    "linear": Format("Linear", "csv", linear.read_linear, linear.is_linear),
    "speckit": Format("spec-kit", "markdown", speckit.read_speckit, speckit.is_speckit),
    "openspec": Format("OpenSpec", "markdown", openspec.read_openspec, openspec.is_openspec),
    "kiro": Format("Kiro", "markdown", kiro.read_kiro, kiro.is_kiro),
    "markdown": Format("a Markdown checklist", "markdown", read_markdown),
    "csv": Format("CSV", "csv", tables.read_csv),
    "jsonl": Format("JSON Lines", "jsonl", tables.read_json_lines),
}
"""By the name that `--format` takes, in the order in which they are tried."""

_SYNTAX_BY_SUFFIX = {".md": "markdown", ".markdown": "markdown", ".csv": "csv", ".tsv": "csv"}
_SYNTAX_BY_SUFFIX |= {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}


def parse_task_file(
    source: IO[bytes],
    name: str,
    file_format: str | None = None,
    *,
    tag: str = "",
    is_plain: bool = False,
    has_path: bool = True,
) -> TaskFile:
    """Parse `source`, whose path is `name`, or `-` for standard input.

    `file_format` is a tool's format, or a syntax within which the tool is recognised. It defaults to the
    syntax that the extension implies. With `is_plain`, no tool is recognised. `tag` is a Task Master tag.
    Without `has_path`, `name` is only a label, and no other file is read.
    """
    file = TaskFile("standard input" if name == "-" else name)
    document = Document(
        read_text(source, file.name), Path(name).resolve() if has_path and name != "-" else None, tag
    )
    suffix = Path(name).suffix.lower()
    requested_format = file_format or _SYNTAX_BY_SUFFIX.get(suffix)
    tool_format = None if is_plain else _recognize_format(document, requested_format)
    file.format = tool_format or requested_format or ("markdown" if suffix == ".txt" else "")
    if not file.format:
        raise CoveyError(
            f"The format of {file.name} is unknown.",
            code="unknown_format",
            hint="Add --format markdown, csv or jsonl.",
        )
    FORMATS[file.format].read(document, file)
    if not (file.rows or file.errors):
        hint = "Write each as `- [ ] Title`." if file.format == "markdown" else ""
        raise CoveyError(f"{file.name} holds no tasks.", code="empty_task_file", hint=hint)
    return file


def parse_task_directory(name: str) -> TaskFile:
    """Parse the Backlog.md tasks in the directory `name`."""
    file = TaskFile(name, format="backlog")
    backlog_md.read_backlog_directory(Path(name).resolve(), file)
    return file


def _recognize_format(document: Document, syntax: str | None) -> str | None:
    for name, candidate in FORMATS.items():
        if syntax in (None, candidate.syntax) and candidate.recognize and candidate.recognize(document):
            return name
    return None
