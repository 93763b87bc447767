"""Runs LAN discovery while a peer is disconnected or inbound connections are expected."""

import asyncio
import importlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.node.node import Node
from covey.protocol.admission import compute_mdns_name

if TYPE_CHECKING:
    from covey.net.mdns import MdnsService

_FAST_ANNOUNCE_INTERVAL_SECONDS = 3
_FAST_PHASE_SECONDS = 600
_SLOW_ANNOUNCE_INTERVAL_SECONDS = 60

log = logging.getLogger(__name__)


class LanDiscovery:
    """Starts and stops mDNS on demand and schedules this node's announcements."""

    def __init__(self, node: Node, on_change: Callable[[], None]) -> None:
        self._node = node
        self._on_change = on_change
        self._mdns: MdnsService | None = None
        self._hosts: list[str] = []
        self._fast_phase_ends_at = self._next_announce_at = 0.0

    def get_addresses(self, key: str, topic: str) -> list[str]:
        if not (self._mdns and self._mdns.records):
            return []
        name = compute_mdns_name(topic, key)
        return [
            address
            for record in self._mdns.records.values()
            if record.name == name
            for address in record.addresses
        ]

    def get_open_node_keys(self) -> set[str]:
        """Return the keys of the nodes that advertise open mode under this node's topic."""
        records, topic = self._mdns.records.values() if self._mdns else (), self._node.settings.topic
        return {
            record.key
            for record in records
            if record.key and record.name == compute_mdns_name(topic, record.key)
        }

    def start_fast_announcements(self) -> None:
        self._fast_phase_ends_at, self._next_announce_at = compute_deadline(_FAST_PHASE_SECONDS), 0

    async def poll(self, hosts: list[str], port: int) -> None:
        """Keep discovery running on the interfaces in `hosts`, advertising `port`. Call it every second or
        two.
        """
        hosts = [host for host in hosts if ":" not in host]
        if hosts != self._hosts:
            await self.stop()
            self._hosts = hosts
            if hosts:
                await self._start_mdns(port)
        elif self._mdns and get_loop_time() >= self._next_announce_at:
            self._mdns.announce()
            is_slow_phase = get_loop_time() > self._fast_phase_ends_at
            self._next_announce_at = compute_deadline(
                (_SLOW_ANNOUNCE_INTERVAL_SECONDS if is_slow_phase else _FAST_ANNOUNCE_INTERVAL_SECONDS) - 0.5
            )

    async def stop(self) -> None:
        mdns, self._mdns, self._hosts = self._mdns, None, []
        if mdns is not None:
            await mdns.close()

    async def _start_mdns(self, port: int) -> None:
        # Import in a thread, so that agents' calls are not blocked.
        await asyncio.to_thread(importlib.import_module, "covey.net.mdns")
        from zeroconf import Error as ZeroconfError

        from covey.net.mdns import MdnsService

        node = self._node
        key = node.identity.public_key
        name = compute_mdns_name(node.settings.topic, key)
        try:
            self._mdns = MdnsService(
                self._hosts, port, name, key if node.peers.is_open else "", self._on_change
            )
            await self._mdns.start()
        except (OSError, ZeroconfError) as error:
            log.warning("LAN discovery could not start: %r", error, extra={"action": "discover"})
        self.start_fast_announcements()
