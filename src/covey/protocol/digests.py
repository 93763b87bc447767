"""The three digests by which replicas are compared. Each takes its rows sorted by key."""

from collections.abc import Iterable

import msgspec
from msgspec import UNSET, UnsetType

from covey.protocol.canonical_json import compute_short_hash
from covey.protocol.ops import ClaimEntry, TaskEntry, encode_unsigned_entry


class Digest(msgspec.Struct, frozen=True):
    """The digests of a replica's state, claims and tasks."""

    state: str
    claims: str
    tasks: str | UnsetType = UNSET

    def matches(self, other: Digest) -> bool:
        return (self.state, self.claims, self.tasks or "") == (other.state, other.claims, other.tasks or "")


def compute_state_digest(document: Iterable[tuple[str, bytes]]) -> str:
    """Hash `document`, which pairs each key with its canonical value. No key needs escaping."""
    return compute_short_hash(
        b"{%b}" % b",".join([b'"%b":%b' % (key.encode(), text) for key, text in document])
    )


def compute_claims_digest(claims: Iterable[tuple[str, ClaimEntry]]) -> str:
    rows = (
        f"{key}|{claim.gen}|{claim.hlc.w}|{claim.hlc.c}|{claim.hlc.n}|{claim.ttl}|{bool(claim.released):d}"
        for key, claim in claims
    )
    return compute_short_hash("\n".join(rows).encode(errors="replace"))


def compute_task_digest(task: TaskEntry) -> str:
    return compute_short_hash(encode_unsigned_entry(task))


def compute_tasks_digest(digests: Iterable[tuple[str, str]]) -> str:
    rows = "\n".join(f"{key}|{digest}" for key, digest in digests)
    return compute_short_hash(rows.encode()) if rows else ""
