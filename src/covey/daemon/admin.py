"""The operations that report the node's status, reload its allowlist and stop it."""

import os
from collections.abc import Callable, Iterable

from covey import __version__
from covey.config.peers import Peer
from covey.daemon.allowlist import AllowlistFile
from covey.node.replication.covey_session import CoveySession
from covey.node.replication.p2pa_session import P2paSession
from covey.operations import admin
from covey.operations.admin import NodeStatus, PeerStatus
from covey.operations.base import Operation
from covey.protocol.crdt.lease import MAX_CLOCK_DIFFERENCE_MS
from covey.tools.registry import OperationRegistry


class NodeAdmin:
    """Builds the node's status from what its services report.

    Each callable in `problem_sources` returns messages for `NodeStatus.problems`; empty strings are dropped.
    """

    def __init__(
        self, operations: OperationRegistry, allowlist: AllowlistFile, stop: Callable[[], None]
    ) -> None:
        node = operations.node
        self.port: int | None = None
        self.problem_sources: list[Callable[[], Iterable[str]]] = [
            lambda: [allowlist.last_error, node.store.last_error, node.state.quota.error_message]
        ]
        self.reload_allowlist = allowlist.reload
        self._node = node
        self._operations = operations
        self._register_status_handler(admin.GetStatus, lambda: None)
        self._register_status_handler(admin.ReloadAllowlist, allowlist.reload)
        self._register_status_handler(admin.StopNode, stop)

    def _register_status_handler(
        self, operation: type[Operation[NodeStatus]], action: Callable[[], None]
    ) -> None:
        async def handle_call(_: object) -> NodeStatus:
            action()
            return self.get_status()

        self._operations.register_handler(operation, handle_call)

    def get_status(self) -> NodeStatus:
        node = self._node
        peers = [self._get_peer_status(peer) for peer in node.peers.reachable.values()]
        problems = [problem for source in self.problem_sources for problem in source()]
        for peer in peers:
            if peer.left_out:
                problems.append(
                    f"{peer.label} runs P2PA, whose limits exclude {peer.left_out:,} of our entries."
                )
            if abs(peer.clock_ahead_ms) > MAX_CLOCK_DIFFERENCE_MS:
                offset_seconds = abs(peer.clock_ahead_ms) // 1000
                peer.clock_problem = (
                    f"The clock of {peer.label} is {offset_seconds:,} s off ours, "
                    "so no lease can be confirmed."
                )
                problems.append(peer.clock_problem)
        return NodeStatus(
            pid=os.getpid(),
            version=__version__,
            auth=node.settings.auth,
            port=self.port,
            peers=peers,
            seats=list(node.agents.seats.attached),
            keys=node.state.document.size,
            open_tasks=node.tasks.backlog.count_tasks("open"),
            problems=tuple(filter(None, problems)),
        )

    def _get_peer_status(self, peer: Peer) -> PeerStatus:
        peer_manager = self._node.replication.peer_manager
        session = peer_manager.sessions.get(peer.pubkey)
        status = PeerStatus(pubkey=peer.pubkey, label=peer.label, connected=session is not None)
        status.paired = peer.pubkey in self._node.peers.paired
        status.in_team = peer.pubkey in self._node.peers.teammates
        if session is None:
            status.last_close = peer_manager.last_close_reasons.get(peer.pubkey, "")
            return status
        connection = session.connection
        status.transport, status.ops_received = connection.stream.transport, connection.ops_received
        status.bytes_sent, status.bytes_received = connection.bytes_sent, connection.bytes_received
        if isinstance(session, CoveySession):
            status.runs, status.links = "Covey", (*session.neighbours.covey, *session.neighbours.p2pa)
            status.round_trip_ms, status.clock_ahead_ms = session.round_trip_ms, session.clock_offset_ms
        elif isinstance(session, P2paSession):
            status.runs, status.left_out = "P2PA", session.omitted_count
        return status
