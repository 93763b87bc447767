"""Validation of peers' ops before they are merged into the replica."""

import re
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec

from covey.node.limits import PEER_LIMIT_FACTOR
from covey.node.state.journal import Journal, JournalEntry
from covey.node.state.replica import Change, Clock, Replica
from covey.node.storage.database import Store, get_key_range
from covey.node.storage.quota import DiskQuota
from covey.protocol.canonical_json import encode_canonical, parse_json_as
from covey.protocol.crdt.add_wins_set import MAX_ELEMENTS
from covey.protocol.crdt.cell import Cell, restore_cell
from covey.protocol.crdt.register import ValueCell
from covey.protocol.crdt.task import TaskCell
from covey.protocol.deletion import DELETION_PREFIX
from covey.protocol.events import EntryKind
from covey.protocol.identity import Identity, derive_node_id
from covey.protocol.ops import (
    CLAIM_PREFIX,
    PRESENCE_PREFIX,
    RECORD_PREFIX,
    TASK_PREFIX,
    TASK_RECORD_PREFIX,
    Actor,
    Op,
    SetEntry,
    TaskEntry,
    ValueEntry,
)
from covey.protocol.signatures import verify_op, vouch_for_op
from covey.protocol.validation import MAX_TTL_MS, MalformedError, get_earliest_accept_time, validate_bounds

MAX_FUTURE_OPS = 50_000
# Presence records stay in memory, and every change to a task reads all its ops and records.
MAX_PRESENCE_RECORDS = 2_000
MAX_OPS_PER_TASK = 256
MAX_RECORDS_PER_TASK = 1_000

_TASK_RECORD_PATTERN = re.compile(re.escape(TASK_RECORD_PREFIX) + "[^/]*/")

RejectionReason = Literal["forged", "unsigned", "out of bounds", "stamped in the future", "no room"]


class IngestResult(msgspec.Struct):
    """The number of ops stored, and the keys of the rejected ops by reason."""

    stored_count: int = 0
    rejected_keys: dict[RejectionReason, list[str]] = {}


