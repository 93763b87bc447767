"""The base class of Covey and P2PA sessions. It implements message delivery and acknowledgement."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec

from covey.node.agents.outbox import Outbox
from covey.node.agents.router import MessageRouter
from covey.node.replication.connection import Connection
from covey.node.replication.validator import IngestResult, OpValidator
from covey.node.state.replica import Change, Clock, Replica
from covey.node.storage.database import Store
from covey.protocol.connection import ProtocolConnection
from covey.protocol.frames import MAX_ACK_IDS, AckFrame, Frame, MessageFrame
from covey.protocol.identity import derive_node_id

RESYNC_REASON = "resync"
"""The close reason used when only a new connection can transfer the ops that one side lacks."""

# Keeps an ack from delaying a quick reply.
_ACK_DELAY_SECONDS = 0.05


class SessionDependencies(msgspec.Struct, frozen=True):
    """The node components that a session uses."""

    store: Store
    replica: Replica
    op_validator: OpValidator
    router: MessageRouter
    outbox: Outbox
    node_id: str
    now: Clock
    compute_digests: Callable[[], dict[str, str]]
    """Returns a hash of each part of the replica that must be equal on connected peers."""


class Session(ABC):
    """A connection whose handshake has completed."""

    def __init__(
        self, connection: Connection, link: ProtocolConnection, services: SessionDependencies
    ) -> None:
        self.connection = connection
        self.link = link
        self.peer_key = connection.peer_key
        self.peer_id = derive_node_id(connection.peer_key)
        self.is_caught_up = False
        """This node has received every op that the peer had when it connected."""
        self._services = services
        self._last_sent_mail_seq = 0
        self._unacknowledged_ids: list[str] = []

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def relay_change(self, change: Change) -> None:
        """Forward an op that the replica has just stored."""

    @abstractmethod
    def tick(self) -> None: ...

    @abstractmethod
    def send_pending(self) -> None:
        """Send what was waiting for capacity in the connection's queue."""

    @abstractmethod
    def _send_mail_frame(self, frame: MessageFrame | AckFrame) -> None: ...

    def receive_frame(self, frame: Frame) -> None:
        if isinstance(frame, AckFrame):
            self._services.outbox.remove_acknowledged(self.peer_key, frame.ids)
        elif (
            isinstance(frame, MessageFrame)
            and self._services.router.receive_message(self.peer_key, frame)
            and frame.id
        ):
            if not self._unacknowledged_ids:
                asyncio.get_running_loop().call_later(_ACK_DELAY_SECONDS, self.send_acks)
            self._unacknowledged_ids.append(frame.id)

    def send_acks(self) -> None:
        ids, self._unacknowledged_ids = self._unacknowledged_ids, []
        for start in range(0, len(ids), MAX_ACK_IDS):
            self._send_mail_frame(AckFrame(ids=ids[start : start + MAX_ACK_IDS]))

    def _send_next_message(self) -> bool:
        queued = self._services.outbox.get_next_message(self.peer_key, self._last_sent_mail_seq)
        if queued:
            self._last_sent_mail_seq, message = queued
            self._send_mail_frame(message)
        return queued is not None

    def _handle_ingest_result(self, result: IngestResult, op_count: int) -> None:
        self.connection.ops_received += op_count
        if "forged" in result.rejected_keys:
            self.close("malformed", "A signature did not verify.")

    def close(self, reason: str, detail: str = "") -> None:
        self.connection.close(reason, bye=self.link.build_bye(reason, detail))
