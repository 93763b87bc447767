"""Relays notifications between the processes of one hub.

A notification is only a hint, but a lost one would leave a waiter blocked. So each process numbers its
messages and sends one at least every second. On a sequence gap, a new peer or a heartbeat timeout, a process
wakes all its waiters, which then read the database. A process with no peers sends only heartbeats.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import Mapping
from typing import NoReturn

import msgspec

from covey.hub.admin.pubsub import MAX_MESSAGE_BYTES, Channel, Connection
from covey.hub.core.notifier import TopicNotifier

log = logging.getLogger("covey.hub.relay")

HEARTBEAT_SECONDS = 1.0
_MAX_MISSED_HEARTBEATS = 4
_TOPICS_PER_MESSAGE = 80


class _Message(msgspec.Struct, array_like=True):
    sender: str
    seq: int
    due: dict[str, int] | None
    """None if the topics exceed MAX_MESSAGE_BYTES."""


class NotificationRelay:
    """Connects the local `notifier` to other processes through `channels`."""

    def __init__(self, notifier: TopicNotifier, channels: Mapping[str, Channel]) -> None:
        self.notifier, self.id = notifier, secrets.token_hex(6)
        self._links = [_ChannelLink(name, channel, self) for name, channel in channels.items()]

    def get_channel_status(self) -> dict[str, bool]:
        return {link.name: link.is_up for link in self._links}

    def get_peer_ids(self) -> set[str]:
        return {peer for link in self._links for peer in link.peers if peer != self.id}

    async def run_forever(self) -> None:
        if self._links:
            self.notifier.forward = self._forward_notifications
            async with asyncio.TaskGroup() as group:
                for link in self._links:
                    group.create_task(link.maintain_connection())

    def _forward_notifications(self, due: Mapping[str, int]) -> None:
        """Send on the first link that reaches every known peer, or else on all links that are up."""
        peers = self.get_peer_ids()
        usable = [link for link in self._links if link.is_up and peers]
        for link in next(([link] for link in usable if peers <= link.peers.keys()), usable):
            link.enqueue_topics(due)
        if not usable:
            self.signal_gap()

    def signal_gap(self, *, immediately: bool = False) -> None:
        """Skip a sequence number, so that peers detect a lost notification and wake all their waiters."""
        for link in self._links:
            link.seq += 1
            if immediately:
                link.enqueue_topics({})

    def handle_peer_change(self) -> None:
        self.notifier.is_shared = bool(self.get_peer_ids())
        self.notifier.notify_all()


class _ChannelLink:
    def __init__(self, name: str, channel: Channel, relay: NotificationRelay) -> None:
        self.name, self._channel, self._relay = name, channel, relay
        self.is_up = False
        self.seq = 0
        self.peers: dict[str, tuple[int, float]] = {}
        """The last sequence number of each peer, and the time at which it arrived."""
        self._pending: dict[str, int] = {}
        self._has_pending = asyncio.Event()

    def enqueue_topics(self, due: Mapping[str, int]) -> None:
        for topic, due_at in due.items():
            self._pending[topic] = min(due_at, self._pending.get(topic, due_at))
        self._has_pending.set()

    async def maintain_connection(self) -> NoReturn:
        reported = False
        while True:
            try:
                await self._run_connection()
            except Exception as error:
                if self.is_up or not reported:
                    cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                    fields = {"action": "channel_down", "channel": self.name}
                    log.warning("No wake-ups through %s: %r", self.name, cause, extra=fields)
                reported = True
            if self.is_up:
                self.is_up = False
                self.peers.clear()
                self._relay.signal_gap(immediately=True)
                self._relay.handle_peer_change()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _run_connection(self) -> None:
        """The channel echoes this process's heartbeats, so a receive timeout means that the connection is
        dead.
        """
        timeout_seconds = _MAX_MISSED_HEARTBEATS * HEARTBEAT_SECONDS
        async with (
            asyncio.timeout(timeout_seconds) as timeout,
            self._channel() as connection,
            contextlib.aclosing(connection.messages) as messages,
            asyncio.TaskGroup() as group,
        ):
            group.create_task(self._send_messages(connection))
            async for payload in messages:
                with contextlib.suppress(msgspec.DecodeError):
                    if self._handle_message(msgspec.json.decode(payload, type=_Message)):
                        timeout.reschedule(asyncio.get_running_loop().time() + timeout_seconds)
            raise ConnectionError("The channel was closed")

    def _handle_message(self, message: _Message) -> bool:
        """Process `message`, and return whether this process sent it."""
        relay, now, previous = self._relay, time.monotonic(), self.peers.get(message.sender)
        if message.sender == relay.id:
            if not self.is_up:
                self.is_up = True
                relay.handle_peer_change()
                log.info(
                    "Wake-ups through %s", self.name, extra={"action": "channel_up", "channel": self.name}
                )
            for peer, (_, received_at) in list(self.peers.items()):
                # The peer may have died between a commit and its notification.
                if received_at < now - _MAX_MISSED_HEARTBEATS * HEARTBEAT_SECONDS:
                    del self.peers[peer]
                    relay.handle_peer_change()
            return True
        self.peers[message.sender] = (message.seq, now)
        if previous is None:
            self.enqueue_topics({})
            relay.handle_peer_change()
        elif message.due is None or message.seq != previous[0] + 1:
            relay.notifier.notify_all()
        else:
            relay.notifier.notify_topics(message.due)
        return False

    async def _send_messages(self, connection: Connection) -> NoReturn:
        """Topics enqueued while a message is being sent are combined into the next message."""
        while True:
            self._has_pending.clear()
            due, self._pending = self._pending, {}
            for topics in list(itertools.batched(due.items(), _TOPICS_PER_MESSAGE, strict=False)) or [()]:
                self.seq += 1
                payload = msgspec.json.encode(_Message(self._relay.id, self.seq, dict(topics)))
                if len(payload) > MAX_MESSAGE_BYTES:
                    payload = msgspec.json.encode(_Message(self._relay.id, self.seq, None))
                await connection.send(payload)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._has_pending.wait()