class OpValidator:
    """Checks each op's signature, bounds, stamp and capacity, and merges those that pass."""

    def __init__(
        self,
        store: Store,
        replica: Replica,
        journal: Journal,
        quota: DiskQuota,
        identity: Identity,
        now: Clock,
        *,
        require_signatures: bool,
        has_capacity_for: Callable[[str], bool],
    ) -> None:
        self.record_filters: dict[str, Callable[[Op, str], bool]] = {}
        """By key prefix, a predicate of the op and the peer's key: whether to accept a Covey record."""
        self.quota_exempt_prefixes: list[str] = []
        """Prefixes of records that are accepted even over the disk quota. Their filters bound them."""
        self._store = store
        self._replica = replica
        self._journal = journal
        self._quota = quota
        self._identity = identity
        self._now = now
        self._require_signatures = require_signatures
        self._has_capacity_for = has_capacity_for
        self._future_op_count = 0
        replica.watch_prefix("", self._charge_author)

    def load(self) -> None:
        self._future_op_count = self._store.read_value("SELECT count(*) FROM early_ops")

    def ingest_covey_ops(self, ops: Iterable[Op], peer_key: str, source: object) -> IngestResult:
        result = IngestResult()
        for op in ops:
            if not op.key.startswith(RECORD_PREFIX) or self._passes_filters(op, peer_key):
                self._ingest_op(op, source, result, is_from_covey=True)
        return self._audit_rejections(result, peer_key)

    def ingest_p2pa_ops(self, ops: Iterable[Op], peer_key: str, source: object) -> IngestResult:
        """Merge `ops` from a P2PA peer.

        P2PA strips the signature from whatever it merges, so this node vouches that it received those from
        `peer_key`.
        """
        result = IngestResult()
        for received in ops:
            op = Op(received.key, received.entry)
            if op.key.startswith(RECORD_PREFIX):
                continue
            if op.entry.by or op.entry.sig:
                self._ingest_op(op, source, result)
            elif self._would_change_state(op):
                self._ingest_op(vouch_for_op(self._identity, op, peer_key), source, result)
        return self._audit_rejections(result, peer_key)

    def record_audit_entry(self, kind: EntryKind, peer_key: str, text: str, keys: Iterable[str] = ()) -> None:
        # Otherwise a peer could fill the disk with the audit entries of its rejected ops.
        if not self._quota.is_in_reserve:
            entry = JournalEntry(kind, Actor(derive_node_id(peer_key)), text=text, keys=tuple(keys))
            self._journal.append_entry(entry, is_event=False)

    def merge_due_ops(self) -> None:
        if self._future_op_count:
            due = self._store.read("SELECT rowid, body FROM early_ops WHERE due <= ? LIMIT 1000", self._now())
            for rowid, body in due.fetchall():
                self._future_op_count -= self._store.write("DELETE FROM early_ops WHERE rowid = ?", rowid)
                self._replica.merge_op(parse_json_as(body, Op), source=self)

    def has_future_ops(self, keys: list[str]) -> bool:
        """Return whether a future-stamped op is pending on one of `keys`. A key ending in "/" is a prefix."""
        return bool(self._future_op_count) and any(map(self._has_future_op, keys))

    def _has_future_op(self, key: str) -> bool:
        if not key.endswith("/"):
            return bool(self._store.read_value("SELECT 1 FROM early_ops WHERE key = ?", key))
        # One op stamped years ahead must not leave a whole prefix unconfirmed until then.
        sql = "SELECT 1 FROM early_ops WHERE key >= ? AND key < ? AND due < ?"
        return bool(self._store.read_value(sql, *get_key_range(key), self._now() + MAX_TTL_MS))

    def _passes_filters(self, op: Op, peer_key: str) -> bool:
        return all(
            record_filter(op, peer_key)
            for prefix, record_filter in self.record_filters.items()
            if op.key.startswith(prefix)
        )

    def _ingest_op(
        self, op: Op, source: object, result: IngestResult, *, is_from_covey: bool = False
    ) -> None:
        if self._replica.has_op(op.key, op.id):
            return
        cell = self._replica.get_cell(op.key)
        rejection = (
            self._validate_op(op) or self._check_quota(op, cell) or self._defer_if_future(op, is_from_covey)
        )
        if rejection is None and not self._is_within_limits(op, cell):
            rejection = "no room"
        if rejection is None:
            result.stored_count += self._replica.merge_op(op, cell, source).is_retained
        else:
            result.rejected_keys.setdefault(rejection, []).append(op.key)

    def _charge_author(self, change: Change) -> None:
        if change.source is not None:
            self._quota.charge_node(change.op.actor.node, len(change.body))

    def _check_quota(self, op: Op, cell: Cell) -> RejectionReason | None:
        if self._quota.has_room_for(op.actor.node) or op.key.startswith(tuple(self.quota_exempt_prefixes)):
            return None
        if op.key.startswith(DELETION_PREFIX) and cell.newest is None:
            task_key = TASK_PREFIX + op.key.removeprefix(DELETION_PREFIX)
            return None if self._replica.get_cell(task_key).ops else "no room"
        entry = op.entry
        is_deletion = isinstance(entry, ValueEntry) and entry.deleted and entry.value is msgspec.UNSET
        return None if is_deletion and isinstance(cell, ValueCell) and cell.is_live else "no room"

    def _is_within_limits(self, op: Op, cell: Cell) -> bool:
        if isinstance(cell, TaskCell) and len(cell.ops) >= MAX_OPS_PER_TASK:
            return False
        if isinstance(cell, ValueCell) and cell.members and isinstance(op.entry, SetEntry) and op.entry.adds:
            return len(cell.members.elements) < MAX_ELEMENTS * PEER_LIMIT_FACTOR
        if cell.newest is not None:
            return True
        if op.key.startswith(PRESENCE_PREFIX):
            return not self._replica.has_at_least_keys(PRESENCE_PREFIX, MAX_PRESENCE_RECORDS)
        if records := _TASK_RECORD_PATTERN.match(op.key):
            return not self._replica.has_at_least_keys(records[0], MAX_RECORDS_PER_TASK)
        return self._has_capacity_for(op.key)

    def _validate_op(self, op: Op) -> RejectionReason | None:
        try:
            validate_bounds(op.entry)
        except MalformedError:
            return "out of bounds"
        signature_status = verify_op(op)
        if signature_status == "invalid":
            return "forged"
        return (
            None
            if signature_status == "valid" or (signature_status == "vouched" and self._may_be_vouched(op))
            else "unsigned"
        )

    def _may_be_vouched(self, op: Op) -> bool:
        if op.key.startswith(RECORD_PREFIX):
            return False
        if isinstance(op.entry, SetEntry | TaskEntry):
            return True
        # A lease or presence record acts for the node in its stamp, so only that node may be its source.
        is_for_other_node = op.entry.hlc.n != op.actor.node and op.key.startswith(
            (PRESENCE_PREFIX, CLAIM_PREFIX)
        )
        return not self._require_signatures and not is_for_other_node

    def _defer_if_future(self, op: Op, is_from_covey: bool) -> RejectionReason | None:
        due = get_earliest_accept_time(op.entry, is_from_covey=is_from_covey)
        if due <= self._now():
            return None
        if self._future_op_count >= MAX_FUTURE_OPS:
            return "no room"
        row = op.key, op.id, due, encode_canonical(op)
        self._future_op_count += self._store.write(
            "INSERT OR IGNORE INTO early_ops VALUES (?, ?, ?, ?)", *row
        )
        self._quota.charge_node(op.actor.node, len(row[3]))
        return "stamped in the future"

    def _would_change_state(self, op: Op) -> bool:
        """Return whether `op` changes its cell. Every snapshot repeats the merged form of ops already stored
        with signatures.
        """
        cell = self._replica.get_cell(op.key)
        if isinstance(cell, ValueCell) and cell.members and isinstance(op.entry, SetEntry):
            return cell.members.would_change(op.entry)
        return restore_cell(op.key, cell.ops).merge_op(op).status != "ignored"

    def _audit_rejections(self, result: IngestResult, peer_key: str) -> IngestResult:
        for reason, keys in result.rejected_keys.items():
            self.record_audit_entry("rejected", peer_key, reason, keys)
        return result
