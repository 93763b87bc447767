"""Tables for sealed jobs, their blobs and runners. The run's lock guards a job's rows."""

from msgspec import Struct

from covey.hub.db.repository import Repository


class Runner(Struct):
    """A registered runner and its public key."""

    # The fingerprint of `public_key`.
    id: str
    public_key: str
    user_id: str
    node_id: str | None
    listed: bool
    seen_at: int


class SealedJob(Struct):
    """The state and progress counters of a sealed job."""

    # The id of the job's run.
    id: str
    state: str = "created"
    tool_hash: str | None = None
    key_fingerprint: str | None = None
    runner_id: str | None = None
    manifest_hash: str | None = None
    uploaded: int = 0
    total: int = 0
    done: int = 0


class SealedKeys(Struct):
    """A job's keys, encrypted to its runner. The row is deleted when the job ends."""

    id: str
    runner_id: str
    box: bytes


class Blob(Struct):
    """An uploaded ciphertext and the state of its execution."""

    id: str
    run_id: str
    user_id: str
    hash: str
    label: str
    size: int
    # None until a manifest lists the blob.
    position: int | None = None
    # The key of the blob's subtask.
    part: str | None = None
    # A worker's node id, or None for the publisher.
    triggered_by: str | None = None
    triggered_at: int | None = None
    # The runner's id, set from the trigger until the result is stored.
    waits_for: str | None = None
    result_hash: str | None = None


runners = Repository("sealed_runners", Runner, indexes=["seen_at"])
sealed_jobs = Repository("sealed_jobs", SealedJob)
sealed_keys = Repository("sealed_keys", SealedKeys)
blobs = Repository(
    "sealed_blobs",
    Blob,
    indexes=["run_id position", "run_id part result_hash", "user_id hash", "waits_for triggered_at position"],
)
