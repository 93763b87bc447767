"""Joining, hosting, sharing and leaving a hub."""

import asyncio
import contextlib
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.daemon.context import ServiceContext
from covey.errors import CoveyError
from covey.hub_connector.connector import HubConnector
from covey.hub_connector.membership import Membership, read_membership, save_membership
from covey.hub_connector.registration import join_hub
from covey.hub_connector.supervisor import HubSupervisor
from covey.hub_connector.tunnel import TunnelClient, serve_tunnel_stream
from covey.hubclient.client import validate_token, validate_url
from covey.operations.hub import TOOLS, HubReport, JoinHub
from covey.protocol.identity import derive_node_id, get_fingerprint
from covey.tools.hub import HubTools
from covey.tools.hub_runs import HubRuns
from covey.tools.hub_tasks import HubTaskSource

if TYPE_CHECKING:
    from covey.net.iroh_transport import QuicStream

_CONNECT_TIMEOUT_SECONDS = 10
_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


class HubMembership:
    """Owns the node's hub connector, the hosted hub or tunnel behind it, and the tunnels of peers that share
    it.
    """

    def __init__(self, context: ServiceContext, not_joined_message: str) -> None:
        self._node, self._state_directory, self._not_joined_message = (
            context.node,
            context.state_directory,
            not_joined_message,
        )
        self._operations = context.operations
        self._connector: HubConnector | None = None
        self._endpoint: HubSupervisor | TunnelClient | None = None
        """The hub process or tunnel that this node runs to reach the hub."""
        self._tunnel_tasks: dict[asyncio.Task[None], str] = {}
        self._startup_error = ""
        self._lock = asyncio.Lock()
        context.admin.problem_sources.append(self._get_problems)
        self._node.peers.on_change.append(self._cancel_unauthorized_tunnels)

    def resume_membership(self) -> None:
        try:
            if saved := read_membership(self._state_directory):
                port = urlsplit(saved.url).port or 0
                if saved.hosted:
                    self._endpoint = HubSupervisor(self._state_directory, port)
                elif saved.peer:
                    self._endpoint = TunnelClient(self._node, saved.peer, port)
                    saved.url = self._endpoint.url
                self._start_connector(saved)
        except (CoveyError, OSError, ValueError) as error:
            self._startup_error = str(error)

    async def join_hub(self, call: JoinHub) -> HubReport:
        hosted = call.host_on_port is not None
        url = validate_url(call.target) if "://" in call.target else ""
        peer = "" if hosted or url else self._resolve_peer(call.target)
        async with self._lock, contextlib.AsyncExitStack() as on_failure:
            previous, endpoint = self._connector.membership if self._connector else None, self._endpoint
            if previous and not (
                previous.hosted if hosted else previous.peer == peer if peer else previous.url == url
            ):
                raise CoveyError(
                    "This node has joined another hub.",
                    code="hub_already_joined",
                    hint="Run `covey hub leave` first.",
                )
            token = validate_token(call.token) or (previous.token if previous else "")
            if (
                isinstance(endpoint, HubSupervisor)
                and endpoint.unavailable_reason
                and call.host_on_port is not None
            ):
                # Restart it: its port may have been in use, and the setting may have changed since.
                await endpoint.close()
                endpoint = self._endpoint = HubSupervisor(self._state_directory, call.host_on_port)
            if endpoint is None and not url:
                endpoint = (
                    TunnelClient(self._node, peer)
                    if peer
                    else HubSupervisor(self._state_directory, call.host_on_port or 0)
                )
                on_failure.push_async_callback(endpoint.close)
            if endpoint:
                url = (
                    await endpoint.wait_until_started()
                    if isinstance(endpoint, HubSupervisor)
                    else endpoint.url
                )
            await self._wait_for_peer(peer)
            joined = await self._register_with_hub(previous, url, token)
            joined.peer, joined.hosted, joined.work = peer, hosted or joined.hosted, call.work
            self._save_membership(joined)
            on_failure.pop_all()
            self._endpoint, connector = endpoint, self._connector
            if connector and previous and (previous.hub_id, previous.url) == (joined.hub_id, url):
                connector.update_membership(joined)
            else:
                self._detach_connector()
                if connector and previous:
                    await (connector.close() if previous.hub_id == joined.hub_id else connector.leave_hub())
                self._start_connector(joined)
        return self._build_report()

    async def leave_hub(self) -> HubReport:
        async with self._lock:
            final_report, connector = self._build_report(), self._connector
            self._detach_connector()
            if connector:
                await connector.leave_hub()
            self._save_membership(None)
            await self.close()
            return final_report

    async def set_shared(self, shared: bool) -> HubReport:
        if self._connector is None:
            raise CoveyError(self._not_joined_message, code="hub_not_joined")
        membership = self._connector.membership
        is_loopback = (
            membership.url.startswith("http:") and urlsplit(membership.url).hostname in _LOOPBACK_HOSTS
        )
        if shared and (membership.peer or not is_loopback):
            raise CoveyError(
                "Only a hub on this machine's loopback address can be shared.", code="hub_not_local"
            )
        membership.shared = shared
        self._save_membership(membership)
        self._cancel_unauthorized_tunnels()
        return self._build_report()

    async def get_report(self) -> HubReport:
        if isinstance(self._endpoint, HubSupervisor):
            # The report includes the error.
            with contextlib.suppress(CoveyError):
                await self._endpoint.wait_until_started()
        return self._build_report()

    def accept_tunnel(self, peer_key: str, stream: QuicStream) -> None:
        hub_address = None
        if self._connector and self._may_use_hub(peer_key):
            if (supervisor := self._get_supervisor()) and supervisor.unavailable_reason:
                self._track_tunnel(asyncio.create_task(stream.close()), peer_key)
                return
            address = urlsplit(self._connector.membership.url)
            hub_address = address.hostname or "", address.port or 80
        self._track_tunnel(asyncio.create_task(serve_tunnel_stream(stream, hub_address)), peer_key)

    async def close(self) -> None:
        connector, endpoint = self._connector, self._endpoint
        self._detach_connector()
        self._endpoint = None
        if connector:
            await connector.close()
        if endpoint:
            await endpoint.close()

    def _save_membership(self, membership: Membership | None) -> None:
        try:
            save_membership(self._state_directory, membership)
        except OSError as error:
            raise CoveyError(f"The membership could not be saved: {error}", code="storage_failed") from None

    def _start_connector(self, membership: Membership) -> None:
        router = self._operations.task_router
        self._connector = connector = HubConnector(
            self._node, self._state_directory, membership, self._get_supervisor, router.report_hub_change
        )
        self._startup_error = ""
        router.hub, router.runs = HubTaskSource(connector), HubRuns(connector)
        router.report_hub_change()
        self._operations.register_tools(HubTools(connector).handlers)
        self._node.tasks.queue.notifier.notify_all()

    def _detach_connector(self) -> None:
        self._connector, self._startup_error = None, ""
        router = self._operations.task_router
        router.hub = router.runs = None
        router.report_hub_change()
        self._operations.unregister_tools(TOOLS, self._not_joined_message)
        self._cancel_unauthorized_tunnels()

    async def _register_with_hub(self, previous: Membership | None, url: str, token: str) -> Membership:
        """Validate `token` with the hub, unless it is already in use. On the same hub, seats keep their node
        IDs.
        """
        if previous and (previous.url, previous.token) == (url, token):
            return previous
        joined = await join_hub(url, token, self._node.peers.own_label)
        if previous and previous.hub_id == joined.hub_id:
            joined.seats, joined.hosted, joined.shared = previous.seats, previous.hosted, previous.shared
            # Keep the operator, who owns the goals submitted so far.
            joined.operator = previous.operator
        return joined

    async def _wait_for_peer(self, peer_key: str) -> None:
        deadline = compute_deadline(_CONNECT_TIMEOUT_SECONDS)
        manager = self._node.replication.peer_manager
        while peer_key and peer_key not in manager.sessions and get_loop_time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    def _resolve_peer(self, name: str) -> str:
        paired, normalized_name = self._node.peers.paired, name.strip().casefold()
        matches = [
            key
            for key, peer in paired.items()
            if normalized_name in (peer.label.casefold(), key, derive_node_id(key), get_fingerprint(key))
        ]
        if len(matches) == 1:
            return matches[0]
        known_peers = (
            ", ".join(f"{get_fingerprint(key)} ({paired[key].label})" for key in matches or paired) or "none"
        )
        error_message = (
            "Several peers have that name" if matches else "That is neither a URL nor a paired node"
        )
        raise CoveyError(
            f"{error_message}.",
            code="invalid_argument",
            hint=f"A hub's URL starts with http:// or https://. Peers: {known_peers}.",
        )

    def _may_use_hub(self, peer_key: str) -> bool:
        return (
            bool(self._connector and self._connector.membership.shared)
            and peer_key in self._node.peers.paired
        )

    def _track_tunnel(self, task: asyncio.Task[None], peer_key: str) -> None:
        self._tunnel_tasks[task] = peer_key
        task.add_done_callback(self._tunnel_tasks.pop)

    def _cancel_unauthorized_tunnels(self) -> None:
        for task, peer_key in self._tunnel_tasks.items():
            if not self._may_use_hub(peer_key):
                task.cancel()

    def _get_supervisor(self) -> HubSupervisor | None:
        return self._endpoint if isinstance(self._endpoint, HubSupervisor) else None

    def _build_report(self) -> HubReport:
        if (connector := self._connector) is None:
            return HubReport(error_message=self._startup_error)
        membership = connector.membership
        return HubReport(
            url=membership.url,
            through=membership.peer and self._node.peers.describe_node(derive_node_id(membership.peer)),
            hosted=membership.hosted,
            pid=self._endpoint.pid if isinstance(self._endpoint, HubSupervisor) else 0,
            shared=membership.shared,
            work=membership.work,
            seats={
                seat: registration.node_id
                for seat, registration in membership.seats.items()
                if seat in connector.sessions
            },
            undelivered=connector.undelivered_count,
            error_message=connector.last_error,
        )

    def _get_problems(self) -> list[str]:
        report = self._build_report()
        pending_note = f" Results waiting for it: {report.undelivered}." if report.undelivered else ""
        return [f"Hub: {report.error_message}{pending_note}"] if report.error_message else []
