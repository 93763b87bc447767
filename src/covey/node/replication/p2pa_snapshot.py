"""Selects the ops for a P2PA peer's snapshot: all that it would retain, in order of priority."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import cast

from covey.node.state.replica import Change, Replica
from covey.protocol.canonical_json import encode_canonical
from covey.protocol.connection import NegotiatedProtocol
from covey.protocol.crdt.lease import is_held
from covey.protocol.ops import (
    PRESENCE_PREFIX,
    RECORD_PREFIX,
    TASK_PREFIX,
    ClaimEntry,
    Entry,
    Op,
    SetEntry,
    TaskEntry,
)
from covey.protocol.snapshots import MAX_OPS_SENT, P2PA_QUOTAS, get_p2pa_entries, get_quota_name

# Below the 64 MiB that P2PA accepts in one burst.
_MAX_SNAPSHOT_BYTES = 40 * 2**20


class PeerCapacity:
    """Tracks how much of the replica exceeds a P2PA peer's capacity."""

    def __init__(self) -> None:
        self.key_counts: Counter[str] = Counter()
        """The number of keys that count against each P2PA quota."""
        self.unsent_count = 0
        """The number of keys within their quota that did not fit in the snapshot."""

    @property
    def omitted_count(self) -> int:
        return self.unsent_count + sum(
            max(0, count - P2PA_QUOTAS[budget]) for budget, count in self.key_counts.items()
        )

    def apply_change(self, change: Change, now: int) -> None:
        for op, delta in ((change.previous, -1), (change.cell.newest, 1)):
            if op and (budget := get_quota_name(op.entry, now)):
                self.key_counts[budget] += delta


def is_shared(key: str, agreement: NegotiatedProtocol) -> bool:
    return not key.startswith(RECORD_PREFIX) and ("task" in agreement.caps or not key.startswith(TASK_PREFIX))


def build_snapshot(
    replica: Replica, peer_id: str, agreement: NegotiatedProtocol, now: int
) -> tuple[list[Op], PeerCapacity]:
    """Return the ops of the snapshot for `peer_id`, sorted by key, and the capacity that they use."""
    candidates: list[tuple[tuple[bool, bool, int], str, str, list[Entry]]] = []
    for key, _, cell in replica.iter_cells("", active_at=now):
        if is_shared(key, agreement) and (entry := cell.entry) and (budget := get_quota_name(entry, now)):
            priority = _is_active(key, entry, now), budget != "tombstones", entry.hlc.w
            candidates.append((priority, key, budget, get_p2pa_entries(cell, peer_id)))
    ops: list[Op] = []
    size, capacity = 0, PeerCapacity()
    for _, key, budget, entries in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        capacity.key_counts[budget] += 1
        if capacity.key_counts[budget] > P2PA_QUOTAS[budget]:
            continue
        if len(ops) + len(entries) <= MAX_OPS_SENT and size < _MAX_SNAPSHOT_BYTES:
            size += sum(len(encode_canonical(entry)) for entry in entries)
            ops += [Op(key, entry) for entry in entries]
        else:
            capacity.unsent_count += 1
    return sorted(ops, key=lambda op: op.key), capacity


class SetRepair:
    """Finds a set's signed ops to resend, since under `requireSignatures` P2PA drops the merged set."""

    def __init__(self, sent_ops: Iterable[Op], peer_id: str) -> None:
        self._peer_id = peer_id
        merged = (op.key for op in sent_ops if isinstance(op.entry, SetEntry) and not op.entry.sig)
        self._known: dict[str, tuple[set[str], set[str]]] = {key: (set(), set()) for key in merged}

    def record_peer_ops(self, received_ops: Iterable[Op]) -> None:
        for op in received_ops:
            if op.key in self._known and isinstance(op.entry, SetEntry):
                added, removed = self._known[op.key]
                added.update(op.entry.adds, op.entry.removes)
                removed.update(op.entry.removes)

    def iter_missing_ops(self, replica: Replica) -> Iterator[Op]:
        """Yield the signed ops that the peer's snapshot does not reflect, removals first."""
        while self._known:
            key, (added, removed) = self._known.popitem()
            if (members := replica.get_value_cell(key).members) is None:
                continue
            unseen = members.elements.keys() - added
            additions = []
            for op in members.ops:
                entry = cast(SetEntry, op.entry)
                if not entry.sig or entry.hlc.n == self._peer_id:
                    continue
                if not removed.issuperset(entry.removes):
                    yield op
                elif not unseen.isdisjoint(entry.adds):
                    additions.append(op)
            yield from additions


def _is_active(key: str, entry: Entry, now: int) -> bool:
    if isinstance(entry, ClaimEntry):
        return is_held(entry, now)
    return entry.status == "open" if isinstance(entry, TaskEntry) else key.startswith(PRESENCE_PREFIX)
