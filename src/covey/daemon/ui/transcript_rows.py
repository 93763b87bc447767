"""Converts a page of a transcript into the rows that `static/transcript.js` shows."""

from typing import Literal

import msgspec

from covey.daemon.ui.attempts import get_outcome_label
from covey.worker.drivers.events import DiagnosticOutput, MessageChunk, ThoughtChunk, ToolCall, UsageReported
from covey.worker.transcript.display import list_edit_lines, normalize_output, shorten_path
from covey.worker.transcript.entries import AttemptEnded, CheckFinished, Entry, Note, PromptSent
from covey.worker.transcript.reader import Page

RowKind = Literal["message", "thought", "output", "prompt", "tool", "check", "note", "end"]

_STREAM_KINDS: dict[type, RowKind] = {
    MessageChunk: "message",
    ThoughtChunk: "thought",
    DiagnosticOutput: "output",
}


class Row(msgspec.Struct, omit_defaults=True, rename="camel"):
    """`body` and `edits` are shown when the row is expanded. A row replaces one with the same `call_id`."""

    kind: RowKind
    at: int
    text: str
    tone: str = ""
    body: str = ""
    call_id: str = ""
    edits: list[tuple[str, list[str]]] = []
    """The path of each edited file, with the lines of its diff."""


class Batch(msgspec.Struct, omit_defaults=True, rename="camel"):
    """The rows between two offsets. `first` is the offset of the oldest entry that the file still has."""

    rows: list[Row]
    start: int
    end: int
    first: int
    is_last: bool = False
    error_message: str = ""


def build_batch(page: Page) -> Batch:
    rows: list[Row] = []
    for row in filter(None, map(_build_row, page.entries)):
        if rows and row.kind == rows[-1].kind and row.kind in _STREAM_KINDS.values():
            rows[-1].text += row.text
        elif rows and row.call_id and row.call_id == rows[-1].call_id:
            row.at, rows[-1] = rows[-1].at, row
        else:
            rows.append(row)
    for row in rows:
        row.text, row.body = normalize_output(row.text), normalize_output(row.body).rstrip()
    is_last = any(row.kind == "end" for row in rows)
    return Batch(rows, page.start_offset, page.end_offset, page.first_offset, is_last)


def _build_row(entry: Entry) -> Row | None:
    match event := entry.event:
        case MessageChunk() | ThoughtChunk() | DiagnosticOutput():
            return Row(_STREAM_KINDS[type(event)], entry.at, event.text)
        case PromptSent():
            return Row("prompt", entry.at, "Prompt", body=event.text)
        case ToolCall():
            tone = {"running": "working", "completed": "done", "failed": "failed"}[event.status]
            edits = [(shorten_path(edit.path), list_edit_lines(edit)) for edit in event.edits]
            return Row("tool", entry.at, event.title, tone, event.output, event.call_id, edits)
        case CheckFinished():
            text = f"The check {'passed' if event.passed else 'failed'} in {event.seconds:g} s"
            tone = "done" if event.passed else "failed"
            return Row("check", entry.at, text, tone, f"$ {event.command}\n{event.log}")
        case UsageReported():
            # The page shows the totals.
            return None
        case Note():
            return Row("note", entry.at, event.text)
        case AttemptEnded():
            state = get_outcome_label(event.outcome)
            return Row("end", entry.at, f"The attempt ended: {state.label.lower()}", state.tone)
