"""An op is a key and the entry written to it. Entries are stored exactly as their author signed them."""

import functools
from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from covey.protocol.canonical_json import Json, compute_short_hash, encode_canonical
from covey.protocol.hlc import HlcTimestamp
from covey.protocol.identity import derive_node_id

PRESENCE_PREFIX = "@agent/"
CLAIM_PREFIX = "@claim/"
TASK_PREFIX = "@task/"
RECORD_PREFIX = "@covey/"
"""Covey's own records: outside the document, and never exchanged with P2PA."""
TASK_RECORD_PREFIX = RECORD_PREFIX + "task/"

TaskStatus = Literal["open", "cancelled", "failed", "done"]


class _Entry(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    hlc: HlcTimestamp
    by: str | UnsetType = UNSET
    sig: str | UnsetType = UNSET


class ValueEntry(_Entry, frozen=True, kw_only=True, tag="lww"):
    """A last-write-wins value, or its tombstone."""

    value: Json = UNSET
    deleted: bool | UnsetType = UNSET


class SetEntry(_Entry, frozen=True, kw_only=True, tag="orset"):
    """Tagged additions to and removals from an add-wins set."""

    adds: dict[str, Json]
    removes: list[str]
    floor: HlcTimestamp | UnsetType = UNSET


class ClaimEntry(_Entry, frozen=True, kw_only=True, tag="claim"):
    """A lease of generation `gen` that lasts `ttl` milliseconds."""

    gen: int
    ttl: int
    released: bool | UnsetType = UNSET
    note: str | UnsetType = UNSET


class TaskEntry(_Entry, frozen=True, kw_only=True, tag="task", rename="camel"):
    """A task's description, status and result."""

    status: TaskStatus
    attempts: int
    title: str
    priority: int
    created_by: str
    created_at: int
    detail: str | UnsetType = UNSET
    needs: list[str] | UnsetType = UNSET
    deps: list[str] | UnsetType = UNSET
    result: Json = UNSET
    last_error: str | UnsetType = UNSET


Entry = ValueEntry | SetEntry | ClaimEntry | TaskEntry


class Vouch(msgspec.Struct, frozen=True):
    """A signed statement by node `by` that its paired P2PA node `peer` sent it this unsigned entry."""

    by: str
    peer: str
    sig: str


class Actor(msgspec.Struct, frozen=True, order=True, gc=False):
    """An agent: a seat on a node. A P2PA node has no seats."""

    node: str
    seat: str = ""

    def __str__(self) -> str:
        return f"{self.node}/{self.seat}" if self.seat else self.node

    @classmethod
    def from_address(cls, address: str) -> Actor:
        node, _, seat = address.partition("/")
        return cls(node, seat)


class Op(msgspec.Struct, frozen=True, dict=True):
    """One write to one key."""

    key: str
    entry: Entry
    # These fields are outside the entry, because P2PA treats an unknown signed field as a forgery.
    seat: str | UnsetType = UNSET
    vouch: Vouch | UnsetType = UNSET

    @functools.cached_property
    def id(self) -> str:
        """A hash that distinguishes this op from the others on its key."""
        return compute_short_hash(encode_canonical(self.entry))

    @property
    def is_first_party(self) -> bool:
        """Whether the op comes from its author rather than from a node that vouches for it."""
        return self.vouch is UNSET

    @property
    def actor(self) -> Actor:
        if self.vouch is UNSET:
            return Actor(self.entry.hlc.n, self.seat or "")
        return Actor(derive_node_id(self.vouch.peer))


def get_entry_value(entry: ValueEntry) -> Json:
    return None if entry.value is UNSET else entry.value


def encode_unsigned_entry(entry: Entry) -> bytes:
    """Return the canonical JSON of `entry` without its signature."""
    return encode_canonical(msgspec.structs.replace(entry, by=UNSET, sig=UNSET))
