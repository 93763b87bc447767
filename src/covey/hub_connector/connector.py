"""The node's connection to its hub, with one session for each attached seat."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from covey.concurrency.notifier import Notifier, compute_deadline
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.hub_connector.agent_session import AgentSession
from covey.hub_connector.assignment_store import IN_PROGRESS_STATES, UNSENT_STATES
from covey.hub_connector.membership import Membership, save_membership
from covey.hub_connector.run_mirror import RunMirror
from covey.hub_connector.supervisor import HubSupervisor
from covey.hub_connector.usage_forwarder import UsageForwarder
from covey.hubclient.client import HubClient, HubUnreachable
from covey.hubclient.nodes import NODE_REMOVED
from covey.node.agents.seats import UNANNOUNCED_PROFILE
from covey.node.node import TICK_SECONDS, Node

HUB_TIMEOUT_SECONDS = 5
"""A tool's timeout for the hub, in addition to the call's own wait time."""
# Shorter than `HUB_TIMEOUT_SECONDS`, so that a tool reports a slow start rather than a timeout.
_STARTUP_TIMEOUT_SECONDS = HUB_TIMEOUT_SECONDS - 1

# At INFO level, httpx2 logs every request.
logging.getLogger("httpx2").setLevel(logging.WARNING)


class HubConnector:
    """Creates and supervises an `AgentSession` for each seat that uses the hub."""

    def __init__(
        self,
        node: Node,
        state_directory: StateDirectory,
        membership: Membership,
        get_supervisor: Callable[[], HubSupervisor | None],
        on_change: Callable[[], None],
    ) -> None:
        """`get_supervisor` returns the supervisor of the hub's process, or None if another node hosts it.

        `on_change` is called when `run_mirror` or a seat's assignments have changed.
        """
        self.on_change = on_change
        self.node = node
        self.state_directory = state_directory
        self.membership = membership
        self._get_supervisor = get_supervisor
        self.sessions: dict[str, AgentSession] = {}
        self.claiming_task_ids: set[str] = set()
        self.status_changed = Notifier()
        """Notified when a session has reached the hub, or has failed to."""
        self.membership_changed = Notifier()
        self.usage_forwarder = UsageForwarder(self.use_client)
        self._startup_deadline = compute_deadline(_STARTUP_TIMEOUT_SECONDS)
        self._session_tasks: set[asyncio.Task[None]] = set()
        self._poll_task = asyncio.create_task(self._poll_seats())
        self.run_mirror = RunMirror(self)
        self._mirror_task = asyncio.create_task(self.run_mirror.follow_runs())
        for (seat,) in node.store.read("SELECT DISTINCT seat FROM hub_work").fetchall():
            self.ensure_session(seat)
        node.agents.seats.on_change.append(self._sync_sessions)

    @property
    def last_error(self) -> str:
        """Why the hub cannot be used. A hub that is starting, as at every node start, is no error."""
        supervisor = self._get_supervisor()
        errors = [supervisor.unavailable_reason] if supervisor and not supervisor.is_starting else []
        errors += (
            f"{seat}: {session.last_error}"
            if session.last_error and session.last_error_code == NODE_REMOVED and seat
            else session.last_error or session.barred_reason
            for seat, session in self.sessions.items()
            if not (session.last_error and session.last_error_code == "hub_starting")
        )
        return next(filter(None, errors), "")

    @property
    def offers_work(self) -> bool:
        return self.membership.work and not self._poll_task.cancelling()

    @property
    def undelivered_count(self) -> int:
        return sum(
            len(session.assignments.store.list_by_state("completing")) for session in self.sessions.values()
        )

    def ensure_session(self, seat: str) -> AgentSession:
        """Return the session of `seat`, starting it if necessary."""
        if seat not in self.sessions:
            if self._poll_task.cancelling():
                raise CoveyError("This node is leaving its hub, or joining it again.", code="hub_not_joined")
            self.sessions[seat] = session = AgentSession(self, seat)
            session.assignments.store.on_change.append(self.on_change)
            self._session_tasks.add(task := asyncio.create_task(self._run_session(session)))
            task.add_done_callback(self._session_tasks.discard)
        return self.sessions[seat]

    def update_membership(self, membership: Membership) -> None:
        """Switch to `membership`, which has a new token or a changed consent to work."""
        self.membership = membership
        self.membership_changed.notify_all()
        self.node.tasks.queue.notifier.notify_all()
        self._sync_sessions()

    def persist_membership(self) -> None:
        save_membership(self.state_directory, self.membership)

    async def require_available(self) -> None:
        """Raise if the hub must not be called. A hub that is starting has until `_startup_deadline`."""
        if (supervisor := self._get_supervisor()) and supervisor.is_starting:
            with contextlib.suppress(TimeoutError, CoveyError):
                async with asyncio.timeout_at(self._startup_deadline):
                    await supervisor.wait_until_started()
        if (supervisor := self._get_supervisor()) and supervisor.unavailable_reason:
            raise HubUnreachable(
                supervisor.unavailable_reason, code="hub_starting" if supervisor.is_starting else ""
            )

    @contextlib.asynccontextmanager
    async def use_client(self, seat: str, extra_seconds: float = 0) -> AsyncIterator[HubClient]:
        """Yield the client of `seat`. Calls time out after `HUB_TIMEOUT_SECONDS` plus `extra_seconds`."""
        session, deadline = self.ensure_session(seat), compute_deadline(HUB_TIMEOUT_SECONDS)
        await self.status_changed.wait_until(lambda: session.hub or session.last_error, deadline)
        if session.last_error or session.hub is None:
            raise HubUnreachable(
                session.last_error or f"The hub has not answered in {HUB_TIMEOUT_SECONDS} s."
            )
        try:
            async with asyncio.timeout_at(deadline + extra_seconds):
                yield session.hub
        except TimeoutError:
            raise HubUnreachable("The hub was too slow. The call may or may not have taken effect.") from None

    async def leave_hub(self) -> None:
        """Release assignments and deliver pending results. Results that cannot be delivered are saved to
        files.
        """
        self._stop_watching_seats()
        sessions = list(self.sessions.values())
        for session in sessions:
            session.start_leaving()
        await self.status_changed.wait_until(
            lambda: all(session.last_error for session in self.sessions.values()),
            compute_deadline(HUB_TIMEOUT_SECONDS),
        )
        await self.close()
        for store in (session.assignments.store for session in sessions):
            for record in store.list_by_state(*IN_PROGRESS_STATES, *UNSENT_STATES):
                store.finish_assignment(record, "lost")
        self.node.store.write("DELETE FROM hub_work")

    async def close(self) -> None:
        self._stop_watching_seats()
        self.usage_forwarder.close()
        for task in self._session_tasks:
            task.cancel()
        self._mirror_task.cancel()
        await asyncio.wait([self._poll_task, self._mirror_task, *self._session_tasks])

    def _stop_watching_seats(self) -> None:
        self._poll_task.cancel()
        with contextlib.suppress(ValueError):
            self.node.agents.seats.on_change.remove(self._sync_sessions)

    async def _run_session(self, session: AgentSession) -> None:
        try:
            await session.run()
        finally:
            del self.sessions[session.seat]
            self.status_changed.notify_all()
            await session.close_connection()

    async def _poll_seats(self) -> None:
        while True:
            self._sync_sessions()
            await asyncio.sleep(TICK_SECONDS)

    def _sync_sessions(self) -> None:
        seats = self.node.agents.seats
        for name in seats.attached:
            if seats.known[name].profile != UNANNOUNCED_PROFILE:
                self.ensure_session(name)
        for session in self.sessions.values():
            # The disk is full. The next poll retries.
            with contextlib.suppress(CoveyError):
                session.check_seat()
