"""Appends an attempt's events to its transcript, with secrets redacted and sizes bounded."""

import contextlib
import os
import shutil
import threading
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from covey.config.redaction import Redactor
from covey.protocol.canonical_json import replace_surrogates
from covey.system.files import replace_path
from covey.worker.drivers.events import DiagnosticOutput, FileEdit, MessageChunk, ThoughtChunk, ToolCall
from covey.worker.transcript.entries import (
    AttemptEnded,
    CheckFinished,
    Entry,
    Header,
    Note,
    PromptSent,
    TranscriptEvent,
)
from covey.worker.transcript.store import TranscriptQuota

_MAX_CHUNK_LENGTH = 16_384
_MAX_PROMPT_LENGTH = 200_000
_MAX_OUTPUT_LENGTH = 32_000
_MAX_TITLE_LENGTH = 4_000
_MAX_EDIT_COUNT = 100
_MAX_TOTAL_EDIT_LENGTH = 200_000
_CONTEXT_LINE_COUNT = 3

type _Chunk = MessageChunk | ThoughtChunk | DiagnosticOutput


class TranscriptWriter:
    """Thread-safe. A transcript is optional, so an event that cannot be written is dropped."""

    def __init__(self, path: Path, quota: TranscriptQuota, redactor: Redactor) -> None:
        self._path = path
        self._quota = quota
        self._redactor = redactor
        self._lock = threading.Lock()
        self._header = Header(os.getpid())
        self._entry_bytes = 0
        self._has_partial_line = False
        self._withheld_text: dict[type[_Chunk], str] = {}
        """The end of each stream, if it may be the start of a secret that the next chunk completes."""
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with open(path, "xb", opener=_open_private) as file:
                file.write(_encode_line(self._header))
            quota.charge_new_file()

    def write_event(self, event: TranscriptEvent) -> None:
        with self._lock:
            if isinstance(event, MessageChunk | ThoughtChunk | DiagnosticOutput):
                kind = type(event)
                text = self._withheld_text.pop(kind, "") + event.text
                length = self._redactor.count_complete_characters(text)
                self._write_chunks(kind, text[:length])
                self._withheld_text[kind] = text[length:]
                return
            # Other events may arrive in the middle of a stream, but these follow its end.
            if isinstance(event, PromptSent | CheckFinished | AttemptEnded):
                self._flush_streams(MessageChunk, ThoughtChunk, DiagnosticOutput)
            elif isinstance(event, ToolCall) and event.status == "running":
                self._flush_streams(MessageChunk, ThoughtChunk)
            self._append_entry(self._sanitize_event(event))

    def end_turn(self) -> None:
        with self._lock:
            self._flush_streams(MessageChunk, ThoughtChunk, DiagnosticOutput)

    def _flush_streams(self, *kinds: type[_Chunk]) -> None:
        for kind in kinds:
            self._write_chunks(kind, self._withheld_text.pop(kind, ""))

    def _write_chunks(self, kind: type[_Chunk], text: str) -> None:
        text = self._redact_text(text)
        for start in range(0, len(text), _MAX_CHUNK_LENGTH):
            self._append_entry(kind(text[start : start + _MAX_CHUNK_LENGTH]))

    def _sanitize_event(self, event: TranscriptEvent) -> TranscriptEvent:
        def sanitize(text: str, max_length: int) -> str:
            # In this order, since a truncated secret would not be found.
            return _truncate_middle(self._redact_text(text), max_length)

        match event:
            case PromptSent():
                return replace(event, text=sanitize(event.text, _MAX_PROMPT_LENGTH))
            case Note():
                return Note(sanitize(event.text, _MAX_OUTPUT_LENGTH))
            case CheckFinished():
                command = sanitize(event.command, _MAX_TITLE_LENGTH)
                return replace(event, command=command, log=sanitize(event.log, _MAX_OUTPUT_LENGTH))
            case ToolCall():
                edits = event.edits[:_MAX_EDIT_COUNT]
                max_edit_length = _MAX_TOTAL_EDIT_LENGTH // max(len(edits), 1)
                return replace(
                    event,
                    call_id=sanitize(event.call_id, _MAX_TITLE_LENGTH),
                    title=sanitize(event.title, _MAX_TITLE_LENGTH),
                    output=sanitize(event.output, _MAX_OUTPUT_LENGTH),
                    edits=tuple(self._sanitize_edit(edit, max_edit_length) for edit in edits),
                )
        return event

    def _sanitize_edit(self, edit: FileEdit, max_length: int) -> FileEdit:
        old_text, new_text = _trim_unchanged_lines(
            self._redact_text(edit.old_text or ""), self._redact_text(edit.new_text)
        )
        return FileEdit(
            _truncate_middle(self._redact_text(edit.path), _MAX_TITLE_LENGTH),
            None if edit.old_text is None else _truncate_middle(old_text, max_length),
            _truncate_middle(new_text, max_length),
        )

    def _redact_text(self, text: str) -> str:
        return replace_surrogates(self._redactor.redact_text(text))

    def _append_entry(self, event: TranscriptEvent) -> None:
        line = b"\n" * self._has_partial_line + _encode_line(Entry(time.time_ns() // 1_000_000, event))
        with contextlib.suppress(OSError):
            # Opened for each entry and never created, so that a removed transcript stays removed.
            with open(self._path, "r+b", buffering=0) as file:
                file.seek(0, os.SEEK_END)
                written_bytes = file.write(line)
            self._has_partial_line = written_bytes < len(line)
            self._entry_bytes += written_bytes
            if self._entry_bytes > self._quota.max_file_bytes:
                self._drop_older_half()
            self._quota.charge_bytes(written_bytes)

    def _drop_older_half(self) -> None:
        temporary_path = self._path.with_suffix(".tmp")
        try:
            with open(self._path, "rb") as source, open(temporary_path, "wb", opener=_open_private) as target:
                first_position = len(source.readline())
                source.seek(first_position + self._entry_bytes - self._quota.max_file_bytes // 2)
                source.readline()
                dropped_bytes = source.tell() - first_position
                header = replace(self._header, first_offset=self._header.first_offset + dropped_bytes)
                target.write(_encode_line(header))
                shutil.copyfileobj(source, target)
            # The task may have been deleted during the copy.
            if self._path.exists():
                replace_path(temporary_path, self._path)
            self._header, self._entry_bytes = header, self._entry_bytes - dropped_bytes
        finally:
            temporary_path.unlink(missing_ok=True)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _encode_line(value: Header | Entry) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def _truncate_middle(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    half_length = max_length // 2
    return (
        f"{text[:half_length]}\n[{len(text) - 2 * half_length:,} characters omitted]\n{text[-half_length:]}"
    )


def _trim_unchanged_lines(old_text: str, new_text: str) -> tuple[str, str]:
    """Drop the common start and end of both texts, but for some context. An agent may send whole files."""
    lines = [old_text.splitlines(keepends=True), new_text.splitlines(keepends=True)]
    # The first pass trims the start, and the second the end.
    for _ in range(2):
        pairs = enumerate(zip(*lines, strict=False))
        common_count = next((index for index, (old, new) in pairs if old != new), min(map(len, lines)))
        lines = [each[max(0, common_count - _CONTEXT_LINE_COUNT) :][::-1] for each in lines]
    return "".join(lines[0]), "".join(lines[1])
