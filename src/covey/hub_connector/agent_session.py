"""One seat's session as a node of the hub. Hub calls run in the background, so no tool blocks on them."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from covey.concurrency.backoff import compute_backoff
from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.errors import CoveyError
from covey.hub_connector.assignment_store import IN_PROGRESS_STATES, UNSENT_STATES
from covey.hub_connector.assignments import AssignmentManager, is_credential_error
from covey.hub_connector.events import (
    INSTRUCTION_EVENT_TYPE,
    AssignmentRevoked,
    Notice,
    SeatExpired,
    TaskAssigned,
    TaskOffered,
    decode_seat_event,
)
from covey.hub_connector.registration import register_node
from covey.hubclient.client import HubClient, HubRefusal, HubUnreachable
from covey.hubclient.events import EventView
from covey.hubclient.nodes import NODE_REMOVED, Heartbeat, Hello, WorkerRegistration
from covey.node.agents.seats import UNANNOUNCED_PROFILE
from covey.node.state.journal import JournalEntry
from covey.protocol.hlc import MINUTE_MS
from covey.protocol.repository_runs import Clone

if TYPE_CHECKING:
    from covey.hub_connector.connector import HubConnector

_HEARTBEAT_SECONDS = 30
_MAX_SILENCE_MS = 2 * MINUTE_MS
"""After this long without contact the hub expires the seat's assignments, as the node expires a lease."""
_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS, _REJECTION_RETRY_SECONDS = 0.1, 3, 30
_MAX_LOAD = 5
_MAX_RENEWALS = 100
_DETACHED_SEAT_TTL_MS = 5 * MINUTE_MS

log = logging.getLogger(__name__)


