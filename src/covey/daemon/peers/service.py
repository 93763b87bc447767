"""Handles invites and team removals, and keeps iroh bound while any connection is possible."""

import asyncio
import contextlib
import gc
import importlib
import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any

from covey.concurrency.notifier import Notifier, compute_deadline, get_loop_time
from covey.daemon.context import ServiceContext
from covey.daemon.peers.admission import AdmissionController
from covey.daemon.peers.invite_store import InviteStore
from covey.daemon.peers.iroh_connections import IrohConnectionManager
from covey.errors import CoveyError
from covey.net.addresses import get_local_addresses, get_local_hosts
from covey.node.membership import Team
from covey.node.replication.address_book import ADDRESS_RECORD_PREFIX, AddressBook, is_authored_by_owner
from covey.node.team_file import read_team, write_team
from covey.operations.admin import (
    IssueInvite,
    LeaveTeam,
    NodeStatus,
    RedeemInvite,
    RemoveMember,
    RevokeInvites,
)
from covey.protocol.identity import get_fingerprint
from covey.protocol.invites import Invite, Ticket, decode_invite, encode_invite

_BIND_TIMEOUT_SECONDS = 20
_REBIND_DELAY_SECONDS = 10
_CONNECT_TIMEOUT_SECONDS = 10
_HOUR_SECONDS = 3600
_NEEDS_IROH = "Invites need the iroh transport, {}. `covey pair` works without it."

log = logging.getLogger(__name__)


def start_peer_service(context: ServiceContext) -> Coroutine[Any, Any, None]:
    return PeerService(context).run()


