"""invites.json: the invites that this node has issued. It holds each secret's hash, never the secret."""

import hashlib
import secrets
from collections.abc import Iterable
from typing import Literal

import msgspec

from covey.config.config_file import write_json_object
from covey.config.peers import read_state_file
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.node.state.replica import Clock
from covey.protocol.hlc import SECOND_MS
from covey.protocol.invites import Ticket

INVITES_FILE = "invites.json"
MAX_OPEN_INVITES = 200


class IssuedInvite(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """One invite, as stored in invites.json."""

    digest: str
    expires_at: int
    team: str | None = None
    lifts: tuple[str, ...] = ()
    """The removals known when the invite was issued. It cannot readmit a node that was removed later."""
    used_by: str = ""


class _SavedInvites(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    invites: tuple[IssuedInvite, ...] = ()
    revoked: tuple[IssuedInvite, ...] = ()


class InviteStore:
    """Persists the unexpired invites, keyed by the hash of each secret."""

    def __init__(self, state_directory: StateDirectory, now: Clock) -> None:
        self._state_directory = state_directory
        self._now = now
        saved = read_state_file(state_directory, INVITES_FILE, _SavedInvites) or _SavedInvites()
        self._issued = {invite.digest: invite for invite in saved.invites}
        self._revoked = saved.revoked

    def list_unexpired(self) -> list[IssuedInvite]:
        """Include used invites, because a peer whose response was lost may retry."""
        return [invite for invite in self._issued.values() if invite.expires_at > self._now()]

    def list_unused(self) -> list[IssuedInvite]:
        return [invite for invite in self.list_unexpired() if not invite.used_by]

    def list_revoked(self) -> list[IssuedInvite]:
        """Return the revoked invites that have not expired, whose holders are told of the revocation."""
        return [invite for invite in self._revoked if invite.expires_at > self._now()]

    def is_revoked(self, secret: str) -> bool:
        digest = _hash_secret(secret)
        return any(invite.digest == digest for invite in self._revoked)

    def issue_ticket(self, ttl_seconds: int, team: str | None, lifts: tuple[str, ...]) -> Ticket:
        """Store an invite that lasts `ttl_seconds` and return its ticket. `team` is None for a pairing
        invite.
        """
        if len(self.list_unused()) >= MAX_OPEN_INVITES:
            raise CoveyError(
                f"{MAX_OPEN_INVITES} invites are open, the limit.",
                code="invite_limit",
                hint="`covey invite --revoke` revokes them.",
            )
        ticket = Ticket(secrets.token_hex(16), self._now() + ttl_seconds * SECOND_MS, team)
        issued = IssuedInvite(
            digest=_hash_secret(ticket.secret), expires_at=ticket.expires_at, team=team, lifts=lifts
        )
        self._save_invites([*self.list_unexpired(), issued])
        return ticket

    def find_by_secret(self, secret: str) -> IssuedInvite | None:
        return self._issued.get(_hash_secret(secret))

    def mark_used(self, invite: IssuedInvite, key: str) -> None:
        self._save_invites([*self.list_unexpired(), msgspec.structs.replace(invite, used_by=key)])

    def revoke_all(self) -> int:
        """Invalidate every invite, and return how many were unused."""
        unused = self.list_unused()
        self._save_invites([], newly_revoked=unused)
        return len(unused)

    def _save_invites(
        self, invites: Iterable[IssuedInvite], newly_revoked: Iterable[IssuedInvite] = ()
    ) -> None:
        issued = {invite.digest: invite for invite in invites}
        saved = _SavedInvites(invites=tuple(issued.values()), revoked=(*self.list_revoked(), *newly_revoked))
        write_json_object(self._state_directory.get_path(INVITES_FILE), msgspec.to_builtins(saved))
        self._issued, self._revoked = issued, saved.revoked


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
