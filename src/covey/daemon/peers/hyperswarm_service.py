"""Runs the Hyperswarm bridge while a peer needs it, and restarts it if it exits."""

import asyncio
import importlib.util
import logging
import re
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from covey.concurrency.backoff import compute_backoff
from covey.concurrency.notifier import Notifier, compute_deadline, get_loop_time
from covey.daemon.context import ServiceContext
from covey.errors import CoveyError
from covey.net.hyperswarm import get_node_js_error
from covey.protocol.identity import derive_discovery_key

if TYPE_CHECKING:
    from covey.daemon.peers.hyperswarm_connections import HyperswarmConnectionManager

FALLBACK_DELAY_SECONDS = 10
"""How long iroh has to reach a peer before Hyperswarm tries too."""

_LINGER_SECONDS = 60
_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 300
_HOUR_SECONDS = 3600
_BOOTSTRAP_NODE_PATTERN = re.compile(r"[A-Za-z0-9.@_-]+:([0-9]{1,5})")

log = logging.getLogger(__name__)


def start_hyperswarm_service(context: ServiceContext) -> Coroutine[Any, Any, None]:
    return HyperswarmService(context).run()


class HyperswarmService:
    """Starts, supervises and stops the bridge process, and installs its npm package if necessary."""

    def __init__(self, context: ServiceContext) -> None:
        self._node = node = context.node
        self._state_directory = context.state_directory
        self._connections: HyperswarmConnectionManager | None = None
        self._last_error = ""
        self._missing_since: dict[str, float] = {}
        self._last_needed_at = 0.0
        self._is_only_transport = node.settings.transports == "hyperswarm" or not importlib.util.find_spec(
            "iroh"
        )
        self._changed = Notifier()
        node.peers.on_change.append(self._changed.notify_all)
        node.replication.peer_manager.on_change.append(self._changed.notify_all)
        context.admin.problem_sources.append(self._get_problems)

    async def run(self) -> None:
        failure_count = 1
        while not self._get_disabled_reason():
            while not self._is_needed():
                await self._changed.wait(compute_deadline(1 if self._missing_since else _HOUR_SECONDS))
            started_at = get_loop_time()
            try:
                await self._run_bridge()
            except (OSError, CoveyError) as error:
                error_message = (
                    str(error) if isinstance(error, CoveyError) else f"Hyperswarm stopped: {error}."
                )
                if error_message != self._last_error:
                    log.warning("%s", error_message, extra={"action": "hyperswarm"})
                self._last_error = error_message
                was_stable = get_loop_time() - started_at > _LINGER_SECONDS and isinstance(
                    error, ConnectionError
                )
                failure_count = 1 if was_stable else failure_count + 1
                await asyncio.sleep(
                    compute_backoff(failure_count, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
                )

    async def _run_bridge(self) -> None:
        from covey.net.hyperswarm.bridge import NotInstalledError
        from covey.net.hyperswarm.install import MANUAL_INSTALL_HINT, install_package

        if error_message := get_node_js_error():
            raise CoveyError(error_message, code="transport_unavailable")
        try:
            await self._serve_connections()
        except NotInstalledError:
            if (network := self._node.settings.network) != "internet":
                raise CoveyError(
                    f"The hyperswarm package is missing, and `network` = {network} rules out npm.",
                    code="transport_unavailable",
                    hint=f"{MANUAL_INSTALL_HINT}.",
                ) from None
            self._last_error = (
                "npm is installing the hyperswarm package. Some peers are out of reach until then."
            )
            await install_package(self._state_directory)
            await self._serve_connections()

    async def _serve_connections(self) -> None:
        from covey.daemon.peers.hyperswarm_connections import HyperswarmConnectionManager
        from covey.net.hyperswarm.bridge import Bridge
        from covey.net.hyperswarm.install import get_modules_directory
        from covey.net.hyperswarm.messages import StartMessage

        node, settings = self._node, self._node.settings
        start_message = StartMessage(
            seed=node.identity.seed.hex(),
            discovery_key=derive_discovery_key(settings.topic).hex(),
            bootstrap=settings.dht_bootstrap or None,
            host="127.0.0.1" if settings.network == "local" else "0.0.0.0",
        )
        async with Bridge.start_process(
            start_message, get_modules_directory(self._state_directory)
        ) as bridge:
            self._connections = connections = HyperswarmConnectionManager(node, bridge, self._changed)
            try:
                await connections.run(self._should_keep_running)
            finally:
                self._connections = None
        self._last_error = ""

    def _get_disabled_reason(self) -> str:
        """Describe the setting that disables Hyperswarm, or return "" if it is enabled."""
        settings = self._node.settings
        if settings.transports == "iroh":
            return "`transports` is iroh"
        if settings.network != "internet" and not settings.dht_bootstrap:
            return f"`network` is {settings.network} and `dht_bootstrap` names no DHT of your own"
        for address in settings.dht_bootstrap:
            if not (match := _BOOTSTRAP_NODE_PATTERN.fullmatch(address)) or not 0 < int(match[1]) < 65536:
                return f"{address!r} in `dht_bootstrap` is not host:port (a name or an IPv4 address)"
        return ""

    def _has_no_alternative(self) -> bool:
        peers, sessions = self._node.peers, self._node.replication.peer_manager.sessions
        iroh_peers = {
            key for key, session in sessions.items() if session.connection.stream.transport == "iroh"
        }
        return (self._is_only_transport and peers.is_open) or any(
            self._is_only_transport or peer.addresses is None
            for key, peer in peers.paired.items()
            if key not in iroh_peers
        )

    def _is_needed(self) -> bool:
        peers, sessions, now = (
            self._node.peers,
            self._node.replication.peer_manager.sessions,
            get_loop_time(),
        )
        self._missing_since = {
            key: self._missing_since.get(key, now) for key in peers.paired.keys() - sessions.keys()
        }
        return (
            peers.is_open
            or self._has_no_alternative()
            or any(now - since >= FALLBACK_DELAY_SECONDS for since in self._missing_since.values())
            or any(session.connection.stream.transport == "hyperswarm" for session in sessions.values())
        )

    def _should_keep_running(self) -> bool:
        if self._is_needed():
            self._last_needed_at = get_loop_time()
        peers = self._node.peers
        return (
            bool(peers.paired or peers.is_open) and get_loop_time() - self._last_needed_at < _LINGER_SECONDS
        )

    def _get_problems(self) -> list[str]:
        if reason := self._get_disabled_reason():
            settings = self._node.settings
            is_misconfigured = settings.dht_bootstrap and settings.transports != "iroh"
            should_report = is_misconfigured or self._has_no_alternative()
            return (
                [f"Hyperswarm is off, as {reason}. No P2PA node can be reached without it."]
                if should_report
                else []
            )
        if not self._is_needed():
            return []
        if self._connections is None or self._connections.is_online is None:
            return [self._last_error]
        return (
            []
            if self._connections.is_online
            else ["No node of Hyperswarm's DHT answers. Is outgoing UDP blocked?"]
        )
