"""Discovers nodes on the local network by multicast DNS."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

import msgspec
from zeroconf import IPVersion, ServiceInfo, ServiceStateChange
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from covey.net.addresses import filter_direct_addresses, format_addresses
from covey.protocol.identity import PUBLIC_KEY_PATTERN
from covey.protocol.invites import MAX_ADDRESSES

SERVICE_TYPE = "_covey._udp.local."

_MAX_RECORDS = 256
_RESOLVE_TIMEOUT_MS = 2000
_TTL_SECONDS = 120


class ServiceRecord(msgspec.Struct, frozen=True):
    """An advertisement from a machine on the LAN. It is unauthenticated until a handshake succeeds."""

    name: str
    key: str
    """Set only by a node in open mode."""
    addresses: tuple[str, ...]


class MdnsService:
    """Advertises one node on the IPv4 interfaces in `hosts`, and browses for others."""

    def __init__(
        self, hosts: list[str], port: int, name: str, key: str, on_change: Callable[[], None]
    ) -> None:
        self.records: dict[str, ServiceRecord] = {}
        self._on_change = on_change
        self._lookups: dict[str, asyncio.Task[None]] = {}
        # Use a new instance name each time, so that no cache mixes old addresses with new ones.
        instance = f"covey-{secrets.token_hex(6)}"
        self._service_info = ServiceInfo(
            SERVICE_TYPE,
            f"{instance}.{SERVICE_TYPE}",
            port=port,
            properties={"n": name, "k": key} if key else {"n": name},
            server=f"{instance}.local.",
            parsed_addresses=hosts,
            other_ttl=_TTL_SECONDS,
        )
        self._mdns = AsyncZeroconf(interfaces=hosts, ip_version=IPVersion.V4Only)
        self._browser = AsyncServiceBrowser(self._mdns.zeroconf, SERVICE_TYPE, handlers=[self._on_service])

    async def start(self) -> None:
        # The name is random, so skip the one-second probe for a name conflict.
        await self._mdns.async_register_service(self._service_info, cooperating_responders=True)

    def announce(self) -> None:
        """Broadcast the service. Browsers query only at startup, so they miss a node that was unreachable
        then.
        """
        zeroconf = self._mdns.zeroconf
        zeroconf.async_send(zeroconf.generate_service_broadcast(self._service_info, None))

    async def close(self) -> None:
        await self._browser.async_cancel()
        for lookup in self._lookups.values():
            lookup.cancel()
        zeroconf = self._mdns.zeroconf
        if zeroconf.started:
            # Send one goodbye packet. The library's three would delay the node's shutdown.
            zeroconf.registry.async_remove(self._service_info)
            zeroconf.async_send(zeroconf.generate_service_broadcast(self._service_info, 0))
        await self._mdns.async_close()

    def _on_service(self, name: str, state_change: ServiceStateChange, **_: Any) -> None:
        if state_change is ServiceStateChange.Removed:
            if self.records.pop(name, None):
                self._on_change()
        elif (
            name != self._service_info.name
            and name not in self._lookups
            and len(self._lookups) < _MAX_RECORDS
        ):
            self._lookups[name] = lookup = asyncio.create_task(self._resolve_instance(name))
            lookup.add_done_callback(lambda _: self._lookups.pop(name))

    async def _resolve_instance(self, instance: str) -> None:
        info = AsyncServiceInfo(SERVICE_TYPE, instance)
        if not await info.async_request(self._mdns.zeroconf, _RESOLVE_TIMEOUT_MS):
            return
        name, key = (info.decoded_properties.get(field) or "" for field in ("n", "k"))
        addresses = filter_direct_addresses(format_addresses(info.parsed_addresses(), info.port or 0))[
            :MAX_ADDRESSES
        ]
        self.records[instance] = ServiceRecord(
            name, key if PUBLIC_KEY_PATTERN.fullmatch(key) else "", tuple(addresses)
        )
        if len(self.records) > _MAX_RECORDS:
            del self.records[next(iter(self.records))]
        self._on_change()
