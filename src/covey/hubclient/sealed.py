"""Sealed compute messages for publishers, workers and runners. None holds plaintext or a key."""

import hashlib
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from covey.hubclient.fields import MAX_RESULT_BYTES, Description, Id, Keywords, Name, Title, with_example

SEALED_ROLE = "sealed"
"""The role of a subtask that only asks its holder to trigger a tool."""
MAX_BLOBS = 10_000
MAX_BLOB_BYTES = 16 * 2**20
MAX_TOOL_BYTES = 2**20
MAX_CONCURRENT_RUNS = 10
MAX_BATCH = 100
IV_BYTES, TAG_BYTES = 12, 16
CIPHER_OVERHEAD_BYTES = IV_BYTES + TAG_BYTES

Hash = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z"), with_example("0" * 64)]
BlobPosition = Annotated[int, Meta(ge=0, le=MAX_BLOBS)]
WaitMs = Annotated[int, Meta(ge=0, le=55_000)]
BlobData = Annotated[bytes, Meta(max_length=MAX_BLOB_BYTES + CIPHER_OVERHEAD_BYTES)]
JobState = Literal["created", "ready", "running", "completed", "failed"]
Objection = Literal["wrong_key", "bad_manifest", "bad_tool", "unknown_publisher"]

OBJECTION_MESSAGES: dict[Objection, str] = {
    "wrong_key": "The runner could not open the keys, or the tool with them.",
    "bad_manifest": "The runner was given a manifest that the publisher did not sign for this task.",
    "bad_tool": "The runner was given a tool other than the one in the manifest.",
    "unknown_publisher": "The runner does not serve this publisher. Start it with --publisher and the "
    "fingerprint that `covey sealed id` prints on the publisher's machine.",
}


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def has_batch_capacity(batch: list[bytes]) -> bool:
    """Return whether a request with `batch` can take one more ciphertext of the maximum size."""
    return len(batch) < MAX_BATCH and sum(map(len, batch)) < 2**20


class Manifest(Struct, frozen=True):
    """Binds each ciphertext to its task and place. It travels as the exact bytes that were signed."""

    task_id: Id
    tool_hash: Hash
    blob_hashes: Annotated[list[Hash], Meta(min_length=1, max_length=MAX_BLOBS)]
    version: Literal[1] = 1


# Publishers.


class NewJob(Struct):
    title: Title
    body: Description = ""
    signals: Keywords = ""
    org_id: Id | None = None


class JobCreated(Struct):
    task_id: str = field(name="taskId")
    status: JobState


class BlobUpload(Struct):
    """`data_base64` is IV, tag, ciphertext; or IV, ciphertext, tag; or lacks what is given apart in hex."""

    privacy_task_id: Id
    data_base64: BlobData
    label: Name = "blob"
    encryption: Literal["aes-256-gcm"] = "aes-256-gcm"
    iv: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{24}\Z")] | None = None
    auth_tag: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{32}\Z")] | None = None


class BatchUpload(Struct):
    privacy_task_id: Id
    blobs_base64: Annotated[list[BlobData], Meta(max_length=MAX_BATCH)]


class BlobView(Struct):
    blob_id: str
    hash: str
    label: str
    size: int


class Blobs(Struct):
    blobs: list[BlobView]


class ToolUpload(Struct):
    privacy_task_id: Id
    logic_base64: Annotated[
        bytes, Meta(min_length=CIPHER_OVERHEAD_BYTES, max_length=MAX_TOOL_BYTES + CIPHER_OVERHEAD_BYTES)
    ]
    key_fingerprint: Hash | None = None


class ToolRegistered(Struct):
    tool_id: str


class HandOver(Struct):
    privacy_task_id: Id
    runner_id: Id
    sealed_keys_base64: Annotated[bytes, Meta(max_length=2**21)]
    manifest_base64: Annotated[bytes, Meta(max_length=2**20)]


class JobRef(Struct):
    task_id: Id


class JobStatus(Struct):
    status: JobState
    progress: float
    """From 0 to 1."""
    done: int
    total: int
    reason: str | None = None


class Dispatched(Struct):
    status: JobState
    workers: int
    """How many nodes that could trigger the tool are online."""


class Chunk(Struct):
    position: int
    blob_id: str
    result_key: str
    result_hash: str


class Index(Struct):
    encrypted_result_base64: bytes
    """A job's only result or, if it has several, `chunks` as JSON."""
    result_hash: str
    chunks: list[Chunk]


class ResultsWanted(Struct):
    task_id: Id
    start: BlobPosition = 0
    wait_ms: WaitMs = 0


class Results(Struct):
    job: JobStatus
    results_base64: list[bytes]
    """From `start` on, up to the first that is not ready."""


class HashQuery(Struct):
    hash: Hash


class Exists(Struct):
    exists: bool


class ToolTemplate(Struct):
    name: str
    description: str
    source: str


class ToolTemplates(Struct):
    templates: list[ToolTemplate]


# Workers.


class Execute(Struct, rename={"tool_id": "toolId", "blob_id": "blobId"}):
    tool_id: Id
    blob_id: Id
    wait_ms: WaitMs = 25_000


class Executed(Struct, rename="camel"):
    status: Literal["running", "completed"]
    result_key: str | None
    result_hash: str | None


class ExecuteAll(Struct):
    task_id: Id
    """A subtask's id or, for the publisher, the job's."""
    wait_ms: WaitMs = 25_000


class Triggered(Struct):
    done: int
    total: int
    finished: bool


# Runners.


class RunnerKey(Struct):
    public_key: Annotated[bytes, Meta(min_length=32, max_length=32), with_example("A" * 43 + "=")]
    listed: bool = True
    """False for a runner that only its own user may see."""


class RunnerView(Struct):
    runner_id: str
    public_key: bytes
    fingerprint: str


class Runners(Struct):
    runners: list[RunnerView]


class RunnerPoll(Struct):
    runner_id: Id
    busy: Annotated[list[Id], Meta(max_length=MAX_BATCH)] = []
    """The blobs that it has in hand."""
    holding: Annotated[list[Id], Meta(max_length=1000)] = []
    """The jobs whose keys it has."""
    room: Annotated[int, Meta(ge=0, le=MAX_BATCH)] = 1
    wait_ms: WaitMs = 0


class Order(Struct):
    task_id: str
    blob_id: str
    position: int
    data_base64: bytes


class Orders(Struct):
    orders: list[Order]
    ended: list[str]
    """Jobs whose keys it should forget."""


class Consignment(Struct):
    sealed_keys_base64: bytes
    manifest_base64: bytes
    logic_base64: bytes


class SealedResult(Struct):
    blob_id: Id
    data_base64: Annotated[bytes, Meta(min_length=CIPHER_OVERHEAD_BYTES, max_length=MAX_RESULT_BYTES + 2**20)]


class Delivery(Struct):
    task_id: Id
    results: Annotated[list[SealedResult], Meta(max_length=MAX_BATCH)]


class JobRefused(Struct):
    task_id: Id
    objection: Objection
