"""Prints a transcript's entries as text or as JSON lines. No control character reaches the terminal."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

import click

from covey.cli.commands.usage import format_local_time
from covey.cli.output import print_json, sanitize_text
from covey.operations.results import AttemptView
from covey.protocol.usage import Usage, sum_usage
from covey.worker.drivers.events import (
    DiagnosticOutput,
    FileEdit,
    MessageChunk,
    ThoughtChunk,
    ToolCall,
    UsageReported,
)
from covey.worker.transcript.display import list_edit_lines, normalize_output, shorten_path
from covey.worker.transcript.entries import AttemptEnded, CheckFinished, Entry, Note, PromptSent

_LABEL_WIDTH = 8
_INDENT = " " * (len("00:00:00  ") + _LABEL_WIDTH)
_STREAM_LABELS = {MessageChunk: "agent", ThoughtChunk: "thought", DiagnosticOutput: "stderr"}
_LABEL_COLORS = {"prompt": "blue", "agent": "cyan", "tool": "yellow", "failed": "red", "passed": "green"}
_DIFF_COLORS = {"+": "green", "-": "red"}


class Printer(Protocol):
    """Receives one attempt's heading and entries, and then the next attempt's."""

    def print_heading(self, attempt: AttemptView) -> None: ...

    def print_entries(self, entries: Sequence[Entry]) -> None: ...

    def end_line(self) -> None:
        """End an unfinished line, before other output."""


class JsonPrinter:
    """Each line is an entry, with the number of its attempt."""

    def __init__(self) -> None:
        self._attempt_number = 0

    def print_heading(self, attempt: AttemptView) -> None:
        self._attempt_number = attempt.number

    def print_entries(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            print_json({"attempt": self._attempt_number, "at": entry.at, "event": entry.event})

    def end_line(self) -> None:
        """Every line is whole."""


class TextPrinter:
    """An agent's text is always indented, so it cannot imitate the time and label of another entry."""

    def __init__(self) -> None:
        self._stream_label = ""
        self._is_line_open = False
        self._running_call_id: str | None = None
        """The call whose start is the last entry that was printed."""
        self._printed_changes: dict[str, list[str]] = {}
        self._turn_usage: Usage | None = None
        """Agents report usage several times for each response, so it is printed once for each turn."""
        self._usage_at_ms = 0

    def print_heading(self, attempt: AttemptView) -> None:
        self._stream_label, self._running_call_id = "", None
        heading = f"Attempt {attempt.number} of {attempt.task_id}, by {attempt.agent}"
        click.secho(_clean_line(f"{heading}, started {format_local_time(attempt.started_at)}"), bold=True)

    def print_entries(self, entries: Sequence[Entry]) -> None:
        if entries:
            click.echo("".join(text for entry in entries for text in self._format_entry(entry)), nl=False)

    def end_line(self) -> None:
        click.echo(self._close_line() + self._flush_usage(), nl=False)

    def _format_entry(self, entry: Entry) -> Iterator[str]:
        if isinstance(event := entry.event, UsageReported):
            usage = Usage(event.input_tokens, event.output_tokens, event.cost_usd)
            self._turn_usage, self._usage_at_ms = sum_usage([self._turn_usage or Usage(), usage]), entry.at
            return
        running_call_id, self._running_call_id = self._running_call_id, None
        if isinstance(event, MessageChunk | ThoughtChunk | DiagnosticOutput):
            yield self._format_chunk(entry.at, _STREAM_LABELS[type(event)], event.text)
            return
        yield self._close_line()
        self._stream_label = ""
        if isinstance(event, PromptSent | CheckFinished | AttemptEnded):
            self._usage_at_ms = entry.at
            yield self._flush_usage()
        format_block = functools.partial(_format_block, entry.at)
        match event:
            case PromptSent():
                yield format_block("prompt", event.text)
            case Note():
                yield format_block("covey", event.text)
            case ToolCall():
                yield from self._format_tool_call(
                    entry.at, event, follows_start=event.call_id == running_call_id
                )
            case CheckFinished():
                text = f"the check, in {event.seconds:g} s: {event.command}\n{event.log}"
                yield format_block("passed" if event.passed else "failed", text)
            case AttemptEnded():
                yield format_block("end", event.outcome)

    def _format_chunk(self, at_ms: int, label: str, text: str) -> str:
        if label != self._stream_label:
            prefix, self._stream_label = self._close_line() + _format_prefix(at_ms, label), label
        else:
            prefix = "" if self._is_line_open else _INDENT
        text = _clean_text(text)
        self._is_line_open = not text.endswith("\n")
        return (
            prefix + text.removesuffix("\n").replace("\n", f"\n{_INDENT}") + "\n" * (not self._is_line_open)
        )

    def _format_tool_call(self, at_ms: int, call: ToolCall, *, follows_start: bool) -> Iterator[str]:
        if call.status == "failed" or not follows_start:
            label = {"running": "tool", "completed": "result", "failed": "failed"}[call.status]
            yield _format_block(at_ms, label, call.title)
        changes = _list_changes(call.edits)
        if changes != self._printed_changes.pop(call.call_id, []):
            for edit in call.edits:
                yield from _format_edit(edit)
        if call.status == "running":
            self._running_call_id, self._printed_changes[call.call_id] = call.call_id, changes
        if output := _clean_text(call.output).rstrip():
            yield "".join(f"{_INDENT}| {line}\n" for line in output.split("\n"))

    def _flush_usage(self) -> str:
        usage, self._turn_usage = self._turn_usage, None
        return "" if usage is None else _format_block(self._usage_at_ms, "usage", _describe_usage(usage))

    def _close_line(self) -> str:
        was_open, self._is_line_open = self._is_line_open, False
        return "\n" * was_open


def _clean_text(text: str) -> str:
    return sanitize_text(normalize_output(text))


def _clean_line(text: str) -> str:
    return _clean_text(text).replace("\n", " ")


def _format_prefix(at_ms: int, label: str) -> str:
    clock_time = time.strftime("%H:%M:%S", time.localtime(at_ms // 1000))
    return f"{clock_time}  {click.style(label.ljust(_LABEL_WIDTH), fg=_LABEL_COLORS.get(label))}"


def _format_block(at_ms: int, label: str, text: str) -> str:
    return _format_prefix(at_ms, label) + _clean_text(text).rstrip().replace("\n", f"\n{_INDENT}") + "\n"


def _list_changes(edits: Sequence[FileEdit]) -> list[str]:
    """Return the changed lines. A finished call may repeat its edits with other paths and more context."""
    return [line for edit in edits for line in ["", *list_edit_lines(edit)] if line[:1] in ("", "+", "-")]


def _format_edit(edit: FileEdit) -> Iterator[str]:
    verb = "wrote" if edit.old_text is None else "edited"
    yield f"{_INDENT}{verb} {_clean_line(shorten_path(edit.path))}\n"
    for line in list_edit_lines(edit):
        yield f"{_INDENT}{click.style(_clean_line(line), fg=_DIFF_COLORS.get(line[:1]))}\n"


def _describe_usage(usage: Usage) -> str:
    counts = {"input": usage.input_tokens, "output": usage.output_tokens}
    parts = [f"{count:,} {name} tokens" for name, count in counts.items() if count is not None]
    return ", ".join(parts + [usage.format_cost()] * (usage.cost_usd is not None))
