"""Moves uploads out of transactions, so that no database lock is held while waiting for a slow blob store."""

from covey.hub.db.blob_store import BlobStore, hash_content

_MAX_DIRECT_WRITES = 16
"""A transaction writes this many blobs to a local store itself, which is cheaper than running it twice."""


class UploadRequiredError(Exception):
    """Rolls back a transaction whose rows reference blobs that are not uploaded yet."""


class PendingUploads:
    """Buffers the blob writes of one operation, which is retried after they are uploaded.

    The first attempt validates the request, so a rejected request uploads nothing.
    """

    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self._contents: dict[str, bytes] = {}
        self._pending_names: set[str] = set()
        self._direct_writes_left = 0 if store.is_remote else _MAX_DIRECT_WRITES

    def write_blob(self, content: bytes) -> str:
        if (name := hash_content(content)) not in self._contents:
            if self._direct_writes_left:
                self._direct_writes_left -= 1
                self._store.write_blob(content)
            else:
                self._pending_names.add(name)
            self._contents[name] = content
        return name

    def read_blob(self, name: str) -> bytes:
        return self._contents[name] if name in self._contents else self._store.read_blob(name)

    def require_uploaded(self) -> None:
        if self._pending_names:
            raise UploadRequiredError

    async def upload_pending(self) -> None:
        first, *others = (self._contents[name] for name in self._pending_names)
        # Upload the first blob alone, since the store allows only one call after a failure.
        await self._store.write_blob_async(first)
        await self._store.write_blobs_async(others)
        self._pending_names.clear()
