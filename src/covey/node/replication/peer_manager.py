"""This node's sessions, at most one per peer."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import cast

from msgspec import UNSET
from msgspec.structs import replace

from covey.concurrency.notifier import Notifier, compute_deadline, get_loop_time
from covey.config.peers import Peer
from covey.node.agents.registry import AgentRegistry
from covey.node.clock import UptimeClock
from covey.node.peers import PeerRegistry
from covey.node.replication.barrier import BarrierCoordinator
from covey.node.replication.catch_up import CatchUpTracker
from covey.node.replication.connection import Connection, Stream
from covey.node.replication.covey_session import CoveySession, FetchQueue
from covey.node.replication.duplicate_identity import DUPLICATE_IDENTITY_REASON, DuplicateIdentityDetector
from covey.node.replication.p2pa_session import P2paSession
from covey.node.replication.session import RESYNC_REASON, Session, SessionDependencies
from covey.node.state.replica import Change
from covey.node.storage.database import StoreError
from covey.protocol.connection import ConnectionClosed, NegotiatedProtocol, ProtocolConnection, build_hello
from covey.protocol.frames import (
    AnswerFrame,
    BundleFrame,
    Frame,
    LinksFrame,
    OpsFrame,
    SnapshotFrame,
    UpdateFrame,
)
from covey.protocol.hlc import SECOND_MS
from covey.protocol.identity import derive_node_id, get_fingerprint

_CATCH_UP_TIMEOUT_SECONDS = 2.0
_CATCH_UP_POLL_SECONDS = 0.25
_FIRST_DIAL_SECONDS = 0.75
_SIMULTANEOUS_DIAL_WINDOW = 5 * SECOND_MS
_MAX_STREAMS_PER_PEER = 8
_MAX_GUEST_STREAMS = 128
_OPS_PER_SLICE = 32
_TIME_SLICE_MS = 20
"""How long one peer's input is processed before yielding to agents and other peers."""

LinkEvent = NegotiatedProtocol | Frame | ConnectionClosed

log = logging.getLogger(__name__)


