"""A commit's archive as files of a run. One over the limit for a file is split into numbered chunks."""

import itertools
from collections.abc import Iterable

from covey.hubclient.files import MAX_FILE_BYTES, ArtifactView, Attachment
from covey.protocol.repository_runs import BUNDLE_TYPE


def split_archive(filename: str, content: bytes) -> list[Attachment]:
    """Return `content` as the files `filename`, `filename`.2 and so on. The last is never full."""
    return [
        Attachment(
            filename=_get_chunk_name(filename, index),
            artifact_type=BUNDLE_TYPE,
            content_base64=content[offset : offset + MAX_FILE_BYTES],
        )
        for index, offset in enumerate(range(0, len(content) + 1, MAX_FILE_BYTES))
    ]


def select_chunks(files: Iterable[ArtifactView], filename: str) -> list[ArtifactView]:
    """Return those of `files` that make up the archive `filename`, in order."""
    latest, chunks = {file.filename: file for file in files if file.latest}, []
    for index in itertools.count():
        if chunk := latest.get(_get_chunk_name(filename, index)):
            chunks.append(chunk)
        if chunk is None or chunk.size < MAX_FILE_BYTES:
            break
    return chunks


def _get_chunk_name(filename: str, index: int) -> str:
    return f"{filename}.{index + 1}" if index else filename
