"""The barrier: one round trip to every peer, after which this replica has every competing write."""

import asyncio
from collections.abc import Mapping

from covey.concurrency.notifier import Notifier, compute_deadline, get_loop_time
from covey.node.agents.registry import AgentRegistry
from covey.node.replication.covey_session import CoveySession
from covey.node.replication.session import Session, SessionDependencies
from covey.protocol.hlc import SECOND_MS

UNCONFIRMED_WAIT_SECONDS = 0.25
"""How long an unconfirmed claim waits for a competing claim to arrive."""

_ANSWER_TIMEOUT_SECONDS = 0.75


class BarrierCoordinator:
    """Sends a barrier to every session and collects the answers."""

    def __init__(
        self,
        services: SessionDependencies,
        sessions: Mapping[str, Session],
        agent_registry: AgentRegistry,
        notifier: Notifier,
    ) -> None:
        """`notifier` is notified on each answer, and when a session opens or closes."""
        self._services = services
        self._sessions = sessions
        self._agent_registry = agent_registry
        self._notifier = notifier

    async def run_barrier(self, keys: list[str]) -> str:
        """Run a barrier on the prefixes in `keys`. Return the reason it is unconfirmed, or "" if it is
        confirmed.
        """
        wait_deadline = compute_deadline(UNCONFIRMED_WAIT_SECONDS)
        sessions = [session for session in self._sessions.values() if isinstance(session, CoveySession)]
        timeout_seconds = max(map(self._compute_timeout, sessions), default=0)
        requests = [(session, session.send_barrier(keys)) for session in sessions]
        await self._services.store.wait_for_commit()
        await self._notifier.wait_until(
            lambda: all(request.answered or session.connection.close_reason for session, request in requests),
            compute_deadline(timeout_seconds),
        )
        reasons = (
            request.unconfirmed_reason if request.answered else f"{session.peer_id} did not answer"
            for session, request in requests
        )
        unconfirmed_reason = next(filter(None, reasons), "") or self._describe_missing_node(
            {session.peer_id for session in sessions}
        )
        if not unconfirmed_reason and self._services.op_validator.has_future_ops(keys):
            unconfirmed_reason = "a competing write is stamped in the future"
        if unconfirmed_reason and self._sessions:
            await asyncio.sleep(wait_deadline - get_loop_time())
        return unconfirmed_reason

    def _compute_timeout(self, session: CoveySession) -> float:
        """Return the timeout for `session`: longer for a slow peer, but short for an overdue one, so it
        cannot delay every claim.
        """
        timeout_seconds = _ANSWER_TIMEOUT_SECONDS + min(2 * session.round_trip_ms / SECOND_MS, 1)
        oldest = next(iter(session.pending_barriers.values()), None)
        is_overdue = (
            oldest is not None and self._services.now() - oldest.sent_at >= timeout_seconds * SECOND_MS - 5
        )
        return UNCONFIRMED_WAIT_SECONDS if is_overdue else timeout_seconds

    def _describe_missing_node(self, queried_nodes: set[str]) -> str:
        """Return why a node that could be claiming took no part in the barrier, or "" if all did."""
        others = self._agent_registry.get_live_nodes()
        for session in self._sessions.values():
            if not isinstance(session, CoveySession):
                return f"{session.peer_id} runs P2PA, which cannot confirm"
            others |= {session.peer_id, *session.neighbours.covey, *session.neighbours.p2pa}
        missing = others - queried_nodes - {self._services.node_id}
        return f"{min(missing)} is not directly connected" if missing else ""
