"""Adapts a replica for a P2PA peer, which accepts one snapshot for each connection and has small quotas."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec import UNSET

from covey.protocol.canonical_json import encode_canonical, get_wire_size
from covey.protocol.connection import NegotiatedProtocol
from covey.protocol.crdt.cell import Cell
from covey.protocol.crdt.lease import get_expiry
from covey.protocol.frames import (
    MAX_FRAME_OPS,
    MAX_FRAME_SIZE,
    MAX_SNAPSHOT_PARTS,
    OLDEST_VERSION,
    SnapshotFrame,
    encode_op_frame,
)
from covey.protocol.hlc import DAY_MS, MINUTE_MS, SECOND_MS
from covey.protocol.ops import ClaimEntry, Entry, Op, SetEntry, TaskEntry, ValueEntry
from covey.protocol.signatures import verify_op
from covey.protocol.validation import MAX_ENTRY_SIZE, MAX_REMOVES

SNAPSHOT_PART_BYTES = 524_288
MAX_OPS_SENT = 11_000
MAX_OPS_RECEIVED = 11_500
P2PA_QUOTAS = {"keys": 10_000, "claims": 1_000, "tasks": 500, "tombstones": MAX_OPS_SENT}
"""How many entries of each kind P2PA retains."""

_SNAPSHOT_WINDOW_MS = 2 * MINUTE_MS
# Allows for parts that are in flight, or queued at a busy peer.
_WINDOW_MARGIN_MS = 20 * SECOND_MS


def get_quota_name(entry: Entry, now: int) -> str | None:
    """Return the P2PA quota that `entry` counts against, or None if P2PA would have garbage-collected it."""
    is_week_old = entry.hlc.w < now - 7 * DAY_MS
    match entry:
        case ClaimEntry():
            return None if get_expiry(entry) < now - DAY_MS else "claims"
        case TaskEntry():
            return None if is_week_old and entry.status != "open" else "tasks"
        case ValueEntry(deleted=True):
            return None if is_week_old else "tombstones"
    return "keys"


def get_p2pa_entries(cell: Cell, peer_id: str) -> list[Entry]:
    """Return the entries that reproduce `cell` on the P2PA peer `peer_id`, which drops any with its own
    timestamp.
    """
    entry = cell.entry
    if entry is None:
        return []
    if entry.sig is not UNSET:
        return [entry]
    if isinstance(entry, SetEntry):
        other_stamps = [
            op.entry.hlc for op in cell.ops if op.entry.hlc.n != peer_id and op.entry is not entry
        ]
        stamp = (
            max(other_stamps, key=lambda stamp: stamp.rank)
            if entry.hlc.n == peer_id and other_stamps
            else entry.hlc
        )
        return list(_split_set(msgspec.structs.replace(entry, hlc=stamp)))
    return [op.entry for op in cell.ops]


def split_oversized_op(op: Op) -> list[Op]:
    """Split a set op that exceeds the size limit into unsigned ops. P2PA lets a set outgrow the limit and
    sends it whole.
    """
    entry = op.entry
    if not isinstance(entry, SetEntry) or _fits_size_limit(entry) or verify_op(op) == "invalid":
        return [op]
    return [Op(op.key, piece) for piece in _split_set(msgspec.structs.replace(entry, by=UNSET, sig=UNSET))]


class SnapshotSender:
    """Encodes the single snapshot that this node may send on a connection.

    Only a snapshot may carry other nodes' ops. It therefore declares the maximum number of parts, and the
    parts that the replica does not fill carry later ops until P2PA's window closes.
    """

    def __init__(self, negotiated: NegotiatedProtocol, now: int) -> None:
        self._negotiated = negotiated
        self._closes_at = now + _SNAPSHOT_WINDOW_MS - _WINDOW_MARGIN_MS
        self._part_count = 0
        self._op_count = 0

    def has_closed(self, now: int) -> bool:
        return now >= self._closes_at

    def get_remaining_capacity(self, now: int) -> int:
        """Return how many more ops may be sent."""
        if (
            "chunk" not in self._negotiated.caps
            or self.has_closed(now)
            or self._part_count >= MAX_SNAPSHOT_PARTS
        ):
            return 0
        return (MAX_OPS_RECEIVED if "task" in self._negotiated.caps else MAX_OPS_SENT) - self._op_count

    def encode_initial_parts(self, ops: Iterable[Op]) -> list[bytes]:
        """Return the lines that carry `ops`. Empty if the peer does not support parts and they exceed one
        frame.
        """
        encoded_ops = [encode_canonical(op) for op in ops]
        if "chunk" not in self._negotiated.caps:
            line = encode_op_frame("snapshot", encoded_ops, OLDEST_VERSION)
            return (
                [line] if get_wire_size(line) <= MAX_FRAME_SIZE and len(encoded_ops) <= MAX_FRAME_OPS else []
            )
        return [
            self.encode_part(batch)
            for batch in list(split_into_batches(encoded_ops, SNAPSHOT_PART_BYTES)) or [[]]
        ]

    def encode_part(self, encoded_ops: list[bytes]) -> bytes:
        self._part_count += 1
        self._op_count += len(encoded_ops)
        return encode_op_frame(
            "snapshot", encoded_ops, self._negotiated.version, part=self._part_count, of=MAX_SNAPSHOT_PARTS
        )


def split_into_batches(encoded_ops: Iterable[bytes], max_bytes: int) -> Iterator[list[bytes]]:
    """Group `encoded_ops` into batches of at most `max_bytes`, with at least one op in each."""
    batch: list[bytes] = []
    batch_bytes = 0
    for encoded_op in encoded_ops:
        if batch and batch_bytes + len(encoded_op) + 1 > max_bytes:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(encoded_op)
        batch_bytes += len(encoded_op) + 1
    if batch:
        yield batch


class SnapshotReceiver:
    """Tracks the single snapshot that a peer may send on a connection."""

    def __init__(self, now: int) -> None:
        self.is_complete = False
        self.error_reason: str | None = None
        self._deadline = now + _SNAPSHOT_WINDOW_MS
        self._received_parts: set[int] = set()
        self._total_parts = 0
        self._op_count = 0

    def accept_part(self, frame: SnapshotFrame, now: int) -> bool:
        """Record `frame`, and return whether its ops should be merged. A protocol violation sets
        `error_reason`.
        """
        part, total_parts = frame.part or 1, frame.of or 1
        if self.is_complete or now > self._deadline:
            return False
        if part > total_parts or self._total_parts not in (0, total_parts):
            self.error_reason = "malformed"
        elif part in self._received_parts:
            return False
        elif self._op_count + len(frame.ops) > MAX_OPS_RECEIVED:
            self.error_reason = "oversized"
        else:
            self._total_parts = total_parts
            self._op_count += len(frame.ops)
            self._received_parts.add(part)
            self.is_complete = len(self._received_parts) == total_parts
        return self.error_reason is None


def _fits_size_limit(entry: SetEntry) -> bool:
    return len(entry.removes) <= MAX_REMOVES and get_wire_size(encode_canonical(entry)) <= MAX_ENTRY_SIZE


def _split_set(entry: SetEntry) -> Iterator[SetEntry]:
    """Split `entry` to fit the size limit. P2PA rejects a larger entry, but merges several on one key."""
    if _fits_size_limit(entry):
        yield entry
        return
    adds, removes = list(entry.adds.items()), entry.removes
    if len(adds) + len(removes) < 2:
        return
    # Separate removals from additions first, so that neither half is ever empty.
    if adds and removes:
        halves = [([], removes), (adds, [])]
    else:
        middle = (len(adds) + len(removes)) // 2
        halves = [(adds[:middle], removes[:middle]), (adds[middle:], removes[middle:])]
    for half_adds, half_removes in halves:
        yield from _split_set(msgspec.structs.replace(entry, adds=dict(half_adds), removes=half_removes))
