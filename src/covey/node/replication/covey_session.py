"""A session with another Covey node: it exchanges both replication streams, and barriers."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable

import msgspec

from covey.node.replication.connection import Connection
from covey.node.replication.sender import OpSender
from covey.node.replication.session import Session, SessionDependencies
from covey.node.state.replica import Change
from covey.protocol.connection import PING_INTERVAL_MS, ProtocolConnection
from covey.protocol.crdt.lease import MAX_CLOCK_DIFFERENCE_MS
from covey.protocol.frames import (
    AckFrame,
    AnswerFrame,
    BarrierFrame,
    Frame,
    LinksFrame,
    MessageFrame,
    OfferFrame,
    OpsFrame,
    PingFrame,
    ResumeFrame,
    WantFrame,
)
from covey.protocol.hlc import SECOND_MS

_MAX_PENDING_BARRIERS = 10_000
_FETCH_TIMEOUT = 2 * SECOND_MS


class BarrierRequest(msgspec.Struct):
    """A barrier that this node sent."""

    sent_at: int
    answered: bool = False
    unconfirmed_reason: str = ""
    digest_pairs: asyncio.Future[dict[str, tuple[str, str]]] | None = None
    """Set if the barrier requested digests. See `CoveySession.exchange_digests`."""


class FetchQueue:
    """Requests ops from one peer at a time, so that an op offered by several is fetched once."""

    def __init__(self) -> None:
        self._active_session: CoveySession | None = None
        self._started_at = 0
        self._queue: deque[CoveySession] = deque()

    def enqueue_session(self, session: CoveySession, now: int) -> None:
        self._queue.append(session)
        self.start_next_fetch(now)

    def finish_fetch(self, session: CoveySession, now: int) -> None:
        if self._active_session is session:
            self._active_session = None
            self.start_next_fetch(now)

    def start_next_fetch(self, now: int) -> None:
        while self._queue and (self._active_session is None or abs(now - self._started_at) > _FETCH_TIMEOUT):
            if self._active_session is not None:
                self._active_session.has_timed_out = True
            session = self._queue.popleft()
            should_wait = session.answer_offer() and not session.has_timed_out
            self._active_session, self._started_at = (session if should_wait else None), now


class CoveySession(Session):
    """A session that uses Covey's protocol extensions: cursors, offers and barriers."""

    def __init__(
        self,
        connection: Connection,
        link: ProtocolConnection,
        services: SessionDependencies,
        fetch_queue: FetchQueue,
        on_answer: Callable[[], None],
    ) -> None:
        super().__init__(connection, link, services)
        self.neighbours = LinksFrame(covey=[], p2pa=[])
        self.round_trip_ms = 0
        self.clock_offset_ms = 0
        self.has_timed_out = False
        """A fetch from this peer timed out, so the fetch queue no longer waits for it."""
        self.pending_barriers: dict[int, BarrierRequest] = {}
        self._sender = OpSender(connection, services.replica)
        self._fetch_queue = fetch_queue
        self._on_answer = on_answer
        self._barrier_ids = itertools.count()
        self._offer: OfferFrame | None = None
        self._rejected_keys: set[str] = set()
        self._reported_rejections: set[str] = set()
        self._has_gap = False
        self._catch_up_op_count = 0
        self._ping_period = services.now() // PING_INTERVAL_MS

    def start(self) -> None:
        cursor = self._services.store.read("SELECT epoch, seq FROM cursors WHERE peer = ?", self.peer_key)
        epoch, seq = cursor.fetchone() or ("", 0)
        self.connection.send_frame(ResumeFrame(epoch=epoch, seq=seq))
        # The answer marks the end of the peer's catch-up, so this barrier is sent without waiting for ours to
        # end.
        self.connection.send_frame(self._create_barrier([])[0])
        self.send_pending()

    def restart_catch_up(self) -> None:
        """Count as behind until the peer has answered a new barrier."""
        self.is_caught_up, self._catch_up_op_count = False, 0
        self.connection.send_frame(self._create_barrier([])[0])

    def relay_change(self, change: Change) -> None:
        source = change.source
        if source is not self:
            has_direct_route = isinstance(source, CoveySession) and source.peer_id in self.neighbours.covey
            self._sender.add_change(change, defer=has_direct_route)

    def send_barrier(self, keys: list[str]) -> BarrierRequest:
        barrier, request = self._create_barrier(keys)
        self._sender.call_when_current(lambda: self.connection.send_frame(barrier))
        return request

    async def exchange_digests(self) -> dict[str, tuple[str, str]]:
        """Return this replica's and the peer's digest of each part. It is empty if the peer sends none."""
        barrier, request = self._create_barrier([])
        request.digest_pairs = asyncio.get_running_loop().create_future()
        self._sender.call_when_current(
            lambda: self.connection.send_frame(msgspec.structs.replace(barrier, compare=True))
        )
        return await request.digest_pairs

    def tick(self) -> None:
        self._sender.tick()
        # Cleared here and not at the first answer, because several barriers may cover one key.
        self._rejected_keys -= self._reported_rejections
        self._reported_rejections.clear()
        # All sessions ping in the same tick, so an idle node and its transport wake only once.
        if (ping_period := self._services.now() // PING_INTERVAL_MS) != self._ping_period:
            self._ping_period = ping_period
            self.connection.send_frame(PingFrame())

    def send_pending(self) -> None:
        while self.connection.has_capacity and self._send_next_message():
            pass
        self._sender.send_pending()

    def receive_frame(self, frame: Frame) -> None:
        match frame:
            case OpsFrame():
                self._merge_ops(frame)
            case BarrierFrame():
                self._answer_when_current(frame)
            case AnswerFrame():
                self._handle_answer(frame)
            case OfferFrame() if self._offer is None:
                self._offer = frame
                self._fetch_queue.enqueue_session(self, self._services.now())
            case WantFrame():
                self._sender.handle_want(frame)
            case ResumeFrame():
                self._sender.resume_from(frame)
            case LinksFrame():
                self.neighbours = frame
            case _:
                super().receive_frame(frame)

    def answer_offer(self) -> bool:
        """Request the offered ops that the replica lacks. Return whether there are any."""
        offer, self._offer = self._offer, None
        if offer is None or self.connection.close_reason:
            return False
        seqs = [seq for seq, key, op_id in offer.ops if not self._services.replica.has_op(key, op_id)]
        self.connection.send_frame(WantFrame(seqs=seqs))
        return bool(seqs)

    def _send_mail_frame(self, frame: MessageFrame | AckFrame) -> None:
        self.connection.send_frame(frame)

    def _merge_ops(self, frame: OpsFrame) -> None:
        result = self._services.op_validator.ingest_covey_ops(frame.ops, self.peer_key, self)
        self._handle_ingest_result(result, len(frame.ops))
        self._catch_up_op_count += result.stored_count
        if len(self._rejected_keys) < _MAX_PENDING_BARRIERS:
            self._rejected_keys.update(*result.rejected_keys.values())
        self._reported_rejections.difference_update(*result.rejected_keys.values())
        # The cursor does not advance past a missed op, so the next connection offers it again.
        self._has_gap |= "no room" in result.rejected_keys or self.link.invalid_line_count > 0
        if frame.upto is not msgspec.UNSET:
            if not self._has_gap:
                row = self.peer_key, self.link.negotiated.epoch, frame.upto
                self._services.store.write_lazily("INSERT OR REPLACE INTO cursors VALUES (?, ?, ?)", *row)
            self._fetch_queue.finish_fetch(self, self._services.now())

    def _create_barrier(self, keys: list[str]) -> tuple[BarrierFrame, BarrierRequest]:
        barrier = BarrierFrame(id=next(self._barrier_ids), keys=keys)
        self.pending_barriers[barrier.id] = request = BarrierRequest(self._services.now())
        if len(self.pending_barriers) > _MAX_PENDING_BARRIERS:
            self.connection.close("timeout")
        return barrier, request

    def _answer_when_current(self, barrier: BarrierFrame) -> None:
        if self._sender.pending_callback_count > 2 * _MAX_PENDING_BARRIERS:
            self.close("rate-limit")
            return
        self._sender.call_when_current(lambda: self._send_answer(barrier), tuple(barrier.keys))

    def _send_answer(self, barrier: BarrierFrame) -> None:
        is_all_rejected = (
            len(self._rejected_keys) >= _MAX_PENDING_BARRIERS or self.link.invalid_line_count > 0
        )
        rejected_keys = [
            key
            for key in barrier.keys
            if is_all_rejected or any(r.startswith(key) for r in self._rejected_keys)
        ]
        if rejected_keys:
            self._reported_rejections.update(
                key for key in self._rejected_keys if key.startswith(tuple(rejected_keys))
            )
        digests = self._services.compute_digests() if barrier.compare else msgspec.UNSET
        self.connection.send_frame(
            AnswerFrame(id=barrier.id, now=self._services.now(), refused=rejected_keys, digests=digests)
        )

    def _handle_answer(self, answer: AnswerFrame) -> None:
        request, now = self.pending_barriers.pop(answer.id, None), self._services.now()
        if request is None:
            return
        if request.digest_pairs is not None and not request.digest_pairs.done():
            own, remote = self._services.compute_digests(), answer.digests or {}
            request.digest_pairs.set_result(
                {name: (own[name], remote[name]) for name in own if name in remote}
            )
        # The peer read its clock between the time the barrier was sent and the time its answer arrived.
        self.clock_offset_ms = max(answer.now - now, 0) + min(answer.now - request.sent_at, 0)
        if self.is_caught_up:
            self.round_trip_ms = now - request.sent_at
        elif self._catch_up_op_count:
            self._services.op_validator.record_audit_entry(
                "snapshot", self.peer_key, f"{self._catch_up_op_count} applied"
            )
        self.is_caught_up = request.answered = True
        if abs(self.clock_offset_ms) > MAX_CLOCK_DIFFERENCE_MS:
            request.unconfirmed_reason = (
                f"the clock of {self.peer_id} is {abs(self.clock_offset_ms) // SECOND_MS} s off ours"
            )
        elif answer.refused:
            request.unconfirmed_reason = f"{self.peer_id} refused it"
        # A missed op may be a competing claim.
        elif self._has_gap:
            request.unconfirmed_reason = f"this node could not take all that {self.peer_id} wrote"
        self._on_answer()
