"""Admission control for iroh connections."""

import logging
from collections.abc import Callable

from covey.config.peers import add_peer
from covey.config.state_directory import StateDirectory
from covey.daemon.peers.handshake import (
    create_topic_proof,
    read_admission_request,
    request_admission,
    send_message,
    verify_peer_proof,
)
from covey.daemon.peers.invite_store import InviteStore, IssuedInvite
from covey.errors import CoveyError
from covey.net.addresses import filter_direct_addresses
from covey.node.membership import Team
from covey.node.node import Node
from covey.node.replication.connection import Stream
from covey.protocol.admission import AdmissionAccepted, AdmissionRejected, AdmissionRequest, InviteRedemption
from covey.protocol.identity import get_fingerprint
from covey.protocol.invites import Invite, Ticket
from covey.protocol.labels import sanitize_label

_MAX_UNPAIRED_HANDSHAKES = 64
_REJECTION_MESSAGES = {
    "used": "That invite has been used already.",
    "expired": "That invite has expired.",
    "revoked": "That invite was revoked.",
    "removed": "This node has been removed, and that invite cannot bring it back.",
    "no-team": "The node that made that invite is no longer in the team.",
}

log = logging.getLogger(__name__)


class AdmissionController:
    """Admits paired peers, team members, invite holders and, in open mode, nodes that know the topic."""

    def __init__(
        self,
        node: Node,
        state_directory: StateDirectory,
        team: Team,
        invites: InviteStore,
        reload_allowlist: Callable[[], None],
    ) -> None:
        self._node = node
        self._state_directory = state_directory
        self._team = team
        self._invites = invites
        self._reload_allowlist = reload_allowlist
        self._unpaired_handshakes = 0

    def should_accept(self, key: str) -> bool:
        """Return whether to read the first line of an inbound connection from `key`."""
        peers = self._node.peers
        may_admit_unpaired = (
            peers.is_open
            or self._team.is_member
            or bool(self._invites.list_unexpired() or self._invites.list_revoked())
        )
        if (
            key not in peers.paired
            and may_admit_unpaired
            and self._unpaired_handshakes < _MAX_UNPAIRED_HANDSHAKES
        ):
            return key != self._node.identity.public_key
        self._node.replication.peer_manager.rejected_connection_count += key not in peers.paired
        return key in peers.paired

    async def run_inbound_handshake(self, stream: Stream) -> bool:
        """Run the inbound handshake on `stream`. Return True if admitted; otherwise close it."""
        key, peers = stream.peer_key, self._node.peers
        is_unpaired = key not in peers.paired
        self._unpaired_handshakes += is_unpaired
        try:
            request = await read_admission_request(stream)
        finally:
            self._unpaired_handshakes -= is_unpaired
        if request is None and key in peers.paired:
            # A paired node may skip the admission request and start with its hello frame.
            return True
        try:
            response = request and self._evaluate_request(key, request)
            await self._node.store.wait_for_commit()
        except (CoveyError, OSError) as error:
            log.warning("Could not admit %s: %s", get_fingerprint(key), error, extra={"action": "admit"})
            response = None
        if response is not None:
            await send_message(stream, response)
        if not isinstance(response, AdmissionAccepted):
            self._node.replication.peer_manager.rejected_connection_count += 1
            await stream.close()
        return isinstance(response, AdmissionAccepted)

    async def run_outbound_handshake(self, stream: Stream) -> bool:
        """Request admission on the dialed `stream`. Return True if admitted; otherwise close it."""
        node, key = self._node, stream.peer_key
        credentials = self._team.get_credentials() if key in node.peers.teammates else ()
        response = await request_admission(
            stream, AdmissionRequest(create_topic_proof(node, key), statements=credentials)
        )
        if isinstance(response, AdmissionAccepted) and self._is_authorized(key, response.proof):
            return True
        await stream.close()
        if isinstance(response, AdmissionRejected):
            self._team.receive_statements(key, response.statements)
        return False

    async def redeem_invite(
        self, stream: Stream, invite: Invite, ticket: Ticket, addresses: tuple[str, ...]
    ) -> None:
        """Present `ticket` to the node that issued `invite`, then pair with it or join its team.

        `addresses` are this node's own. On failure, close `stream` and raise.
        """
        redemption = InviteRedemption(ticket.secret, sanitize_label(self._node.peers.own_label), addresses)
        try:
            response = await request_admission(stream, AdmissionRequest(invite=redemption))
            if not isinstance(response, AdmissionAccepted):
                reason = (
                    _REJECTION_MESSAGES[response.reason]
                    if response
                    else "That invite was revoked, used or has expired."
                )
                raise CoveyError(
                    reason,
                    code="invite_rejected",
                    hint="Ask for a new one from `covey invite`.",
                    details={"reason": response and response.reason},
                )
            if ticket.team:
                self._team.join_team(ticket.team, response.statements)
            else:
                self._pair_peer(invite.public_key, invite.label, invite.addresses or ())
        except BaseException:
            await stream.close()
            raise

    def _evaluate_request(
        self, key: str, request: AdmissionRequest
    ) -> AdmissionAccepted | AdmissionRejected | None:
        if request.invite is not None:
            if self._invites.is_revoked(request.invite.secret):
                return AdmissionRejected("revoked")
            issued = self._invites.find_by_secret(request.invite.secret)
            return self._accept_redemption(issued, key, request.invite) if issued else None
        self._team.accept_credentials(key, request.statements)
        if key in self._node.peers.removed_keys:
            return AdmissionRejected("removed", self._team.get_removal_proof(key))
        return (
            AdmissionAccepted(create_topic_proof(self._node, key))
            if self._is_authorized(key, request.proof)
            else None
        )

    def _is_authorized(self, key: str, proof: str) -> bool:
        peers = self._node.peers
        return key in peers.paired or (peers.is_allowed(key) and verify_peer_proof(self._node, key, proof))

    def _accept_redemption(
        self, issued: IssuedInvite, key: str, redemption: InviteRedemption
    ) -> AdmissionAccepted | AdmissionRejected:
        team, peers = self._team, self._node.peers
        if issued.used_by not in ("", key):
            return AdmissionRejected("used")
        if issued.expires_at <= self._node.now():
            return AdmissionRejected("expired")
        if issued.team and not (issued.team == team.id and team.is_member):
            return AdmissionRejected("no-team")
        if not issued.used_by and issued.team:
            team.admit_member(key, redemption.label, issued.lifts)
        elif not issued.used_by and key not in peers.removed_keys:
            self._pair_peer(key, redemption.label, redemption.addresses)
        if key not in (peers.teammates if issued.team else peers.paired):
            return AdmissionRejected("removed")
        self._invites.mark_used(issued, key)
        log.info("Admitted %s by invite", get_fingerprint(key), extra={"action": "admit"})
        return AdmissionAccepted(statements=tuple(team.statements.values()) if issued.team else ())

    def _pair_peer(self, key: str, label: str, addresses: tuple[str, ...]) -> None:
        add_peer(self._state_directory, key, sanitize_label(label), tuple(filter_direct_addresses(addresses)))
        self._reload_allowlist()
