"""The files of a run: a goal's attachments, and what its workers add."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

from msgspec import Meta, Struct

from covey.hubclient.fields import Id, Name, with_example

MAX_FILE_BYTES = 16 * 2**20
"""The limit for one file, and for the files in one request or response."""
MAX_TOTAL_BYTES = 128 * 2**20
"""The limit for the files that a goal or a step sends."""
MAX_FILES = 10_000
"""The limit for the files of a run. Earlier versions and deleted files do not count."""
MAX_DOWNLOADS = 1000
EXECUTABLE = "executable"
"""The `artifact_type` of a file that has its executable bit set."""


class Attachment(Struct, kw_only=True, omit_defaults=True):
    """Give one of `content` for text, `content_base64` for any bytes, `staged_sha256` and `is_deleted`."""

    filename: Annotated[str, Meta(pattern=r"\S", max_length=500)]
    artifact_type: Name = "file"
    content: Annotated[str | None, with_example("<text>")] = None
    content_base64: bytes | None = None
    staged_sha256: Id | None = None
    """The hash of content that was sent to `/a2a/workspace/stage`."""
    is_deleted: bool = False
    base_id: Name | None = None
    """The `artifact_id` of the version that it replaces, or "" for a new file. If that is not the latest
    version, the request is refused with `files_changed`."""


Attachments = Annotated[list[Attachment], Meta(max_length=2 * MAX_FILES)]


class IgnoreRules(Struct, frozen=True, omit_defaults=True):
    """The patterns of one `.gitignore` file. A worker sends no new file that they match."""

    patterns: list[str]
    directory: str = ""
    """The directory, among the run's files, to which they apply."""
    prefix: str = ""
    """The path to `directory` from the directory of the patterns, if they came from one above it."""
    ignore_case: bool = False


class Contents(Struct):
    contents_base64: Annotated[list[bytes], Meta(max_length=MAX_FILES)]


class Downloads(Struct):
    task_id: Annotated[Id, with_example("<task_id>")]
    artifact_ids: Annotated[list[Id], Meta(max_length=MAX_DOWNLOADS)]


class Upload(Attachment, kw_only=True):
    session_id: Id | None = None
    task_id: Annotated[Id | None, with_example("<task_id>")] = None


class WorkspaceRef(Struct):
    session_id: Id | None = None
    task_id: Annotated[Id | None, with_example("<task_id>")] = None


class ArtifactRef(Struct):
    artifact_id: Id


class ArtifactView(Struct):
    artifact_id: str
    filename: str
    """A label that its uploader chose. Never use it as a path unchecked."""
    artifact_type: str
    size: int
    sha256: str
    node_id: str | None
    """None for the owner's files."""
    task_id: str
    created_at: str
    latest: bool = True
    """False once a later file has the same name, or it is deleted."""


class ArtifactContent(ArtifactView, omit_defaults=True):
    content: str | None = None
    content_base64: bytes | None = None


class Artifacts(Struct):
    artifacts: list[ArtifactView]


def iter_batches[Item](items: Iterable[Item], get_size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Split `items` into lists that each fit in one request or response."""
    batch: list[Item] = []
    batch_bytes = 0
    for item in items:
        if batch and (len(batch) == MAX_DOWNLOADS or batch_bytes + get_size(item) > MAX_FILE_BYTES):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += get_size(item)
    if batch:
        yield batch


def iter_download_batches(files: Iterable[ArtifactView]) -> Iterator[list[ArtifactView]]:
    return iter_batches(files, lambda file: file.size)
