"""A session with a P2PA node: one snapshot each way, then updates with each side's own writes."""

import asyncio
import itertools
from collections import deque

import msgspec
from msgspec import UNSET

from covey.node.replication.connection import Connection
from covey.node.replication.covey_session import CoveySession
from covey.node.replication.p2pa_snapshot import PeerCapacity, SetRepair, build_snapshot, is_shared
from covey.node.replication.session import RESYNC_REASON, Session, SessionDependencies
from covey.node.state.replica import Change
from covey.protocol.canonical_json import encode_canonical
from covey.protocol.connection import ProtocolConnection
from covey.protocol.frames import (
    AckFrame,
    Frame,
    MessageFrame,
    SnapshotFrame,
    UpdateFrame,
    encode_frame,
    encode_op_frame,
)
from covey.protocol.hlc import MINUTE_MS, SECOND_MS
from covey.protocol.ops import PRESENCE_PREFIX, Op
from covey.protocol.rate_limit import TokenBucket
from covey.protocol.snapshots import (
    SNAPSHOT_PART_BYTES,
    SnapshotReceiver,
    SnapshotSender,
    split_into_batches,
    split_oversized_op,
)

_MAX_BACKLOG_BYTES = 64 * 1024 * 1024
# Each repair costs P2PA a pass over the whole set.
_MAX_REPAIRS = 1_000
_RETRY_SECONDS = 0.02
_SNAPSHOT_TIMEOUT = 5 * SECOND_MS
# P2PA considers an agent offline after five minutes.
_PRESENCE_RESYNC_DELAY = 4 * MINUTE_MS


