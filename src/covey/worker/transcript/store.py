"""The directory of transcripts: its file names, its size limit, and the erasure of deleted tasks."""

import contextlib
import mmap
import os
import re
import threading
from collections.abc import Collection
from pathlib import Path

import msgspec

from covey.config.state_directory import StateDirectory
from covey.protocol.canonical_json import compute_short_hash
from covey.worker.transcript.entries import Entry, Note

TRANSCRIPT_DIRECTORY = "transcripts"

_MIN_CHARGED_BYTES = 32 * 1024
"""What a smaller file counts as. It bounds the number of files."""
_ATTEMPT_FRACTION = 1 / 8
_PRUNE_INTERVAL_FRACTION = 1 / 32
_PRUNED_FRACTION = 7 / 8
"""Pruning leaves room for what several workers may write before they next prune."""
# Inside a JSON string, these quotes would be escaped.
_PROMPT_START = re.compile(rb'"event":\{"type":"prompt","quoted_task_ids":(\[[^\]]*\])')
_ERASED_PROMPT = Note("prompt erased: it quoted a deleted task")


class TranscriptStore:
    """Locates and erases the transcripts in `state_directory`."""

    def __init__(self, state_directory: StateDirectory) -> None:
        self.directory = Path(state_directory.get_path(TRANSCRIPT_DIRECTORY))

    def get_path(self, task_id: str, attempt_id: str) -> Path:
        return self.directory / f"{_hash_task_id(task_id)}-{attempt_id}.jsonl"

    def erase_tasks(self, task_ids: Collection[str]) -> None:
        """Remove the transcripts of `task_ids`, and blank the prompts that quote them in the others."""
        hashes = set(map(_hash_task_id, task_ids))
        for entry in self.list_files():
            # Another process may prune or compact the file meanwhile.
            with contextlib.suppress(FileNotFoundError):
                if entry.name.partition("-")[0] in hashes:
                    os.unlink(entry.path)
                elif entry.stat().st_size:
                    _erase_prompts(entry.path, set(task_ids))

    def list_files(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.directory) as entries:
                return [entry for entry in entries if entry.is_file(follow_symlinks=False)]
        except FileNotFoundError, NotADirectoryError:
            return []


class TranscriptQuota:
    """Keeps `store` within `max_megabytes` by removing the files that were written longest ago."""

    def __init__(self, store: TranscriptStore, max_megabytes: int) -> None:
        self.store = store
        self._max_total_bytes = max_megabytes * 1_000_000
        self.max_file_bytes = int(self._max_total_bytes * _ATTEMPT_FRACTION)
        self._lock = threading.Lock()
        self._bytes_until_prune = 0

    def charge_new_file(self) -> None:
        self.charge_bytes(_MIN_CHARGED_BYTES)

    def charge_bytes(self, byte_count: int) -> None:
        """Count `byte_count` written bytes, and prune if that is due. Thread-safe."""
        with self._lock:
            self._bytes_until_prune -= byte_count
            if self._bytes_until_prune >= 0:
                return
            self._bytes_until_prune = int(self._max_total_bytes * _PRUNE_INTERVAL_FRACTION)
        self._prune_files()

    def _prune_files(self) -> None:
        files = []
        for entry in self.store.list_files():
            with contextlib.suppress(FileNotFoundError):
                # On Windows, the directory's own copy of a size may be out of date.
                status = os.stat(entry.path)
                files.append((status.st_mtime_ns, max(status.st_size, _MIN_CHARGED_BYTES), entry.path))
        remaining_bytes = self._max_total_bytes * _PRUNED_FRACTION
        for _, size, path in sorted(files, reverse=True):
            remaining_bytes -= size
            if remaining_bytes < 0:
                with contextlib.suppress(OSError):
                    os.unlink(path)


def _hash_task_id(task_id: str) -> str:
    """An id may be "..", or differ from another only in case, so it cannot be part of a file name."""
    return compute_short_hash(task_id.encode())


def _erase_prompts(path: str, task_ids: set[str]) -> None:
    """Overwrite each prompt that quotes one of `task_ids` with a line of its length, so no offset changes."""
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for match in _PROMPT_START.finditer(content):
            start, end = content.rfind(b"\n", 0, match.start()) + 1, content.find(b"\n", match.end())
            if task_ids.isdisjoint(match[1].decode(errors="replace").split('"')):
                continue
            length = (len(content) if end < 0 else end) - start
            try:
                at = msgspec.json.decode(content[start : start + length], type=Entry).at
            except msgspec.DecodeError, UnicodeError:
                at = 0
            file.seek(start)
            file.write(msgspec.json.encode(Entry(at, _ERASED_PROMPT))[:length].ljust(length))
