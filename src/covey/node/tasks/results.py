"""Task results. One too large for a task's entry is stored in chunks, and the entry holds their digest."""

import base64
import hashlib
import zlib
from typing import Annotated

import msgspec
from msgspec import Meta

from covey.errors import CoveyError
from covey.node.limits import MAX_RESULT_BYTES
from covey.node.state.replica import Replica, read_record
from covey.protocol.canonical_json import Json, encode_canonical, get_wire_size, parse_json, to_text
from covey.protocol.ops import RECORD_PREFIX, TASK_PREFIX, TASK_RECORD_PREFIX
from covey.protocol.validation import MAX_INLINE_RESULT_SIZE, validate_depth, validate_values

_CHUNK_PREFIX = RECORD_PREFIX + "chunk/"
# 60,000 bytes in base64.
_CHUNK_BYTES = 45_000
_SALT_BITS = 64
# The worst case: a string in which every character needs the longest escape.
_MAX_JSON_BYTES = 6 * MAX_RESULT_BYTES + 2 + _SALT_BITS
_PREVIEW_LENGTH = 1_000


class ResultManifest(msgspec.Struct, frozen=True):
    """Replaces a chunked result in its task's entry. P2PA peers receive this, but no chunks."""

    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")] = msgspec.field(name="covey:chunked")
    chunks: Annotated[int, Meta(ge=1, le=1000)] = 1
    size: int = 0
    preview: str = ""


class ResultStore:
    """Stores results inline or in compressed chunks, and reassembles them."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._cached_text = "", ""

    def store_result(self, result: Json, seat: str, task_id: str = "") -> Json:
        """Store `result`, and return the value for its task's entry: the result itself or its manifest."""
        validate_values([result])
        text = encode_canonical(result)
        if get_wire_size(text) <= MAX_INLINE_RESULT_SIZE and parse_manifest(result) is None:
            return result
        readable = to_text(result) if isinstance(result, str) else text.decode()
        if (size := len(readable.encode())) > MAX_RESULT_BYTES:
            raise CoveyError(
                f"The result is {size:,} bytes; the limit is {MAX_RESULT_BYTES:,} (8 MiB). The task "
                "is unchanged.",
                code="limit_exceeded",
                hint="Put the bulk in a file or a commit, and complete it with the path.",
                details={"limit": MAX_RESULT_BYTES},
            )
        text += _encode_salt(task_id)
        digest, compressed = hashlib.sha256(text).hexdigest(), zlib.compress(text, 1)
        offsets = range(0, len(compressed), _CHUNK_BYTES)
        for number, start in enumerate(offsets):
            chunk = base64.b64encode(compressed[start : start + _CHUNK_BYTES]).decode()
            self._replica.put_record(f"{_CHUNK_PREFIX}{digest}/{number}", chunk, seat)
        return msgspec.to_builtins(ResultManifest(digest, len(offsets), size, readable[:_PREVIEW_LENGTH]))

    def load_result(self, stored: Json) -> Json:
        manifest = parse_manifest(stored)
        return stored if manifest is None else self._assemble_chunks(manifest)

    def load_text(self, stored: Json) -> str:
        manifest = parse_manifest(stored)
        if manifest is None:
            return to_text(stored)
        # Cached, because an agent reads a large result one page at a time.
        if self._cached_text[0] != manifest.sha256:
            self._cached_text = manifest.sha256, to_text(self._assemble_chunks(manifest))
        return self._cached_text[1]

    def delete_chunks(self, stored: Json) -> bool:
        """Delete the chunks of `stored` unless a task refers to them. Return whether any was deleted."""
        self._cached_text = "", ""
        if (manifest := parse_manifest(stored)) is None:
            return False
        keys = self._replica.list_keys(f"{_CHUNK_PREFIX}{manifest.sha256}/")
        live_keys = [key for key in keys if self._replica.get_value_cell(key).is_live]
        reference = f'"covey:chunked":"{manifest.sha256}"'
        if not live_keys or any(
            self._replica.contains_text(prefix, reference) for prefix in (TASK_PREFIX, TASK_RECORD_PREFIX)
        ):
            return False
        for key in live_keys:
            self._replica.put_record(key, None)
        return True

    def _assemble_chunks(self, manifest: ResultManifest) -> Json:
        keys = (f"{_CHUNK_PREFIX}{manifest.sha256}/{number}" for number in range(manifest.chunks))
        chunks = [read_record(self._replica.get_cell(key), str) for key in keys]
        if missing_count := chunks.count(None):
            raise CoveyError(
                f"{missing_count} of the result's {len(chunks)} parts have not arrived yet.",
                code="try_again",
                hint="Try again shortly.",
            )
        try:
            compressed = b"".join(base64.b64decode(chunk or "") for chunk in chunks)
            text = zlib.decompressobj().decompress(compressed, _MAX_JSON_BYTES)
            if hashlib.sha256(text).hexdigest() == manifest.sha256:
                validate_depth([result := parse_json(text)], 1)
                return result
        except ValueError, zlib.error:
            pass
        raise CoveyError(
            "The result's parts do not match its digest.",
            code="result_corrupt",
            hint="Ask the agent that completed the task.",
        )


def parse_manifest(stored: Json) -> ResultManifest | None:
    if not (isinstance(stored, dict) and "covey:chunked" in stored):
        return None
    try:
        return msgspec.convert(stored, ResultManifest)
    except msgspec.ValidationError, UnicodeError:
        return None


def _encode_salt(task_id: str) -> bytes:
    """Return JSON whitespace that depends on `task_id`, so that two tasks' equal results share no chunks."""
    if not task_id:
        return b""
    bits = int.from_bytes(hashlib.sha256(task_id.encode()).digest())
    return bytes(b" \t"[bits >> index & 1] for index in range(_SALT_BITS))
