"""Reads a transcript in pages, forward or backward, while it is being written or afterwards."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from covey.errors import CoveyError
from covey.system import is_process_running
from covey.worker.transcript.entries import Entry, Header

PAGE_BYTES = 512 * 1024

_MAX_HEADER_BYTES = 4096
_MAX_LINE_BYTES = 8 * 1024 * 1024
"""More than the writer's longest line. It bounds the memory that a damaged file needs."""

_decode_entry = msgspec.json.Decoder(Entry).decode


class Page(msgspec.Struct, frozen=True):
    """The entries from `start_offset` up to `end_offset`, at which the next page starts."""

    entries: list[Entry]
    start_offset: int
    end_offset: int
    first_offset: int
    """The offset of the oldest entry that the file still has."""


class TranscriptReader:
    """Holds no open file between calls. Each raises CoveyError `transcript_not_found` if `path` is gone."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read_page(self, offset: int = 0, max_bytes: int = PAGE_BYTES) -> Page:
        """Return about `max_bytes` of entries from `offset`, or from the oldest one if that was dropped."""
        with self._open_file() as (file, header, shift):
            start_offset = max(offset, header.first_offset)
            file.seek(start_offset + shift)
            entries, byte_count = _read_entries(file, max_bytes)
        return Page(entries, start_offset, start_offset + byte_count, header.first_offset)

    def read_tail(self, max_bytes: int = PAGE_BYTES, *, before_offset: int | None = None) -> Page:
        """Return about `max_bytes` of the last entries, or of those that precede `before_offset`."""
        with self._open_file() as (file, header, shift):
            first_position, end_position = file.tell(), os.fstat(file.fileno()).st_size
            if before_offset is not None:
                end_position = max(first_position, min(end_position, before_offset + shift))
            start_position = _find_line_start(file, first_position, end_position - max_bytes)
            file.seek(start_position)
            entries, byte_count = _read_entries(file, end_position - start_position)
        start_offset = start_position - shift
        return Page(entries, start_offset, start_offset + byte_count, header.first_offset)

    def is_writer_running(self) -> bool:
        """Return whether the process that created the file exists."""
        with self._open_file() as (_, header, _):
            return is_process_running(header.writer_pid)

    @contextlib.contextmanager
    def _open_file(self) -> Iterator[tuple[BinaryIO, Header, int]]:
        """Yield the file after its header, the header, and the file position of offset 0."""
        try:
            with open(self._path, "rb") as file:
                header = msgspec.json.decode(file.readline(_MAX_HEADER_BYTES), type=Header)
                yield file, header, file.tell() - header.first_offset
        except FileNotFoundError:
            raise CoveyError(f"{self._path} does not exist.", code="transcript_not_found") from None
        except msgspec.DecodeError, UnicodeError:
            raise CoveyError(f"{self._path} has no valid header.", code="transcript_damaged") from None


def _read_entries(file: BinaryIO, max_bytes: int) -> tuple[list[Entry], int]:
    """Return the entries that start within `max_bytes`, and their size. Skip any line that is invalid."""
    entries, byte_count = [], 0
    while byte_count < max_bytes:
        line = file.readline(_MAX_LINE_BYTES)
        # The writer has not finished this line.
        if not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES:
            break
        byte_count += len(line)
        try:
            entries.append(_decode_entry(line))
        except msgspec.DecodeError, UnicodeError:
            continue
    return entries, byte_count


def _find_line_start(file: BinaryIO, first_position: int, position: int) -> int:
    """Return the start of the line that contains `position`, but not less than `first_position`."""
    lowest_position = max(first_position, position - _MAX_LINE_BYTES)
    while position > lowest_position:
        block_start = file.seek(max(lowest_position, position - 65_536))
        if (index := file.read(position - block_start).rfind(b"\n")) >= 0:
            return block_start + index + 1
        position = block_start
    return lowest_position
