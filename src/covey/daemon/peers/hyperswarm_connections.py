"""Manages peer connections over one running Hyperswarm bridge."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from covey.concurrency.backoff import compute_backoff
from covey.concurrency.notifier import Notifier, compute_deadline, get_loop_time
from covey.daemon.peers.hyperswarm_admission import admit_stream
from covey.errors import CoveyError
from covey.net.hyperswarm.bridge import Bridge
from covey.net.hyperswarm.messages import PolicyMessage
from covey.net.hyperswarm.stream import HyperswarmStream
from covey.node.node import Node
from covey.protocol.hlc import SECOND_MS

_INITIAL_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 30.0
"""A peer dials us when it starts, and each attempt costs the DHT a query, so our attempts can be infrequent.
"""
_STABLE_CONNECTION_MS = 10 * SECOND_MS
"""A connection that closes sooner than this does not reset the backoff."""
_ANNOUNCEMENT_TIMEOUT_SECONDS = 3
"""P2PA waits five seconds for our hello frame."""
_MAX_UNPAIRED_HANDSHAKES = 64


class _Backoff(msgspec.Struct):
    due_at: float = 0
    attempt_count: int = 0

    def advance_if_due(self) -> bool:
        if is_due := self.due_at <= get_loop_time():
            self.attempt_count += 1
            self.due_at = compute_deadline(
                compute_backoff(self.attempt_count, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
            )
        return is_due


class HyperswarmConnectionManager:
    """Accepts inbound streams and dials each disconnected peer."""

    def __init__(self, node: Node, bridge: Bridge, changed: Notifier) -> None:
        self.is_online: bool | None = None
        self._node = node
        self._bridge = bridge
        self._changed = changed
        self._announced: set[str] = set()
        self._dial_backoffs: dict[str, _Backoff] = {}
        self._lookup_backoff = _Backoff()
        self._is_lookup_running = False
        self._unpaired_handshakes = 0
        self._stream_tasks: set[asyncio.Task[None]] = set()

    async def run(self, is_needed: Callable[[], bool]) -> None:
        """Run while `is_needed` returns True. If the bridge process exits first, raise its listener's
        exception.
        """
        listen_task = asyncio.create_task(self._bridge.dispatch_events(self))
        listen_task.add_done_callback(lambda _: self._changed.notify_all())
        try:
            while is_needed() and not listen_task.done():
                self._reconcile_connections()
                await self._changed.wait(compute_deadline(1))
            if listen_task.done():
                listen_task.result()
            # A peer that was just removed may still be receiving its notification.
            if self._stream_tasks:
                await asyncio.wait(self._stream_tasks, timeout=1)
        finally:
            # This closes every stream.
            listen_task.cancel()
            await asyncio.gather(listen_task, *self._stream_tasks, return_exceptions=True)

    def on_stream(self, stream: HyperswarmStream) -> None:
        self._stream_tasks.add(task := asyncio.create_task(self._serve_stream(stream)))
        task.add_done_callback(self._stream_tasks.discard)

    def on_found(self, keys: list[str]) -> None:
        self._announced, self._is_lookup_running = set(keys), False
        self._changed.notify_all()

    def on_refused(self, key: str) -> None:
        self._node.replication.peer_manager.rejected_connection_count += 1

    def on_online(self, is_online: bool) -> None:
        if is_online and self.is_online is False:
            self._dial_backoffs, self._lookup_backoff = {}, _Backoff()
        self.is_online = is_online
        self._changed.notify_all()

    def _reconcile_connections(self) -> None:
        peers = self._node.peers
        # Covey peers dial by key. Only P2PA nodes and unpaired peers need to find us under the topic.
        announce = peers.is_open or any(peer.addresses is None for peer in peers.paired.values())
        self._bridge.set_policy(PolicyMessage(frozenset(peers.paired), peers.is_open, announce))
        if peers.is_open and self._lookup_backoff.advance_if_due():
            self._start_lookup()
        target_keys = {*peers.paired, *filter(peers.is_allowed, self._announced)}
        self._dial_backoffs = {key: self._dial_backoffs.get(key) or _Backoff() for key in target_keys}
        for key in target_keys:
            session = self._node.replication.peer_manager.sessions.get(key)
            if session is None and self._dial_backoffs[key].advance_if_due():
                self._bridge.dial(key)
            elif session and self._node.now() - session.connection.opened_at > _STABLE_CONNECTION_MS:
                self._dial_backoffs[key] = _Backoff()

    def _start_lookup(self) -> None:
        if not self._is_lookup_running:
            self._is_lookup_running = True
            self._bridge.start_lookup()

    async def _is_announced(self, key: str) -> bool:
        """Wait briefly for `key` to be announced: a new node dials the peers it finds before its lookup ends
        and announces it.
        """
        deadline = compute_deadline(_ANNOUNCEMENT_TIMEOUT_SECONDS)
        while key not in self._announced and get_loop_time() < deadline:
            self._start_lookup()
            await self._changed.wait_until(lambda: key in self._announced, compute_deadline(0.5))
        return key in self._announced

    async def _serve_stream(self, stream: HyperswarmStream) -> None:
        with contextlib.suppress(OSError, CoveyError):
            if await self._admit_stream(stream):
                await self._node.replication.peer_manager.serve_stream(stream)
        await stream.close()
        self._changed.notify_all()

    async def _admit_stream(self, stream: HyperswarmStream) -> bool:
        peer_manager, is_unpaired = (
            self._node.replication.peer_manager,
            stream.peer_key not in self._node.peers.paired,
        )
        if not peer_manager.admit_peer(stream.peer_key) or (
            is_unpaired and self._unpaired_handshakes >= _MAX_UNPAIRED_HANDSHAKES
        ):
            return False
        self._unpaired_handshakes += is_unpaired
        try:
            is_admitted = await admit_stream(self._node, stream, self._is_announced)
        finally:
            self._unpaired_handshakes -= is_unpaired
        peer_manager.rejected_connection_count += is_unpaired and not is_admitted
        return is_admitted