class PeerManager:
    """Runs authenticated streams as sessions, and relays ops and mail to them."""

    def __init__(
        self,
        services: SessionDependencies,
        peers: PeerRegistry,
        agent_registry: AgentRegistry,
        clock: UptimeClock,
    ) -> None:
        self.sessions: dict[str, Session] = {}
        self.rejected_connection_count = 0
        self.protocol_error_count = 0
        self.last_close_reasons: dict[str, str] = {}
        self.duplicates = DuplicateIdentityDetector()
        self.on_change: list[Callable[[], None]] = []
        self.on_bundle_frame: list[Callable[[CoveySession, BundleFrame], None]] = []
        self._services = services
        self._peers = peers
        self._agent_registry = agent_registry
        self._links: dict[Connection, ProtocolConnection] = {}
        self._fetch_queue = FetchQueue()
        self._notifier = Notifier()
        self._barrier_coordinator = BarrierCoordinator(
            services, self.sessions, agent_registry, self._notifier
        )
        self._first_dial_deadline = compute_deadline(_FIRST_DIAL_SECONDS)
        self._clock = clock
        self._catch_up_tracker = CatchUpTracker(
            services.store, clock, peers, self.sessions, self._links.keys()
        )
        self._is_closing = False
        clock.on_jump.append(self._on_clock_jump)
        services.replica.watch_prefix("", self._relay_change)
        services.outbox.on_queued.append(self._send_mail)
        services.store.after_rollback.append(self._disconnect_all)
        peers.on_removed.append(self._disconnect_peer)

    def admit_peer(self, peer_key: str) -> bool:
        """Return whether `peer_key` may connect now. An unauthorized key is counted as rejected."""
        is_admitted = self._peers.is_allowed(peer_key)
        self.rejected_connection_count += not is_admitted
        return is_admitted and not self._is_closing

    async def serve_stream(self, stream: Stream) -> None:
        """Run `stream` until it ends. An unauthorized peer's stream is closed before a byte is read or
        written.
        """
        if not (self.admit_peer(stream.peer_key) and self._can_accept_stream(stream.peer_key)):
            await stream.close()
            return
        services = self._services
        connection = Connection(stream, services.store, services.now())
        self._links[connection] = link = ProtocolConnection(stream.peer_key, services.now())
        self._catch_up_tracker.record_connection(stream.peer_key)
        connection.send_frame(build_hello(services.node_id, services.replica.epoch))
        writer = asyncio.create_task(connection.write_until_closed())
        try:
            await self._read_frames(connection, link)
        except StoreError:
            connection.close("could not save")
        except OSError:
            connection.close("disconnected")
        # An error on one connection must not stop the node.
        except Exception as error:
            services.store.roll_back(error)
        finally:
            connection.close("disconnected")
            self._remove_session(connection)
            await writer
            del self._links[connection]
            self._notifier.notify_all()

    async def wait_for_catch_up(self) -> None:
        """Wait briefly for peers that are connecting to send the ops that this node missed."""
        self._clock.report_jumps()
        if get_loop_time() < self._first_dial_deadline:
            await self._notifier.wait_until(
                lambda: self._peers.paired.keys() <= self.sessions.keys(), self._first_dial_deadline
            )
        if not self.is_caught_up():
            await self._notifier.wait_until(self.is_caught_up, compute_deadline(_CATCH_UP_TIMEOUT_SECONDS))

    async def wait_for_history(self, deadline: float) -> bool:
        """Return whether `is_awaiting_history` became false before the loop time `deadline`."""
        while self.is_awaiting_history():
            if get_loop_time() >= deadline:
                return False
            # A timeout in the tracker sends no notification.
            await self._notifier.wait(min(deadline, compute_deadline(_CATCH_UP_POLL_SECONDS)))
        return True

    def is_awaiting_history(self) -> bool:
        """Return whether a reachable peer may have finished tasks that this node still sees as open."""
        self._clock.report_jumps()
        return bool(self._catch_up_tracker.list_awaited_keys())

    def is_receiving_history(self) -> bool:
        """Return whether a peer has sent a part of its history, and is sending the rest."""
        return bool(self._catch_up_tracker.list_sending_nodes()) and self.is_awaiting_history()

    def is_caught_up(self) -> bool:
        """Return whether no peer is connecting or sending its history."""
        if self._catch_up_tracker.list_sending_nodes() and self._catch_up_tracker.list_awaited_keys():
            return False
        now = self._services.now()
        recent_connections = (
            c for c in self._links if now - c.opened_at < _SIMULTANEOUS_DIAL_WINDOW and c.close_reason is None
        )
        return all(
            c.peer_key in self.sessions and self.sessions[c.peer_key].is_caught_up for c in recent_connections
        )

    async def run_barrier(self, keys: list[str]) -> str:
        """Exchange all ops under the prefixes in `keys` with every peer.

        Return "" if every live node answered, so that this replica has every competing write. Otherwise wait
        briefly for one to arrive, and return the reason that the barrier is unconfirmed.
        """
        return await self._barrier_coordinator.run_barrier(keys)

    def has_p2pa_nodes(self) -> bool:
        """Whether some node that shares this replica lacks Covey's extensions."""
        covey = self._list_covey_sessions()
        is_connected = len(covey) < len(self.sessions) or any(session.neighbours.p2pa for session in covey)
        covey_keys = {session.peer_key for session in covey}
        paired = (peer for key, peer in self._peers.paired.items() if key not in covey_keys)
        return is_connected or any(peer.addresses is None for peer in paired)

    def tick(self) -> None:
        now = self._services.now()
        for connection, link in list(self._links.items()):
            if connection.close_reason is None and (event := link.check_timeouts(now)):
                self._handle_event(connection, link, event)
        for session in list(self.sessions.values()):
            session.tick()
            if isinstance(session, CoveySession):
                self._agent_registry.record_activity(session.peer_id, now)
        self._fetch_queue.start_next_fetch(now)

    def resync_sessions(self) -> None:
        """End every session. A peer resends ops rejected for lack of capacity only on a new connection."""
        for session in list(self.sessions.values()):
            session.close(RESYNC_REASON, "Reconnecting, now that disk space is available.")

    async def close(self) -> None:
        self._is_closing = True
        for session in list(self.sessions.values()):
            session.send_pending()
            session.send_acks()
            session.tick()
        for connection, link in list(self._links.items()):
            connection.close("shutdown", bye=link.build_bye("shutdown"))
        await self._notifier.wait_until(lambda: not self._links, compute_deadline(2))

    async def _read_frames(self, connection: Connection, link: ProtocolConnection) -> None:
        services = self._services
        while data := await connection.stream.read():
            if connection.close_reason is not None:
                # The writer is sending `bye`, and will close the stream.
                continue
            connection.bytes_received += len(data)
            slice_started_at = services.now()
            for event in _split_large_frames(link.receive_data(data, slice_started_at)):
                if connection.close_reason is not None:
                    break
                self._handle_event(connection, link, event)
                if abs(services.now() - slice_started_at) >= _TIME_SLICE_MS:
                    await self._commit_and_yield()
                    link.reset_idle_timer(slice_started_at := services.now())
            await self._commit_and_yield()

    async def _commit_and_yield(self) -> None:
        """Wait for the commit, which is the flow control, and yield to agents and other peers."""
        await self._services.store.wait_for_commit()
        await asyncio.sleep(0)

    def _can_accept_stream(self, peer_key: str) -> bool:
        """Return whether `peer_key` is within the stream limits. Each stream may buffer a few megabytes."""
        keys, paired = [connection.peer_key for connection in self._links], self._peers.paired
        return keys.count(peer_key) < _MAX_STREAMS_PER_PEER and (
            peer_key in paired or sum(key not in paired for key in keys) < _MAX_GUEST_STREAMS
        )

    def _handle_event(self, connection: Connection, link: ProtocolConnection, event: LinkEvent) -> None:
        match event:
            case LinksFrame(duplicated=True):
                self.duplicates.record_own_duplicate()
            case ConnectionClosed(by_peer=True, reason=reason) if reason == DUPLICATE_IDENTITY_REASON:
                self.duplicates.record_own_duplicate()
        if isinstance(event, NegotiatedProtocol):
            self._open_unless_duplicated(connection, link)
        elif isinstance(event, ConnectionClosed):
            is_protocol_error = not event.by_peer and event.reason != "timeout"
            self.protocol_error_count += is_protocol_error
            connection.close(event.reason, bye=link.build_bye(event.reason) if is_protocol_error else None)
            self._remove_session(connection)
        elif isinstance(event, BundleFrame):
            for receive_frame in self.on_bundle_frame:
                receive_frame(cast(CoveySession, self.sessions[connection.peer_key]), event)
        else:
            session, previous_seq = self.sessions[connection.peer_key], self._services.replica.last_seq
            session.receive_frame(event)
            has_new_ops = self._services.replica.last_seq != previous_seq
            is_history = isinstance(event, OpsFrame | SnapshotFrame | AnswerFrame)
            if is_history and self._catch_up_tracker.record_progress(session, has_new_ops=has_new_ops):
                self._send_links()
            if not link.negotiated.is_covey or isinstance(event, LinksFrame):
                self._notifier.notify_all()

    def _on_clock_jump(self, jump_ms: int) -> None:
        if jump_ms > 0:
            self._catch_up_tracker.record_wake()

    def _open_unless_duplicated(self, connection: Connection, link: ProtocolConnection) -> None:
        """Open a session. Of two processes with one identity, keep only the one that connected first."""
        key, epoch = connection.peer_key, link.negotiated.epoch
        existing = self.sessions.get(key)
        connected_epoch = existing.link.negotiated.epoch if existing else None
        rejected_epoch = epoch and self.duplicates.select_rejected_epoch(key, epoch, connected_epoch)
        if not (existing and rejected_epoch):
            self._open_session(connection, link)
            return
        if rejected_epoch == epoch:
            connection.close(DUPLICATE_IDENTITY_REASON, bye=link.build_bye(DUPLICATE_IDENTITY_REASON))
        else:
            existing.close(DUPLICATE_IDENTITY_REASON)
            self._open_session(connection, link)
        self._send_links(duplicated_key=key)

    def _open_session(self, connection: Connection, link: ProtocolConnection) -> None:
        key, existing = connection.peer_key, self.sessions.get(connection.peer_key)
        if existing is not None:
            duplicate = (
                existing.connection if self._should_replace(connection, link, existing) else connection
            )
            duplicate.close("duplicate")
            if duplicate is connection:
                return
            if isinstance(existing, CoveySession):
                self._fetch_queue.finish_fetch(existing, self._services.now())
        session: Session
        if link.negotiated.is_covey:
            session = CoveySession(
                connection, link, self._services, self._fetch_queue, self._notifier.notify_all
            )
        else:
            session = P2paSession(connection, link, self._services)
        self.sessions[key] = session
        if key not in self._peers.paired:
            self._peers.guests[key] = Peer(key, get_fingerprint(key))
        connection.on_drained = session.send_pending
        self._broadcast_links()
        session.start()
        log.info(
            "Connected to %s", self._peers.describe_node(derive_node_id(key)), extra={"action": "connect"}
        )

    def _should_replace(self, connection: Connection, link: ProtocolConnection, existing: Session) -> bool:
        """Return whether `connection` replaces the session `existing`. Both ends must reach the same
        decision.

        A peer dials only when it has no connection, unless both dialled at once.
        """
        if existing.connection.close_reason or link.negotiated.epoch != existing.link.negotiated.epoch:
            return True
        if connection.opened_at - existing.connection.opened_at > _SIMULTANEOUS_DIAL_WINDOW:
            return True
        if connection.stream.transport != existing.connection.stream.transport:
            return connection.stream.transport == "iroh"
        we_should_dial = self._services.node_id < existing.peer_id
        return connection.stream.dialled in (we_should_dial, existing.connection.stream.dialled)

    def _remove_session(self, connection: Connection) -> None:
        key = connection.peer_key
        session = self.sessions.get(key)
        if session is None or session.connection is not connection:
            return
        del self.sessions[key]
        self._peers.guests.pop(key, None)
        self.last_close_reasons[key] = reason = connection.close_reason or ""
        if isinstance(session, CoveySession):
            self._fetch_queue.finish_fetch(session, self._services.now())
        self._broadcast_links()
        log.info("Disconnected from %s: %r", get_fingerprint(key), reason, extra={"action": "disconnect"})

    def _broadcast_links(self) -> None:
        self._send_links()
        self._notifier.notify_all()
        for notify in self.on_change:
            notify()

    def _send_links(self, duplicated_key: str = "") -> None:
        """Send the direct links to each Covey peer. The peer `duplicated_key` is told that it has a copy."""
        covey = self._list_covey_sessions()
        links = LinksFrame(
            covey=[session.peer_id for session in covey],
            p2pa=[session.peer_id for session in self.sessions.values() if isinstance(session, P2paSession)],
            catching_up=self._catch_up_tracker.list_sending_nodes() or UNSET,
        )
        for session in covey:
            is_duplicated = session.peer_key == duplicated_key
            session.connection.send_frame(replace(links, duplicated=True) if is_duplicated else links)

    def _list_covey_sessions(self) -> list[CoveySession]:
        return [session for session in self.sessions.values() if isinstance(session, CoveySession)]

    def _relay_change(self, change: Change) -> None:
        for session in self.sessions.values():
            session.relay_change(change)

    def _send_mail(self, peer_key: str) -> None:
        if session := self.sessions.get(peer_key):
            session.send_pending()

    def _disconnect_peer(self, peer_key: str) -> None:
        for connection in [c for c in self._links if c.peer_key == peer_key]:
            connection.clear_queue()
            connection.close("unauthorized", bye=self._links[connection].build_bye("unauthorized"))
            self._remove_session(connection)

    def _disconnect_all(self) -> None:
        """Close every connection after a rollback. Peers resend from the saved cursors, which precede all
        undone ops.
        """
        for connection in list(self._links):
            connection.clear_queue()
            connection.close("could not save")
            self._remove_session(connection)


def _split_large_frames(events: Iterable[LinkEvent]) -> Iterator[LinkEvent]:
    """Split frames with many ops into small ones, between which the reader can yield."""
    for event in events:
        if not isinstance(event, OpsFrame | UpdateFrame) or len(event.ops) <= _OPS_PER_SLICE:
            yield event
            continue
        slices = (
            event.ops[offset : offset + _OPS_PER_SLICE] for offset in range(0, len(event.ops), _OPS_PER_SLICE)
        )
        if isinstance(event, OpsFrame):
            yield from (OpsFrame(ops=ops) for ops in slices)
            yield OpsFrame(ops=[], upto=event.upto)
        elif len({op.entry.hlc.n for op in event.ops}) == 1:
            yield from (UpdateFrame(ops=ops) for ops in slices)
        # An update with several authors is rejected whole.
        else:
            yield event
