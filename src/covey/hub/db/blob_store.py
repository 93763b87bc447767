"""Content-addressed blobs in a directory or on S3. A blob's name is its SHA-256, so writes are idempotent.

Deletion has two steps, since a transaction may be about to commit a row that references the blob. It is first
moved to the trash, where `read_blob` still finds it. A later sweep deletes or restores it.
"""

import asyncio
import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from obstore.exceptions import BaseError
from obstore.store import LocalStore, from_url

from covey.errors import CoveyError
from covey.hub.db.errors import StoreUnavailableError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

# A request waits for these calls, so they time out long before the library's default of three minutes.
_S3_OPTIONS: dict[str, Any] = {
    "client_options": {"allow_http": True, "connect_timeout": "2s", "read_timeout": "10s"},
    "retry_config": {"max_retries": 2, "retry_timeout": timedelta(seconds=3)},
}
_RETRY_DELAY_SECONDS = 1
_TRANSFER_CONCURRENCY = 8
_LOCAL_BATCH_SIZE = 100
_LIVE_PREFIX, _TRASH_PREFIX = "kept", "aside"


def hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class BlobStore:
    """Stores blobs at `location`: a directory or an s3:// URL."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.namespace = ""
        """The prefix that one database owns, so that hubs sharing a location never sweep each other's blobs.
        """
        self.inherited_namespaces: list[str] = []
        """The prefixes of the databases that this one was copied from. They are only read."""
        self.directory = None if "://" in location else Path(location).expanduser()
        self.is_remote = self.directory is None
        self._remote = None if self.directory else _connect_s3(location)
        self._last_error: str | None = None
        self._retry_at = 0.0
        # A dedicated pool, so that a hung store blocks no other threads.
        self._executor = ThreadPoolExecutor(_TRANSFER_CONCURRENCY, "hub-files")

    @property
    def is_failing(self) -> bool:
        return self._last_error is not None

    def write_blob(self, content: bytes) -> str:
        return self.write_blobs([content])[0]

    def write_blobs(self, contents: Sequence[bytes]) -> list[str]:
        names = list(map(hash_content, contents))
        with self._open_store() as store:
            for name, content in zip(names, contents, strict=True):
                store.put(self._build_path(_LIVE_PREFIX, name), content, use_multipart=False)
            # obstore does not fsync, and a committed row will reference these files.
            if self.directory:
                _fsync_files(self.directory / self.namespace / _LIVE_PREFIX, names)
        return names

    def read_blob(self, name: str) -> bytes:
        with self._open_store() as store:
            # A concurrent sweep may move the blob in either direction.
            for namespace in (self.namespace, *self.inherited_namespaces):
                for prefix in (_LIVE_PREFIX, _TRASH_PREFIX, _LIVE_PREFIX):
                    with contextlib.suppress(FileNotFoundError):
                        return bytes(store.get(f"{namespace}/{prefix}/{name}").bytes())
        raise BlobNotFoundError(f"The file {name} is not in {self.location}/{self.namespace}.")

    async def write_blob_async(self, content: bytes) -> str:
        return await asyncio.wrap_future(self._executor.submit(self.write_blob, content))

    async def write_blobs_async(self, contents: Sequence[bytes]) -> None:
        # A local write is fastest in a large batch, which syncs the directory once.
        batches = itertools.batched(contents, 1 if self.is_remote else _LOCAL_BATCH_SIZE, strict=False)
        futures = (self._executor.submit(self.write_blobs, batch) for batch in batches)
        await asyncio.gather(*map(asyncio.wrap_future, futures))

    async def read_blob_async(self, name: str) -> bytes:
        return await asyncio.wrap_future(self._executor.submit(self.read_blob, name))

    def check_writable(self) -> None:
        """Write a probe object, because a full or read-only store can still be listed."""
        with self._open_store() as store:
            store.put(f"{self.namespace}/probe", b"probe", use_multipart=False)

    def list_readable_blobs(self) -> set[str]:
        """Return the name of every blob that `read_blob` can find."""
        return {
            name
            for namespace in (self.namespace, *self.inherited_namespaces)
            for prefix in (_LIVE_PREFIX, _TRASH_PREFIX)
            for name in self._list_prefix(f"{namespace}/{prefix}")
        }

    def copy_inherited_blob(self, name: str) -> None:
        """Copy the blob `name` into this store's own namespace, unless it is lost."""
        with contextlib.suppress(BlobNotFoundError):
            self.write_blob(self.read_blob(name))

    def list_blobs(self, *, trashed: bool = False) -> dict[str, int]:
        """Return each blob's modification time in epoch ms, by name. With `trashed`, list the trash."""
        return self._list_prefix(f"{self.namespace}/{_TRASH_PREFIX if trashed else _LIVE_PREFIX}")

    def trash_blob(self, name: str) -> None:
        self._move_blob(name, _LIVE_PREFIX, _TRASH_PREFIX)

    def restore_blob(self, name: str) -> None:
        self._move_blob(name, _TRASH_PREFIX, _LIVE_PREFIX)

    def purge_blob(self, name: str) -> None:
        with self._open_store() as store, contextlib.suppress(FileNotFoundError):
            store.delete(self._build_path(_TRASH_PREFIX, name))

    def _list_prefix(self, prefix: str) -> dict[str, int]:
        with self._open_store() as store:
            return {
                file["path"].rpartition("/")[2]: round(file["last_modified"].timestamp() * 1000)
                for batch in store.list(prefix, chunk_size=1000)
                for file in batch
            }

    def _move_blob(self, name: str, source: str, target: str) -> None:
        with self._open_store() as store, contextlib.suppress(FileNotFoundError):
            store.rename(self._build_path(source, name), self._build_path(target, name))

    def _build_path(self, prefix: str, name: str) -> str:
        return f"{self.namespace}/{prefix}/{name}"

    @contextlib.contextmanager
    def _open_store(self) -> Iterator[ObjectStore]:
        """A circuit breaker: after a failure only one call at a time retries, so a dead store cannot block
        every thread.
        """
        if self._last_error:
            if time.monotonic() < self._retry_at:
                raise StoreUnavailableError("files", self._last_error)
            self._retry_at = float("inf")
        try:
            if self.directory:
                self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield self._remote or LocalStore(self.directory)
        except (BaseError, OSError) as error:
            self._last_error = str(error).partition("Debug source")[0] or repr(error)
            raise StoreUnavailableError("files", self._last_error) from None
        else:
            self._last_error = None
        finally:
            self._retry_at = time.monotonic() + _RETRY_DELAY_SECONDS


class BlobNotFoundError(CoveyError):
    """A referenced blob is not in the store."""

    code = "file_missing"


def _connect_s3(location: str) -> ObjectStore:
    if not location.startswith("s3://"):
        raise CoveyError(
            f"hub_files must be a directory or s3://BUCKET/PREFIX, not {location!r}.", code="invalid_setting"
        )
    try:
        return from_url(location, **_S3_OPTIONS)
    except (BaseError, ValueError) as error:
        raise CoveyError(
            f"hub_files must be a directory or s3://BUCKET/PREFIX: {error}", code="invalid_setting"
        ) from None


def _fsync_files(directory: Path, names: Sequence[str]) -> None:
    for name in names:
        with (directory / name).open("rb+", buffering=0) as file:
            os.fsync(file.fileno())
    # Also fsync the directory entries. Windows cannot open a directory.
    if os.name != "nt":
        directory_fd = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(directory_fd)
        finally:
            os.close(directory_fd)
