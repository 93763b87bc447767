"""Manages peer connections over one bound iroh endpoint."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import msgspec

from covey.concurrency.backoff import compute_backoff
from covey.concurrency.notifier import Notifier, compute_deadline, get_loop_time
from covey.daemon.peers.admission import AdmissionController
from covey.daemon.peers.discovery import LanDiscovery
from covey.net.addresses import get_local_addresses
from covey.node.node import Node
from covey.node.replication.address_book import AddressBook
from covey.node.replication.duplicate_identity import DUPLICATE_IDENTITY_REASON
from covey.operations.admin import CLOSE_NOT_ACCEPTED
from covey.protocol.invites import Invite, Ticket

if TYPE_CHECKING:
    from covey.net.iroh_transport import IrohStream, IrohTransport

# iroh retransmits a dial's first packet after 1, 3, 6 and 10 s. Restarting the dial keeps the gaps within 3
# s.
_DIAL_TIMEOUT_SECONDS = 9.0
_JOIN_DIAL_TIMEOUT_SECONDS = 4.0
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 4.0
_SHUTDOWN_REDIAL_DELAY_SECONDS = 3.0
_DUPLICATE_REDIAL_DELAY_SECONDS = 20.0
# A lookup costs many times the CPU of a dial, and is a request to a third-party server. A peer that starts,
# resumes or changes address looks us up, so our lookups can be infrequent.
_INITIAL_LOOKUP_INTERVAL_SECONDS = 2.0
_MAX_LOOKUP_INTERVAL_SECONDS = 600.0
_SUSPEND_THRESHOLD_MS = 10_000
# A node that is shutting down also closes connections, so one rejection is not conclusive.
_REJECTION_THRESHOLD = 3
_MONITOR_INTERVAL_SECONDS = 1.5
_DISCOVERY_DELAY_SECONDS = 1.0
"""A peer whose address is unchanged responds within this time, so LAN discovery is never imported."""

log = logging.getLogger(__name__)


class _PendingDial(msgspec.Struct):
    addresses: frozenset[str]
    task: asyncio.Task[None]


class IrohConnectionManager:
    """Accepts inbound connections and dials each disconnected peer."""

    def __init__(
        self,
        node: Node,
        transport: IrohTransport,
        bind_direct: Callable[[], Awaitable[IrohTransport]] | None,
        admission: AdmissionController,
        address_book: AddressBook,
        changed: Notifier,
    ) -> None:
        """`bind_direct` creates a second endpoint, without the address lookup that `transport` does for each
        dial.
        """
        self.port = transport.port
        self.is_closing = False
        self._node = node
        self._transport = transport
        self._bind_direct = bind_direct
        self._direct_transport: IrohTransport | None = None
        self._bind_lock = asyncio.Lock()
        self._admission = admission
        self._address_book = address_book
        self._changed = changed
        self._discovery = LanDiscovery(node, changed.notify_all)
        self._addresses = get_local_addresses(self.port, node.settings.network)
        self._pending_dials: dict[str, _PendingDial] = {}
        self._last_dial_at: dict[str, float] = {}
        self._missing_since = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, is_needed: Callable[[], bool], expects_inbound: Callable[[], bool]) -> None:
        self._changed.notify_all()
        self._spawn_task(self._transport.accept_forever(self._admission.should_accept, self._handle_inbound))
        self._spawn_task(self._monitor_network(is_needed, expects_inbound))
        try:
            while is_needed():
                self._dial_missing_peers()
                await self._changed.wait(compute_deadline(3600))
            self.is_closing = True
            # A peer that was just removed may still be receiving its notification.
            if stream_tasks := [task for task in self._tasks if task.get_name() == "link"]:
                await asyncio.wait(stream_tasks, timeout=1)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._discovery.stop()

    async def redeem_invite(self, invite: Invite, ticket: Ticket, timeout_seconds: float) -> bool:
        """Dial the inviter once and present `ticket`. Return False if it did not respond within
        `timeout_seconds`.
        """
        key = invite.public_key
        addresses = [*(invite.addresses or ()), *self._discovery.get_addresses(key, invite.topic)]
        stream = await _dial_with_timeout(
            self._transport, key, addresses, min(timeout_seconds, _JOIN_DIAL_TIMEOUT_SECONDS)
        )
        if stream is not None:
            await self._admission.redeem_invite(stream, invite, ticket, self._addresses)
            self._spawn_task(self._serve_stream(stream), "link")
        return stream is not None

    def _dial_missing_peers(self) -> None:
        node = self._node
        if node.replication.peer_manager.sessions:
            self._address_book.publish_addresses(node.identity.public_key, self._addresses)
        # A P2PA node has no addresses, and no iroh.
        target_keys = {key for key, peer in node.peers.paired.items() if peer.addresses is not None}
        if node.peers.is_open:
            target_keys |= set(filter(node.peers.is_allowed, self._discovery.get_open_node_keys()))
        missing = {
            key: frozenset(self._get_peer_addresses(key))
            for key in target_keys - node.replication.peer_manager.sessions.keys()
        }
        if missing.keys() - self._pending_dials.keys():
            self._discovery.start_fast_announcements()
        self._missing_since = (self._missing_since or get_loop_time()) if missing else 0
        for key, pending_dial in list(self._pending_dials.items()):
            if key not in missing or missing[key] - pending_dial.addresses:
                self._pending_dials.pop(key).task.cancel()
        for key in missing.keys() - self._pending_dials.keys():
            self._pending_dials[key] = _PendingDial(
                missing[key], self._spawn_task(self._run_dial_loop(key, missing[key]))
            )

    async def _run_dial_loop(self, key: str, addresses: frozenset[str]) -> None:
        """Dial `key` with backoff until cancelled, when the peer connects or a new address is learned."""
        rejection_count = 0
        last_close = self._node.replication.peer_manager.last_close_reasons
        next_lookup_at, lookup_interval = 0.0, _INITIAL_LOOKUP_INTERVAL_SECONDS
        # The peer has not restarted yet, and it dials us when it does.
        if last_close.get(key) == "shutdown":
            await asyncio.sleep(_SHUTDOWN_REDIAL_DELAY_SECONDS)
        elif last_close.get(key) == DUPLICATE_IDENTITY_REASON:
            await asyncio.sleep(_DUPLICATE_REDIAL_DELAY_SECONDS)
        for attempt in itertools.count(1):
            backoff_seconds = compute_backoff(attempt, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
            await asyncio.sleep(self._last_dial_at.get(key, 0) + backoff_seconds - get_loop_time())
            self._last_dial_at[key] = get_loop_time()
            if get_loop_time() >= next_lookup_at:
                transport, next_lookup_at = self._transport, compute_deadline(lookup_interval)
                lookup_interval = min(4 * lookup_interval, _MAX_LOOKUP_INTERVAL_SECONDS)
            else:
                transport = await self._get_direct_transport()
            if stream := await _dial_with_timeout(transport, key, list(addresses), _DIAL_TIMEOUT_SECONDS):
                await asyncio.shield(self._spawn_task(self._handle_outbound(stream), "link"))
                rejection_count += 1
            if rejection_count >= _REJECTION_THRESHOLD and last_close.get(key) != "unauthorized":
                last_close[key] = CLOSE_NOT_ACCEPTED

    async def _get_direct_transport(self) -> IrohTransport:
        async with self._bind_lock:
            if self._bind_direct and self._direct_transport is None:
                with contextlib.suppress(OSError):
                    self._direct_transport = await self._bind_direct()
                    self._spawn_task(
                        self._direct_transport.accept_forever(
                            self._admission.should_accept, self._handle_inbound
                        )
                    )
        return self._direct_transport or self._transport

    async def _monitor_network(
        self, is_needed: Callable[[], bool], expects_inbound: Callable[[], bool]
    ) -> None:
        """Track this machine's addresses, and run LAN discovery while a peer is disconnected."""
        network = self._node.settings.network
        reachability = None
        while True:
            sleep_started_at = self._node.now()
            await asyncio.sleep(_MONITOR_INTERVAL_SECONDS)
            was_suspended = self._node.now() - sleep_started_at > _SUSPEND_THRESHOLD_MS
            previous, reachability = reachability, self._transport.get_reachability()
            if was_suspended or previous not in (None, reachability):
                self._restart_dials()
            previous_addresses, self._addresses = self._addresses, get_local_addresses(self.port, network)
            if self._addresses != previous_addresses or not is_needed():
                self._changed.notify_all()
            if has_lost_address := bool(set(previous_addresses) - set(self._addresses)):
                self._close_stale_connections()
            is_missing = (
                self._missing_since and get_loop_time() - self._missing_since > _DISCOVERY_DELAY_SECONDS
            )
            if is_missing or has_lost_address or expects_inbound():
                hosts = [address.rpartition(":")[0] for address in self._addresses[:-1]]
                await self._discovery.poll(hosts, self.port)
            elif not self._missing_since:
                await self._discovery.stop()

    def _restart_dials(self) -> None:
        while self._pending_dials:
            self._pending_dials.popitem()[1].task.cancel()
        self._changed.notify_all()

    def _close_stale_connections(self) -> None:
        """Close every iroh connection. One that uses a lost address would otherwise take ten seconds to time
        out.
        """
        for session in list(self._node.replication.peer_manager.sessions.values()):
            if session.connection.stream.transport == "iroh":
                session.connection.close("moved")

    def _get_peer_addresses(self, key: str) -> list[str]:
        return [
            *self._address_book.get_addresses(key),
            *self._discovery.get_addresses(key, self._node.settings.topic),
        ]

    def _handle_inbound(self, stream: IrohStream) -> None:
        async def admit_and_serve() -> None:
            if await self._admission.run_inbound_handshake(stream):
                await self._serve_stream(stream)

        self._spawn_task(admit_and_serve(), "link")

    async def _handle_outbound(self, stream: IrohStream) -> None:
        if await self._admission.run_outbound_handshake(stream):
            await self._serve_stream(stream)

    async def _serve_stream(self, stream: IrohStream) -> None:
        self._address_book.record_addresses(stream.peer_key, stream.peer_addresses)
        await self._node.replication.peer_manager.serve_stream(stream)

    def _spawn_task(
        self, coroutine: Coroutine[Any, Any, None], name: str | None = None
    ) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A connection failed", exc_info=error, extra={"action": "connect"})


async def _dial_with_timeout(
    transport: IrohTransport, key: str, addresses: list[str], timeout_seconds: float
) -> IrohStream | None:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(timeout_seconds):
            return await transport.dial(key, addresses)
    return None