class PeerService:
    """Owns the iroh transport, the team membership and the invites that this node has issued."""

    def __init__(self, context: ServiceContext) -> None:
        self._node = node = context.node
        self._admin = admin = context.admin
        self._team = Team(
            node, read_team(context.state_directory), partial(write_team, context.state_directory)
        )
        self._invites = InviteStore(context.state_directory, node.now)
        self._admission = AdmissionController(
            node, context.state_directory, self._team, self._invites, admin.reload_allowlist
        )
        self._address_book = AddressBook(node.store, node.state.replica, node.peers)
        self._connections: IrohConnectionManager | None = None
        self._pending_invite_calls = 0
        self._last_error = ""
        self._iroh_unavailable_reason = "and `transports` is hyperswarm" * (
            node.settings.transports == "hyperswarm"
        )
        self._changed = Notifier()
        node.replication.validator.record_filters[ADDRESS_RECORD_PREFIX] = is_authored_by_owner
        for listeners in (
            node.peers.on_change,
            node.replication.peer_manager.on_change,
            self._address_book.on_change,
        ):
            listeners.append(self._changed.notify_all)
        admin.problem_sources.append(self._get_problems)
        context.operations.register_handler(IssueInvite, self._issue_invite)
        context.operations.register_handler(RevokeInvites, self._revoke_invites)
        context.operations.register_handler(RedeemInvite, self._redeem_invite)
        context.operations.register_handler(RemoveMember, self._remove_member)
        context.operations.register_handler(LeaveTeam, self._leave_team)

    async def run(self) -> None:
        self._expire_mail_for_removed_peers()
        while not self._iroh_unavailable_reason:
            while not await self._changed.wait_until(self._is_needed, compute_deadline(_HOUR_SECONDS)):
                pass
            try:
                await asyncio.to_thread(importlib.import_module, "covey.net.iroh_transport")
                await self._run_transport()
                # iroh closes its sockets when its last object is freed, and cancelled calls leave objects in
                # reference cycles.
                await asyncio.sleep(0)
                gc.collect()
            except ImportError:
                self._iroh_unavailable_reason = "which is not installed or has no build for this machine"
                self._changed.notify_all()
            except OSError as error:
                self._last_error = f"The node is off the network: {error}"
                log.warning("%s", self._last_error, extra={"action": "bind"})
                self._changed.notify_all()
                await asyncio.sleep(_REBIND_DELAY_SECONDS)

    async def _run_transport(self) -> None:
        from covey.net.iroh_transport import IrohTransport

        node, settings = self._node, self._node.settings
        async with contextlib.AsyncExitStack() as exit_stack:

            async def bind_transport(port: int, network: str, relay_url: str = "") -> IrohTransport:
                bound = await IrohTransport.bind(
                    node.identity.seed, port, network=network, relay_url=relay_url
                )
                exit_stack.push_async_callback(bound.close)
                return bound

            # Without a network, iroh's lookup retries would be most of an idle node's CPU use.
            is_offline = settings.network == "internet" and not get_local_hosts()
            network = "lan" if is_offline else settings.network
            transport = await bind_transport(settings.port, network, settings.relay_url)
            bind_direct = partial(bind_transport, 0, "lan") if network == "internet" else None
            self._connections = IrohConnectionManager(
                node, transport, bind_direct, self._admission, self._address_book, self._changed
            )
            self._admin.port, self._last_error = transport.port, ""
            try:
                await self._connections.run(
                    lambda: self._is_needed() and not (is_offline and get_local_hosts()),
                    self._expects_inbound,
                )
            finally:
                self._admin.port = self._connections = None

    def _is_needed(self) -> bool:
        return bool(self._node.peers.paired or self._invites.list_revoked()) or self._expects_inbound()

    def _expects_inbound(self) -> bool:
        return bool(self._node.peers.is_open or self._pending_invite_calls or self._invites.list_unused())

    def _get_problems(self) -> list[str]:
        problems = [self._last_error]
        if self._team.was_removed:
            problems.append(
                "This node was removed from its team. A new `covey invite --team` brings it back."
            )
        if self._iroh_unavailable_reason and self._node.settings.transports == "iroh":
            problems.append(f"`transports` is iroh, {self._iroh_unavailable_reason}.")
        return problems

    def _expire_mail_for_removed_peers(self) -> None:
        """Notify the senders of mail queued for a peer that was removed while the node was stopped."""
        node = self._node
        for (key,) in node.store.read("SELECT DISTINCT peer FROM outbox").fetchall():
            if not node.peers.is_allowed(key):
                node.agents.outbox.drop_peer_messages(key)

    async def _wait_for_transport(self) -> IrohConnectionManager:
        self._changed.notify_all()
        await self._changed.wait_until(
            lambda: self._get_active_connections() or self._iroh_unavailable_reason or self._last_error,
            compute_deadline(_BIND_TIMEOUT_SECONDS),
        )
        if self._iroh_unavailable_reason:
            raise CoveyError(_NEEDS_IROH.format(self._iroh_unavailable_reason), code="transport_unavailable")
        if connections := self._get_active_connections():
            return connections
        raise CoveyError(
            self._last_error or f"The node could not bind its port in {_BIND_TIMEOUT_SECONDS} s.",
            code="transport_unavailable",
        )

    def _get_active_connections(self) -> IrohConnectionManager | None:
        return self._connections if self._connections and not self._connections.is_closing else None

    async def _issue_invite(self, call: IssueInvite) -> str:
        node, team = self._node, self._team
        self._pending_invite_calls += 1
        try:
            port = (await self._wait_for_transport()).port
            if call.team:
                if not team.is_member:
                    team.create_team()
                team.check_capacity()
            ticket = self._invites.issue_ticket(
                call.seconds, team.id if call.team else None, team.list_removal_ids()
            )
        finally:
            self._pending_invite_calls -= 1
        addresses = get_local_addresses(port, node.settings.network)
        own_key, label = node.identity.public_key, node.peers.own_label
        return encode_invite(Invite(node.settings.topic, own_key, label, addresses, ticket))

    async def _revoke_invites(self, _: RevokeInvites) -> int:
        revoked_count = self._invites.revoke_all()
        self._changed.notify_all()
        return revoked_count

    async def _redeem_invite(self, call: RedeemInvite) -> NodeStatus:
        invite = decode_invite(call.token)
        ticket, key = self._validate_ticket(invite), invite.public_key
        self._pending_invite_calls += 1
        try:
            await self._retry_redemption(invite, ticket, call.seconds)
        finally:
            self._pending_invite_calls -= 1
        peer_manager = self._node.replication.peer_manager
        await self._changed.wait_until(
            lambda: key in peer_manager.sessions, compute_deadline(_CONNECT_TIMEOUT_SECONDS)
        )
        # The peer acknowledges only after the connection is open at its end too.
        await peer_manager.wait_for_catch_up()
        if key not in peer_manager.sessions:
            raise CoveyError(
                f"{get_fingerprint(key)} ({invite.label}) accepted the invite, but the connection closed.",
                code="connection_lost",
                hint="The node keeps dialling; `covey status` shows when it is connected.",
            )
        return self._admin.get_status()

    async def _retry_redemption(self, invite: Invite, ticket: Ticket, timeout_seconds: int) -> None:
        """Dial the inviter until `timeout_seconds` pass.

        Each attempt gets the connection manager again, since it is replaced when this machine comes online.
        """
        # The inviter's clock decides expiry, but if the ticket has expired by the local clock, use a short
        # timeout.
        has_expired = ticket.expires_at <= self._node.now()
        await self._wait_for_transport()
        deadline = compute_deadline(min(timeout_seconds, 2) if has_expired else timeout_seconds)
        while (remaining_seconds := deadline - get_loop_time()) > 0:
            next_attempt_at = compute_deadline(min(remaining_seconds, 1))
            if await (await self._wait_for_transport()).redeem_invite(invite, ticket, remaining_seconds):
                return
            await asyncio.sleep(next_attempt_at - get_loop_time())
        if has_expired:
            raise CoveyError(
                "That invite has expired.",
                code="invite_rejected",
                hint="Ask for a new one from `covey invite`.",
            )
        raise CoveyError(
            f"{get_fingerprint(invite.public_key)} ({invite.label}) did not answer in {timeout_seconds} s.",
            code="peer_unreachable",
            hint="Check that its node is running, that the invite is still open, and that each node's "
            "`network` setting lets the two reach each other. Then try again.",
        )

    def _validate_ticket(self, invite: Invite) -> Ticket:
        peers, ticket = self._node.peers, invite.ticket
        if ticket is None:
            raise CoveyError(
                "That token is for `covey pair`.",
                code="invalid_invite",
                hint="One for `covey join` comes from `covey invite`.",
            )
        if ticket.team not in (None, self._team.id) and peers.teammates:
            raise CoveyError(
                "This node is in another team.",
                code="team_conflict",
                hint="Use --space NAME to be in both, or `covey peers leave` first.",
            )
        if ticket.team is None and invite.public_key in peers.removed_keys:
            raise CoveyError(
                "This node's team has removed the inviting node.",
                code="peer_removed",
                hint="`covey invite --team` here readmits it.",
            )
        return ticket

    async def _remove_member(self, call: RemoveMember) -> NodeStatus:
        self._team.remove_member(call.pubkey)
        return self._admin.get_status()

    async def _leave_team(self, _: LeaveTeam) -> bool:
        node = self._node
        await node.replication.peer_manager.wait_for_catch_up()
        has_connected_teammate = any(
            key in node.replication.peer_manager.sessions for key in node.peers.teammates
        )
        await self._team.leave_team()
        return has_connected_teammate
