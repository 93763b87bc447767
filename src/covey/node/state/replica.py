"""The signed ops stored on this node. In order of arrival they form the node's replication stream."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import cast

import msgspec
from msgspec import UNSET

from covey.node.limits import EVICT_AFTER
from covey.node.storage.database import Store, get_key_range
from covey.protocol.canonical_json import Json, compute_short_hash, encode_canonical, parse_json_as
from covey.protocol.crdt.cell import Cell, build_cell, restore_cell
from covey.protocol.crdt.lease import get_expiry
from covey.protocol.crdt.merge_result import REDUNDANT, MergeResult
from covey.protocol.crdt.register import ValueCell
from covey.protocol.hlc import HlcTimestamp, HybridClock, increment_timestamp
from covey.protocol.identity import Identity
from covey.protocol.ops import ClaimEntry, Entry, Op, TaskEntry, ValueEntry
from covey.protocol.signatures import sign_op
from covey.protocol.validation import validate_bounds, validate_op

Clock = Callable[[], int]

_MAX_CACHED_SETS = 64


class Change(msgspec.Struct, frozen=True):
    """An op that the replica has just stored."""

    op: Op
    seq: int
    body: bytes
    cell: Cell
    outcome: MergeResult
    previous: Op | None
    source: object
    """The session that delivered the op, or None for a local write."""


class Replica:
    """Merges ops into the store and notifies the watchers of their keys."""

    def __init__(self, store: Store, identity: Identity, now: Clock, epoch: str) -> None:
        self.epoch = epoch
        self.node_id = identity.node_id
        self.merge_filters: list[Callable[[Op], bool]] = []
        """Called before each merge. An op for which one returns False is discarded."""
        self._store = store
        self._identity = identity
        self._now = now
        self._clock = HybridClock(identity.node_id)
        self._watchers: list[tuple[str, Callable[[Change], None]]] = []
        # Only sets are cached: any other key is rebuilt from a row or two.
        self._set_cache: OrderedDict[str, ValueCell] = OrderedDict()
        self._epoch_is_saved = False
        self.last_seq = 0
        self.erased_op_count = 0

    def load(self) -> None:
        self._set_cache.clear()
        self.last_seq = self._store.read_value("SELECT max(seq) FROM ops") or 0
        self._epoch_is_saved = bool(
            self._store.read_value("SELECT 1 FROM epochs WHERE epoch = ?", self.epoch)
        )

    def watch_prefix(self, prefix: str, watcher: Callable[[Change], None]) -> None:
        self._watchers.append((prefix, watcher))

    def get_cell(self, key: str) -> Cell:
        if key in self._set_cache:
            self._set_cache.move_to_end(key)
            return self._set_cache[key]
        rows = self._store.read("SELECT body FROM ops WHERE key = ?", key).fetchall()
        return self._cache_cell(key, restore_cell(key, [parse_json_as(body, Op) for (body,) in rows]))

    def get_value_cell(self, key: str) -> ValueCell:
        return cast(ValueCell, self.get_cell(key))

    def iter_cells(
        self, prefix: str, *, active_at: int = 0, first_key: str = ""
    ) -> Iterator[tuple[str, int, Cell]]:
        """Yield each key under `prefix` in order, with the sequence number of its latest op and its cell.

        Keys that are evicted by the time `active_at`, or that sort before `first_key`, are skipped.
        """
        lower_bound, upper_bound = get_key_range(prefix)
        rows = self._store.read(
            "SELECT key, seq, retire_at, body FROM ops WHERE key >= ? AND key < ? ORDER BY key",
            max(lower_bound, first_key),
            upper_bound,
        )
        for key, group in itertools.groupby(rows, key=lambda row: row[0]):
            stored = list(group)
            eviction_times = [row[2] for row in stored if row[2] is not None]
            if not eviction_times or max(eviction_times) > active_at:
                yield (
                    key,
                    max(row[1] for row in stored),
                    restore_cell(key, [parse_json_as(row[3], Op) for row in stored]),
                )

    def has_op(self, key: str, op_id: str) -> bool:
        return bool(self._store.read_value("SELECT 1 FROM ops WHERE key = ? AND id = ?", key, op_id))

    def compute_digest(self, prefix: str) -> str:
        """Return a hash of the ids of the ops under `prefix`."""
        sql = "SELECT id FROM ops WHERE key >= ? AND key < ? ORDER BY key, id"
        op_ids = (op_id for (op_id,) in self._store.read(sql, *get_key_range(prefix)))
        return compute_short_hash(" ".join(op_ids).encode())

    def has_at_least_keys(self, prefix: str, count: int) -> bool:
        """Return whether at least `count` keys start with `prefix`."""
        sql = "SELECT DISTINCT key FROM ops WHERE key >= ? AND key < ? LIMIT 1 OFFSET ?"
        return bool(self._store.read_value(sql, *get_key_range(prefix), count - 1))

    def create_stamp_after(self, cell: Cell) -> HlcTimestamp:
        """Return a new stamp that is later than every op in `cell`."""
        stamp, newest = self._clock.next_timestamp(self._now()), cell.newest
        if newest is None or stamp.rank > newest.entry.hlc.rank:
            return stamp
        # The clock does not observe it, so that one key from a fast clock does not affect any other key.
        return increment_timestamp(newest.entry.hlc, stamp.n)

    def create_op(self, key: str, entry: Entry, seat: str = "") -> Op:
        """Create and sign a local op, applying the validation that a peer would."""
        op = Op(key, entry, seat or UNSET)
        validate_op(op)
        op = sign_op(self._identity, op)
        validate_bounds(op.entry)
        return op

    def create_value_op(self, key: str, value: Json, seat: str = "", cell: Cell | None = None) -> Op:
        """Create the op that sets `key` to `value`, or deletes it if `value` is UNSET."""
        stamp = self.create_stamp_after(cell or self.get_cell(key))
        entry = ValueEntry(hlc=stamp, deleted=True) if value is UNSET else ValueEntry(hlc=stamp, value=value)
        return self.create_op(key, entry, seat)

    def put_record(self, key: str, record: object, seat: str = "") -> None:
        """Write `record` as JSON under `key`, or delete the key if `record` is None."""
        self.merge_op(
            self.create_value_op(key, UNSET if record is None else msgspec.to_builtins(record), seat)
        )

    def merge_op(self, op: Op, cell: Cell | None = None, source: object = None) -> MergeResult:
        """Merge `op` into `cell`, which is loaded if omitted. `source` is the session that delivered it."""
        if not all(accepts(op) for accepts in self.merge_filters):
            return REDUNDANT
        cell = cell or self.get_cell(op.key)
        previous = cell.newest
        outcome = cell.merge_op(op)
        if outcome.is_retained:
            self._cache_cell(op.key, cell)
            body = encode_canonical(op)
            self._append_op(op, body)
            for dropped in outcome.dropped_ops:
                self._store.write("DELETE FROM ops WHERE key = ? AND id = ?", op.key, dropped.id)
            change = Change(op, self.last_seq, body, cell, outcome, previous, source)
            for prefix, watcher in self._watchers:
                if op.key.startswith(prefix):
                    watcher(change)
        return outcome

    def erase_op(self, op: Op) -> None:
        """Remove `op` without notifying any watcher. A merge filter must keep it from returning."""
        self._set_cache.pop(op.key, None)
        self.erased_op_count += 1
        self._store.write("DELETE FROM ops WHERE key = ? AND id = ?", op.key, op.id)

    def drop_dominated_set_ops(self) -> None:
        """Drop the additions that an earlier version of Covey retained after their removal."""
        sql = """SELECT DISTINCT key FROM ops WHERE instr(body, CAST('"removes":["' AS BLOB))"""
        for (key,) in self._store.read(sql).fetchall():
            stored_ops = self.get_cell(key).ops
            retained_ids = {op.id for op in build_cell(key, stored_ops).ops}
            for op in stored_ops:
                if op.id not in retained_ids:
                    self.erase_op(op)

    def list_keys(self, prefix: str, *, after_seq: int = 0) -> list[str]:
        """Return the keys under `prefix` that have an op later in the stream than `after_seq`."""
        sql = "SELECT DISTINCT key FROM ops INDEXED BY ops_by_key WHERE key >= ? AND key < ? AND seq > ?"
        return [key for (key,) in self._store.read(sql, *get_key_range(prefix), after_seq)]

    def contains_text(self, prefix: str, text: str) -> bool:
        """Return whether the JSON of an op under `prefix` contains `text`."""
        sql = "SELECT 1 FROM ops WHERE key >= ? AND key < ? AND instr(body, ?)"
        return bool(self._store.read_value(sql, *get_key_range(prefix), text.encode()))

    def is_valid_cursor(self, epoch: str, seq: int) -> bool:
        """Return whether a peer's cursor points into this stream, not one that a wipe or restore ended."""
        number = self._store.read_value("SELECT number FROM epochs WHERE epoch = ?", epoch)
        if number is None:
            return epoch == self.epoch and seq <= self.last_seq
        end = self._store.read_value("SELECT after_seq FROM epochs WHERE number > ? ORDER BY number", number)
        return bool(seq <= (self.last_seq if end is None else end))

    def save_epoch(self) -> None:
        if not self._epoch_is_saved:
            self._store.write("INSERT INTO epochs VALUES (NULL, ?, ?)", self.epoch, self.last_seq)
            self._epoch_is_saved = True

    def list_ops_after(self, seq: int, limit: int) -> list[tuple[int, str, str]]:
        return self._store.read("SELECT seq, key, id FROM ops WHERE seq > ? LIMIT ?", seq, limit).fetchall()

    def get_op_body(self, seq: int) -> bytes | None:
        return cast(bytes | None, self._store.read_value("SELECT body FROM ops WHERE seq = ?", seq))

    def _append_op(self, op: Op, body: bytes) -> None:
        self.save_epoch()
        row = self.last_seq + 1, op.key, op.id, _compute_eviction_time(op.entry), body
        self._store.write("INSERT INTO ops VALUES (?, ?, ?, ?, ?)", *row)
        self.last_seq += 1

    def _cache_cell(self, key: str, cell: Cell) -> Cell:
        if isinstance(cell, ValueCell) and (key in self._set_cache or cell.members):
            self._set_cache[key] = cell
            if len(self._set_cache) > _MAX_CACHED_SETS:
                self._set_cache.popitem(last=False)
        return cell


def read_record[Record](cell: Cell, record_type: type[Record]) -> Record | None:
    """Return the value of `cell` as `record_type`, or None if it is absent, deleted or malformed."""
    entry = cell.newest.entry if cell.newest else None
    if not isinstance(entry, ValueEntry) or entry.deleted:
        return None
    try:
        return msgspec.convert(entry.value, record_type)
    except msgspec.ValidationError, UnicodeError:
        return None


def _compute_eviction_time(entry: Entry) -> int | None:
    if isinstance(entry, ClaimEntry):
        return get_expiry(entry) + EVICT_AFTER
    return entry.hlc.w + EVICT_AFTER if isinstance(entry, TaskEntry) and entry.status != "open" else None