class P2paSession(Session):
    """A session that uses plain P2PA frames, paced to stay within P2PA's rate limits."""

    def __init__(
        self, connection: Connection, link: ProtocolConnection, services: SessionDependencies
    ) -> None:
        super().__init__(connection, link, services)
        now = services.now()
        self._incoming_snapshot = SnapshotReceiver(now)
        self._outgoing_snapshot = SnapshotSender(link.negotiated, connection.opened_at)
        self._capacity = PeerCapacity()
        self._repair = SetRepair((), self.peer_id)
        self._lines: deque[bytes] = deque()
        self._updates: list[bytes] = []
        self._relayed: list[bytes] = []
        self._has_unrelayed_writes = self._has_unrelayed_presence = False
        self._backlog_bytes = 0
        self._send_handle: asyncio.Handle | None = None
        # P2PA disconnects a sender of over 100 lines or 8 MiB a second, so stay well under both.
        self._line_budget = TokenBucket(400, per_second=80, now=now)
        self._byte_budget = TokenBucket(48 * 2**20, per_second=6 * 2**20, now=now)
        # It also rewrites its whole file for each frame of ops, so in a burst those are few and large.
        self._update_budget = TokenBucket(40, per_second=10, now=now)
        self._part_budget = TokenBucket(20, per_second=4, now=now)

    @property
    def omitted_count(self) -> int:
        """The number of entries that exceed the peer's capacity."""
        return self._capacity.omitted_count

    def start(self) -> None:
        services = self._services
        ops, self._capacity = build_snapshot(
            services.replica, self.peer_id, self.link.negotiated, services.now()
        )
        self._repair = SetRepair(ops, self.peer_id)
        lines = self._outgoing_snapshot.encode_initial_parts(ops)
        self._capacity.unsent_count += 0 if lines else len(ops)
        for line in lines:
            self._enqueue_line(line)
        self.send_pending()

    def relay_change(self, change: Change) -> None:
        op, source = change.op, change.source
        if not is_shared(op.key, self.link.negotiated):
            return
        self._capacity.apply_change(change, self._services.now())
        if source is None:
            self._updates.append(body := encode_canonical(Op(op.key, op.entry)))
            self._add_backlog_bytes(len(body))
            self._schedule_send(0)
        elif not self._has_direct_route(change) and not self._relay_in_snapshot(op):
            if op.key.startswith(PRESENCE_PREFIX):
                self._has_unrelayed_presence = True
            else:
                self._has_unrelayed_writes = True

    def tick(self) -> None:
        now = self._services.now()
        age = now - self.connection.opened_at
        # P2PA silently skips its snapshot when it would be too large for this node.
        self.is_caught_up |= age > _SNAPSHOT_TIMEOUT
        needs_resync = self._has_unrelayed_writes or (
            self._has_unrelayed_presence and age > _PRESENCE_RESYNC_DELAY
        )
        if needs_resync and self._outgoing_snapshot.has_closed(now) and not self._lines:
            self.send_acks()
            self.send_pending()
            self.close(RESYNC_REASON, "Reconnecting, to pass on other nodes' writes.")

    def send_pending(self) -> None:
        now = self._services.now()
        while self.connection.has_capacity and (self._lines or self._refill_queue(now)):
            line = self._lines[0]
            if not (self._byte_budget.has_tokens(len(line), now) and self._line_budget.try_consume(1, now)):
                self._schedule_send(_RETRY_SECONDS)
                return
            self._byte_budget.try_consume(len(line), now)
            self._backlog_bytes -= len(line)
            self.connection.send_line(self._lines.popleft())

    def receive_frame(self, frame: Frame) -> None:
        if isinstance(frame, UpdateFrame):
            self._merge_update(frame.ops)
        elif not isinstance(frame, SnapshotFrame):
            super().receive_frame(frame)
        elif self._incoming_snapshot.accept_part(frame, self._services.now()):
            self._merge_snapshot(frame.ops)
        elif self._incoming_snapshot.error_reason:
            self.close(self._incoming_snapshot.error_reason)

    def _has_direct_route(self, change: Change) -> bool:
        source, author = change.source, change.op.entry.hlc.n
        if source is self or self.peer_id in (author, change.op.actor.node):
            return True
        return (
            isinstance(source, CoveySession)
            and source.peer_id == author
            and self.peer_id in source.neighbours.p2pa
        )

    def _relay_in_snapshot(self, op: Op) -> bool:
        fits = len(self._relayed) < self._outgoing_snapshot.get_remaining_capacity(self._services.now())
        if fits := fits and self._backlog_bytes < _MAX_BACKLOG_BYTES // 2:
            self._relayed.append(body := encode_canonical(Op(op.key, op.entry)))
            self._add_backlog_bytes(len(body))
            self._schedule_send(0)
        return fits

    def _merge_snapshot(self, ops: list[Op]) -> None:
        stored_count = self._merge_ops(ops)
        summary = f"{stored_count} applied, {max(0, len(ops) - stored_count)} already current"
        self._services.op_validator.record_audit_entry("snapshot", self.peer_key, summary)
        self._repair.record_peer_ops(ops)
        if self._incoming_snapshot.is_complete:
            self.is_caught_up = True
            for op in itertools.islice(self._repair.iter_missing_ops(self._services.replica), _MAX_REPAIRS):
                self._relay_in_snapshot(op)

    def _merge_update(self, ops: list[Op]) -> None:
        if foreign_keys := [op.key for op in ops if op.entry.hlc.n != self.peer_id]:
            self._services.op_validator.record_audit_entry(
                "rejected", self.peer_key, "stamped by another node", foreign_keys
            )
        else:
            self._merge_ops(ops)

    def _merge_ops(self, ops: list[Op]) -> int:
        pieces = [piece for op in ops for piece in split_oversized_op(op)]
        result = self._services.op_validator.ingest_p2pa_ops(pieces, self.peer_key, self)
        self._handle_ingest_result(result, len(ops))
        return result.stored_count

    def _send_mail_frame(self, frame: MessageFrame | AckFrame) -> None:
        agreement = self.link.negotiated
        frame = msgspec.structs.replace(frame, v=agreement.version)
        if isinstance(frame, MessageFrame) and agreement.version < 4 and "addr" not in agreement.caps:
            frame = msgspec.structs.replace(frame, to=UNSET, corr=UNSET, intent=UNSET)
        self._enqueue_line(encode_frame(frame))
        self._schedule_send(0)

    def _refill_queue(self, now: int) -> bool:
        """Queue more lines. Writes precede mail, so that a message never overtakes what it refers to."""
        if self._relayed and self._part_budget.try_consume(1, now):
            self._frame_relayed(now)
        if self._updates and self._update_budget.try_consume(1, now):
            self._frame_updates()
        if self._relayed or self._updates:
            self._schedule_send(_RETRY_SECONDS)
        return bool(self._lines) or (not self._updates and self._send_next_message())

    def _frame_updates(self) -> None:
        updates, self._updates = self._updates, []
        self._backlog_bytes -= sum(map(len, updates))
        for batch in split_into_batches(updates, SNAPSHOT_PART_BYTES):
            self._enqueue_line(encode_op_frame("update", batch, self.link.negotiated.version))

    def _frame_relayed(self, now: int) -> None:
        relayed, self._relayed = self._relayed, []
        self._backlog_bytes -= sum(map(len, relayed))
        for batch in split_into_batches(relayed, SNAPSHOT_PART_BYTES):
            if len(batch) <= self._outgoing_snapshot.get_remaining_capacity(now):
                self._enqueue_line(self._outgoing_snapshot.encode_part(batch))
            else:
                self._has_unrelayed_writes = True

    def _enqueue_line(self, line: bytes) -> None:
        self._lines.append(line)
        self._add_backlog_bytes(len(line))

    def _add_backlog_bytes(self, size: int) -> None:
        self._backlog_bytes += size
        if self._backlog_bytes > _MAX_BACKLOG_BYTES:
            self.close("slow-consumer")

    def _schedule_send(self, delay_seconds: float) -> None:
        def send_now() -> None:
            self._send_handle = None
            self.send_pending()

        if self._send_handle is None:
            self._send_handle = asyncio.get_running_loop().call_later(delay_seconds, send_now)
