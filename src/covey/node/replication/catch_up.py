"""Decides whether this node may still lack a reachable peer's history, in which case it hands out no work."""

from collections.abc import Collection, Mapping

from covey.node.clock import UptimeClock
from covey.node.peers import PeerRegistry
from covey.node.replication.connection import Connection
from covey.node.replication.covey_session import CoveySession
from covey.node.replication.session import Session
from covey.node.storage.database import Store
from covey.protocol.hlc import SECOND_MS
from covey.protocol.identity import derive_node_id

START_DIAL_TIMEOUT_MS = 3 * SECOND_MS
WAKE_DIAL_TIMEOUT_MS = 15 * SECOND_MS
"""Longer than at start, because the network interface has to come up first."""
STALL_TIMEOUT_MS = 30 * SECOND_MS
"""A peer counts as unreachable once its catch-up has made no progress for this long."""

_INTERRUPTED_COUNTER_PREFIX = "catch_up_incomplete/"


class CatchUpTracker:
    """Tracks the catch-up with each paired node. A guest cannot delay work."""

    def __init__(
        self,
        store: Store,
        clock: UptimeClock,
        peers: PeerRegistry,
        sessions: Mapping[str, Session],
        connections: Collection[Connection],
    ) -> None:
        self._store = store
        self._clock = clock
        self._peers = peers
        self._sessions = sessions
        self._connections = connections
        self._dial_deadline = START_DIAL_TIMEOUT_MS
        self._reached_keys: set[str] = set()
        """The peers with which a catch-up has completed since the node started or woke."""
        self._progress_times: dict[str, int] = {}
        """The uptime at which each peer last connected or sent history."""
        rows = store.read(
            "SELECT name FROM meta WHERE name GLOB ? AND value", f"{_INTERRUPTED_COUNTER_PREFIX}*"
        )
        self._incomplete_keys = {name.removeprefix(_INTERRUPTED_COUNTER_PREFIX) for (name,) in rows}
        """The peers that have sent only a part of their history. It survives a restart."""

    def list_awaited_keys(self) -> list[str]:
        """Return the paired nodes whose history is arriving, or is expected to in a moment."""
        uptime_ms = self._clock.get_uptime_ms()
        return [key for key in self._peers.paired if self._is_awaited(key, uptime_ms)]

    def list_sending_nodes(self) -> list[str]:
        """Return the ids of the nodes that are in the middle of sending their history."""
        return [derive_node_id(key) for key in sorted(self._incomplete_keys) if key in self._sessions]

    def record_connection(self, peer_key: str) -> None:
        if peer_key in self._peers.paired:
            self._progress_times[peer_key] = self._clock.get_uptime_ms()

    def record_progress(self, session: Session, *, has_new_ops: bool) -> bool:
        """Record a frame of history from `session`. Return whether `list_sending_nodes` has changed."""
        key = session.peer_key
        if key not in self._peers.paired:
            return False
        self._progress_times[key] = self._clock.get_uptime_ms()
        if session.is_caught_up:
            self._reached_keys.add(key)
        is_incomplete = not session.is_caught_up and (has_new_ops or key in self._incomplete_keys)
        if is_incomplete == (key in self._incomplete_keys):
            return False
        self._incomplete_keys ^= {key}
        self._store.set_counter(_INTERRUPTED_COUNTER_PREFIX + key, is_incomplete)
        return True

    def record_wake(self) -> None:
        """Expect every peer again, since they may have worked while this machine slept."""
        uptime_ms = self._clock.get_uptime_ms()
        self._dial_deadline = uptime_ms + WAKE_DIAL_TIMEOUT_MS
        self._reached_keys.clear()
        for key, session in self._sessions.items():
            if isinstance(session, CoveySession):
                session.restart_catch_up()
                self.record_connection(key)
            elif session.is_caught_up:
                self._reached_keys.add(key)

    def _is_awaited(self, key: str, uptime_ms: int) -> bool:
        session = self._sessions.get(key)
        if session is None:
            if uptime_ms < self._dial_deadline and key not in self._reached_keys:
                return True
            is_incomplete = key in self._incomplete_keys or any(
                connection.peer_key == key and connection.close_reason is None
                for connection in self._connections
            )
        else:
            is_incomplete = not session.is_caught_up or self._is_relaying_history(session)
        return is_incomplete and uptime_ms - self._progress_times.get(key, 0) < STALL_TIMEOUT_MS

    def _is_relaying_history(self, session: Session) -> bool:
        """Return whether the peer is itself catching up with a node that this one is not connected to."""
        if not (isinstance(session, CoveySession) and session.neighbours.catching_up):
            return False
        direct_ids = {self._peers.own_id, *(each.peer_id for each in self._sessions.values())}
        return not direct_ids.issuperset(session.neighbours.catching_up)
