"""Sends this node's replication stream to one Covey peer.

A peer that is *behind* is offered the ids of the ops after its cursor, and is sent those that it requests.
Once it is *current*, each new op is pushed immediately, unless the peer will receive it from a node nearer
the author: such an op is deferred, and only its id is offered on the next tick. Either way the peer receives
every op, and in a full mesh about once.
"""

from collections import deque
from collections.abc import Callable
from typing import Literal

from covey.node.replication.connection import Connection
from covey.node.state.replica import Change, Replica
from covey.protocol.frames import MAX_OFFER_OPS, OfferFrame, OpsFrame, ResumeFrame, WantFrame

OpReference = tuple[int, str, str]

_MAX_DEFERRED_OPS = 5 * MAX_OFFER_OPS


class OpSender:
    """The sending side of replication to one peer."""

    def __init__(self, connection: Connection, replica: Replica) -> None:
        self.state: Literal["unasked", "behind", "current"] = "unasked"
        self._connection = connection
        self._replica = replica
        self._covered_seq = 0
        """The peer has been sent or offered every op up to this sequence number."""
        self._offered_seqs: set[int] | None = None
        self._requested_seqs: deque[int] | None = None
        self._nearly_current = False
        self._deferred_ops: deque[OpReference] = deque()
        self._current_callbacks: list[Callable[[], None]] = []

    def resume_from(self, cursor: ResumeFrame) -> None:
        if self.state == "unasked":
            self._replica.save_epoch()
            self._covered_seq = cursor.seq if self._replica.is_valid_cursor(cursor.epoch, cursor.seq) else 0
            self.state = "behind"
            self.send_pending()

    def add_change(self, change: Change, *, defer: bool) -> None:
        if self.state != "current":
            return
        if not self._connection.has_capacity or len(self._deferred_ops) >= _MAX_DEFERRED_OPS:
            self._restart_catch_up()
        elif defer:
            self._deferred_ops.append((change.seq, change.op.key, change.op.id))
        else:
            self._connection.send_op(change.body)

    def call_when_current(self, callback: Callable[[], None], prefixes: tuple[str, ...] = ()) -> None:
        """Call `callback` once the peer has been sent all local writes and all ops under `prefixes`."""
        if self.state == "current" and prefixes:
            self._flush_deferred(prefixes)
        if self.state == "current":
            callback()
        else:
            self._current_callbacks.append(callback)

    @property
    def pending_callback_count(self) -> int:
        return len(self._current_callbacks)

    def handle_want(self, want: WantFrame) -> None:
        if self._offered_seqs is not None:
            self._requested_seqs, self._offered_seqs = (
                deque(sorted(self._offered_seqs.intersection(want.seqs))),
                None,
            )
            self.send_pending()

    def tick(self) -> None:
        """Offer the deferred ops or, if there are none, advance the peer's cursor."""
        is_idle = self.state == "current" and self._offered_seqs is None and self._requested_seqs is None
        if is_idle and self._deferred_ops:
            batch = list(self._deferred_ops)[:MAX_OFFER_OPS]
            self._send_offer(
                batch, self._replica.last_seq if len(batch) == len(self._deferred_ops) else batch[-1][0]
            )
        elif is_idle and self._covered_seq < self._replica.last_seq:
            self._covered_seq = self._replica.last_seq
            self._connection.send_frame(OpsFrame(ops=[], upto=self._covered_seq))

    def send_pending(self) -> None:
        while self._connection.has_capacity and self._offered_seqs is None:
            if self._requested_seqs:
                self._send_stored(self._requested_seqs.popleft())
            elif self._requested_seqs is not None:
                self._finish_offer()
            elif self.state == "behind":
                self._catch_up()
            else:
                return

    def _flush_deferred(self, prefixes: tuple[str, ...]) -> None:
        matching_seqs = [seq for seq, key, _ in self._deferred_ops if key.startswith(prefixes)]
        if matching_seqs:
            self._deferred_ops = deque(
                reference for reference in self._deferred_ops if not reference[1].startswith(prefixes)
            )
        for seq in matching_seqs:
            if not self._connection.has_capacity:
                self._restart_catch_up()
                return
            self._send_stored(seq)

    def _restart_catch_up(self) -> None:
        self.state, self._nearly_current = "behind", False
        self._deferred_ops.clear()
        self.send_pending()

    def _finish_offer(self) -> None:
        self._requested_seqs = None
        self._connection.send_frame(OpsFrame(ops=[], upto=self._covered_seq))
        while self._deferred_ops and self._deferred_ops[0][0] <= self._covered_seq:
            self._deferred_ops.popleft()
        if len(self._deferred_ops) >= MAX_OFFER_OPS:
            self.tick()

    def _catch_up(self) -> None:
        batch = self._replica.list_ops_after(self._covered_seq, MAX_OFFER_OPS)
        if not batch:
            self.state = "current"
            callbacks, self._current_callbacks = self._current_callbacks, []
            for callback in callbacks:
                callback()
        elif self._nearly_current and len(batch) < MAX_OFFER_OPS:
            # Under sustained writes, offering the remainder would never finish, so send it directly.
            self._requested_seqs, self._covered_seq = deque(seq for seq, _, _ in batch), batch[-1][0]
        else:
            self._nearly_current = len(batch) < MAX_OFFER_OPS
            self._send_offer(batch, batch[-1][0])

    def _send_offer(self, batch: list[OpReference], covered_seq: int) -> None:
        self._offered_seqs, self._covered_seq = {seq for seq, _, _ in batch}, covered_seq
        self._connection.send_frame(OfferFrame(ops=batch))

    def _send_stored(self, seq: int) -> None:
        # A missing op was superseded by a later one, which the stream also carries.
        if body := self._replica.get_op_body(seq):
            self._connection.send_op(body)