class AgentSession:
    """Registers a seat with the hub, sends its heartbeats, receives its events and syncs its assignments."""

    def __init__(self, connector: HubConnector, seat: str) -> None:
        self.seat = seat
        self.assignments = AssignmentManager(
            connector.node, connector.state_directory, seat, connector.claiming_task_ids
        )
        self.hub: HubClient | None = None
        """Set once the hub has answered its hello."""
        self.last_error = ""
        """Why calls to the hub are failing."""
        self.last_error_code = ""
        self.barred_reason = ""
        """Why the hub excludes this seat from the worker pool."""
        self.has_requested_work = False
        self.clone = Clone()
        """The initialised repository of the worker that has the seat."""
        self._connector, self._node = connector, connector.node
        self._registered_hello: Hello | None = None
        self._is_attached = seat in connector.node.agents.seats.attached
        self._is_leaving = False
        self._is_node_removed = False
        """Kept apart from `last_error_code`, which the end of the event stream overwrites."""
        self._may_replace_removed_node = True
        """False while the agent that used the node is attached, so that a removal stops that agent."""
        self._sync_requested = asyncio.Event()
        self._event_task: asyncio.Task[None] | None = None
        self._heartbeat_task: asyncio.Task[None] | None = None
        self._trigger_task: asyncio.Task[None] | None = None

    @property
    def takes_work(self) -> bool:
        return self._connector.membership.work and self.has_requested_work and self._is_seat_present()

    def request_sync(self) -> None:
        self._sync_requested.set()

    def check_seat(self) -> None:
        """React to a change in the seat's profile or presence."""
        has_gone = self._node.agents.seats.get_liveness(self.seat) in ("died", "absent")
        was_attached, self._is_attached = self._is_attached, self.seat in self._node.agents.seats.attached
        if not self._is_seat_present() or (was_attached and not self._is_attached):
            # Clear this immediately, or the hub might reserve a task for the seat.
            self.has_requested_work, self.clone = False, Clone()
        if self._is_attached and not was_attached:
            self._may_replace_removed_node = True
            if self._is_node_removed:
                # These use the removed node's secret, and an error of theirs would block claims.
                for task in filter(None, (self._event_task, self._heartbeat_task)):
                    task.cancel()
                self._event_task = self._heartbeat_task = None
                self.last_error = ""
                self._connector.membership_changed.notify_all()
        for record in self.assignments.store.list_by_state(*IN_PROGRESS_STATES):
            is_abandoned = has_gone and record.was_attached
            if self._is_leaving or (is_abandoned and record.state == "ready"):
                self.assignments.queue_release(record)
            elif is_abandoned:
                self.assignments.queue_failure(record, "Its agent has gone.")
            else:
                continue
            self.request_sync()
        if self._build_hello() != self._registered_hello or not self._is_seat_present():
            self.request_sync()

    def start_leaving(self) -> None:
        self._is_leaving = True
        self.check_seat()

    async def run(self) -> None:
        """Sync with the hub until the seat has gone and nothing remains to report."""
        while True:
            await self._retry_with_backoff(self._sync_with_hub)
            is_needed = self._is_seat_present() or self.assignments.store.list_by_state(
                *IN_PROGRESS_STATES, *UNSENT_STATES
            )
            if not is_needed and self._registered_hello == self._build_hello():
                return
            await self._sync_requested.wait()

    async def _sync_with_hub(self) -> None:
        self._sync_requested.clear()
        hub = await self._ensure_registered()
        self.last_error = ""
        await self.assignments.send_pending_updates(hub)
        self._connector.status_changed.notify_all()
        await self.assignments.reconcile_with_hub(hub)
        if self.assignments.requester_directory is not None:
            # Register again, since the seat may have just become a worker.
            hub = await self._ensure_registered()
            await self.assignments.claim_next_task(hub, is_allowed=self.takes_work)
            self._node.tasks.queue.notifier.notify_all()
        if self.assignments.store.list_by_state("triggering") and (
            not self._trigger_task or self._trigger_task.done()
        ):
            self._trigger_task = asyncio.create_task(
                self._retry_with_backoff(lambda: self._trigger_sealed_tasks(hub))
            )
        if not (self._is_seat_present() and self._connector.membership.work):
            await self.assignments.release_untracked(hub)

    async def _send_heartbeats(self, hub: HubClient) -> None:
        """Runs separately from other calls, so that a long upload does not cause a liveness timeout."""
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await self._retry_with_backoff(lambda: hub.heartbeat(self._build_heartbeat()))
            if self.barred_reason:
                self._registered_hello = None
            self.request_sync()

    async def _trigger_sealed_tasks(self, hub: HubClient) -> None:
        while pending := self.assignments.store.list_by_state("triggering"):
            await self.assignments.trigger_sealed_task(hub, pending[0])
            self.request_sync()

    async def _retry_with_backoff(self, call: Callable[[], Awaitable[object]]) -> None:
        failure_count = 0
        while True:
            backoff_reset_at = compute_deadline(_REJECTION_RETRY_SECONDS)
            try:
                await self._connector.require_available()
                await call()
                return
            except Exception as error:
                if str(error) != self.last_error:
                    is_unexpected = not isinstance(error, CoveyError | OSError)
                    log.warning("%s: %s", self.seat, error, exc_info=is_unexpected, extra={"action": "hub"})
                self.last_error, self._registered_hello = str(error) or type(error).__name__, None
                self.last_error_code = error.code if isinstance(error, CoveyError) else ""
                self._is_node_removed |= self.last_error_code == NODE_REMOVED
                self.assignments.requester_directory = None
                self.request_sync()
                self._connector.status_changed.notify_all()
                self._node.tasks.queue.notifier.notify_all()
                failure_count = failure_count + 1 if get_loop_time() < backoff_reset_at else 1
                delay_seconds = compute_backoff(failure_count, _INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
                await self._connector.membership_changed.wait(
                    compute_deadline(
                        _REJECTION_RETRY_SECONDS if isinstance(error, HubRefusal) else delay_seconds
                    )
                )

    async def _ensure_registered(self) -> HubClient:
        hello = self._build_hello()
        if self.hub and hello == self._registered_hello:
            return self.hub
        hub = await self._send_hello(hello)
        self.barred_reason, self._may_replace_removed_node = "", False
        self._is_node_removed = False
        try:
            enabled, domains = bool(hello.takes_work), hello.capabilities or None
            await hub.register_worker(
                WorkerRegistration(enabled, domains, _MAX_LOAD, max_silence_ms=_MAX_SILENCE_MS)
            )
        except HubRefusal as error:
            self.barred_reason = str(error)
        self._registered_hello, self.assignments.may_have_new_tasks = hello, True
        self._event_task = self._event_task or asyncio.create_task(self._receive_events(hub))
        self._heartbeat_task = self._heartbeat_task or asyncio.create_task(self._send_heartbeats(hub))
        return hub

    async def _send_hello(self, hello: Hello) -> HubClient:
        membership = self._connector.membership
        if credential := membership.seats.get(self.seat):
            hub = self.hub or HubClient(membership.url, credential.secret)
            try:
                # Verify the secret with a heartbeat: the hub acknowledges and ignores a hello with a wrong
                # secret.
                await hub.heartbeat()
                await hub.hello(hello, credential.node_id)
            except BaseException as error:
                if hub is not self.hub:
                    await hub.close()
                if not isinstance(error, HubRefusal) or not (
                    self._may_replace_removed_node
                    if error.code == NODE_REMOVED
                    else is_credential_error(error)
                ):
                    raise
            else:
                self.hub = hub
                return hub
        _, membership.seats[self.seat] = await register_node(membership.url, membership.seat_token, hello)
        self._connector.persist_membership()
        await self.close_connection()
        self.hub = HubClient(membership.url, membership.seats[self.seat].secret)
        return self.hub

    def _build_hello(self) -> Hello:
        seat = self._node.agents.seats.known.get(self.seat)
        profile = seat.profile if seat else UNANNOUNCED_PROFILE
        return Hello(
            capabilities=list(profile.capabilities),
            model=profile.model or None,
            name=f"{self._node.peers.own_label[:100]}/{self.seat}",
            takes_work=self.takes_work,
            clone=self.clone,
        )

    def _build_heartbeat(self) -> Heartbeat:
        """Return a heartbeat that renews the seat's assignments for as long as it would keep a lease."""
        is_working = self._is_seat_present() and self._node.agents.seats.get_liveness(self.seat) != "idle"
        records = self.assignments.store.list_by_state(*IN_PROGRESS_STATES) if is_working else []
        records += self.assignments.store.list_by_state("completing")
        return Heartbeat(working_on=[record.assignment.id for record in records[:_MAX_RENEWALS]])

    def _is_seat_present(self) -> bool:
        seats = self._node.agents.seats
        liveness, seat = seats.get_liveness(self.seat), seats.known.get(self.seat)
        was_seen_recently = seat is not None and self._node.now() - seat.seen_at < _DETACHED_SEAT_TTL_MS
        return not self._is_leaving and (was_seen_recently if liveness == "absent" else liveness != "died")

    async def _receive_events(self, hub: HubClient) -> None:
        store, node_id = self._node.store, self._connector.membership.seats[self.seat].node_id
        cursor = f"hub_cursor:{node_id}"

        async def read_stream() -> None:
            async with contextlib.aclosing(hub.news(node_id, after=store.get_counter(cursor))) as events:
                async for event in events:
                    self._handle_event(event)
                    store.set_counter(cursor, event.seq)
            raise HubUnreachable("The hub has stopped sending events.")

        await self._retry_with_backoff(read_stream)

    def _handle_event(self, event: EventView) -> None:
        node = self._node
        client = node.agents.seats.attached.get(self.seat)
        is_worker = client is not None and client.is_worker
        if event.type == INSTRUCTION_EVENT_TYPE:
            self.assignments.needs_reconcile = True
            self.request_sync()
        match decode_seat_event(event):
            case TaskAssigned(assignment_id):
                self.assignments.record_assignment(assignment_id)
                self.request_sync()
            case SeatExpired():
                self._registered_hello, self.assignments.needs_reconcile = None, True
                self.request_sync()
            case AssignmentRevoked():
                self.assignments.needs_reconcile = True
                self.request_sync()
            case TaskOffered(task_id, title, role):
                self.assignments.record_offer(task_id)
                node.tasks.queue.notifier.notify_all()
                if self.takes_work and not is_worker:
                    node.state.journal.append_entry(
                        JournalEntry("hub_task", None, task_id=task_id, role=role, text=title)
                    )
            case Notice() as notice if not is_worker or self.assignments.store.list_by_state("held"):
                entry = JournalEntry(
                    "hub",
                    None,
                    task_id=notice.task_id or "",
                    status=event.type,
                    text=notice.text,
                    sender_key=notice.from_node_id or "",
                )
                node.agents.inbox.send_notice(self.seat, entry)

    async def close_connection(self) -> None:
        hub, background_tasks = (
            self.hub,
            [task for task in (self._event_task, self._heartbeat_task, self._trigger_task) if task],
        )
        self.hub = self._event_task = self._heartbeat_task = self._trigger_task = None
        for task in background_tasks:
            task.cancel()
        await asyncio.gather(*background_tasks, return_exceptions=True)
        if hub:
            await hub.close()
