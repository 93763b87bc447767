"""Organisations, their roles, and the swarm policy."""

import difflib
from collections.abc import Sequence
from typing import Any, get_args

import msgspec

from covey.hub.conversions import generate_id
from covey.hub.db.tables import HUB_WIDE, Invitation, Membership, Org, invitations, memberships, orgs
from covey.hub.db.transaction import Transaction
from covey.hub.errors import (
    ApiError,
    build_field_error,
    build_not_found_error,
    build_validation_error,
    convert_schema_error,
)
from covey.hub.identity.authentication import Caller
from covey.hub.identity.users import get_user
from covey.hubclient.accounts import Policy, Role

ROLE_RANKS: dict[str, int] = {role: rank for rank, role in enumerate(get_args(Role))}
PUBLIC = "public"

_POLICY_KEYS = [field.encode_name for field in msgspec.structs.fields(Policy)]


def create_org(tx: Transaction, caller: Caller, name: str) -> Org:
    # Anyone can register a node under open registration, and could then send invitations to every user.
    if caller.user.id == caller.node_id:
        error_message = "A self-registered node cannot found an organisation."
        raise ApiError(
            403, "user_token_required", error_message, "Ask the hub's operator for a user account."
        )
    org = Org(generate_id("org"), name)
    orgs.insert_rows(tx, org)
    memberships.insert_rows(tx, Membership(caller.user.id, org.id, "owner", tx.now))
    return org


def require_role(caller: Caller, org_id: str, role: str) -> None:
    if org_id not in caller.roles:
        raise build_not_found_error("org", org_id)
    if ROLE_RANKS[caller.roles[org_id]] < ROLE_RANKS[role]:
        raise ApiError(
            403, "insufficient_org_role", f"This needs the role {role}.", "Ask the organisation's owner."
        )


def can_work(role: str | None) -> bool:
    return role is not None and ROLE_RANKS[role] >= ROLE_RANKS["member"]


def resolve_scope(caller: Caller, org_id: str | None = None) -> str:
    """Return the `org_id` for new work. It defaults to the first organisation in which `caller` can work."""
    if org_id is None:
        return next((org for org, role in caller.roles.items() if can_work(role)), HUB_WIDE)
    if org_id == PUBLIC:
        return HUB_WIDE
    require_role(caller, org_id, "member")
    return org_id


def invite_user(tx: Transaction, caller: Caller, org_id: str, user_id: str, role: Role) -> None:
    """Invite `user_id`, and raise a 409 instead of changing the role of a member."""
    require_role(caller, org_id, "admin")
    orgs.require_row(tx, org_id, lock=True)
    user = get_user(tx, user_id)
    if membership := memberships.get_row(tx, user.id, org_id):
        message = f"{user.name} is already a member, with the role {membership.role}."
        raise ApiError(409, "already_member", message, "Change their role instead.")
    set_member_role(tx, caller, org_id, user.id, role)


def set_member_role(tx: Transaction, caller: Caller, org_id: str, user_id: str, role: Role | None) -> None:
    """Give `user_id` the `role`, or remove the user if it is None. Any user may remove themselves.

    Joining, and promotion from viewer, redirect the user's new work, so both only create an invitation.
    """
    is_leaving = role is None and user_id in (caller.user.id, caller.user.name)
    require_role(caller, org_id, "viewer" if is_leaving else "admin")
    orgs.require_row(tx, org_id, lock=True)
    user = get_user(tx, user_id)
    membership = memberships.get_row(tx, user.id, org_id)
    if not is_leaving and {role, membership and membership.role} & {"admin", "owner"}:
        require_role(caller, org_id, "owner")
    owners = memberships.find_rows(tx, org_id=org_id, role="owner")
    if owners == [membership] and role != "owner":
        raise ApiError(
            409,
            "last_owner",
            "An organisation needs an owner.",
            "Appoint another owner first, or delete the organisation.",
        )
    _delete_invitation(tx, user.id, org_id)
    if role is None:
        memberships.delete_rows(tx, memberships.c.user_id == user.id, memberships.c.org_id == org_id)
        invitations.delete_rows(tx, invitations.c.org_id == org_id, invitations.c.invited_by == user.id)
    elif membership and (can_work(membership.role) or not can_work(role)):
        memberships.update_row(tx, membership, role=role)
    else:
        invitations.insert_rows(tx, Invitation(user.id, org_id, role, caller.user.id, tx.now))


def accept_invitation(tx: Transaction, caller: Caller, org_id: str) -> str:
    """Give `caller` the role that `org_id` invited them to, and return it."""
    orgs.get_row(tx, org_id, lock=True)
    invitation = invitations.get_row(tx, caller.user.id, org_id)
    if invitation is None:
        raise build_not_found_error("invitation", org_id)
    _delete_invitation(tx, caller.user.id, org_id)
    # Replace a viewer's row, so that the organisation does not precede one in which the user already works.
    memberships.delete_rows(tx, memberships.c.user_id == caller.user.id, memberships.c.org_id == org_id)
    memberships.insert_rows(tx, Membership(caller.user.id, org_id, invitation.role, tx.now))
    return invitation.role


def decline_invitation(tx: Transaction, caller: Caller, org_id: str) -> None:
    if not _delete_invitation(tx, caller.user.id, org_id):
        raise build_not_found_error("invitation", org_id)


def _delete_invitation(tx: Transaction, user_id: str, org_id: str) -> bool:
    return bool(invitations.delete_rows(tx, invitations.c.user_id == user_id, invitations.c.org_id == org_id))


def get_effective_policy(tx: Transaction, caller: Caller, org_id: str = HUB_WIDE) -> Policy:
    """Return the caller's policy, overridden by the organisation's. That also applies to hub-wide work."""
    return msgspec.convert(get_policy_overrides(tx, caller, org_id), Policy)


def get_policy_overrides(tx: Transaction, caller: Caller, org_id: str = HUB_WIDE) -> dict[str, Any]:
    """Return the keys of the effective policy that the caller or the organisation set explicitly."""
    org_id = org_id or resolve_scope(caller)
    return caller.user.policy | (orgs.require_row(tx, org_id).policy if org_id else {})


def merge_policy(
    stored_policy: dict[str, Any], changes: dict[str, Any], tool_names: Sequence[str]
) -> dict[str, Any]:
    """Return the explicitly set keys after applying `changes` to `stored_policy`. Null unsets a key."""
    if unknown_keys := sorted(changes.keys() - _POLICY_KEYS):
        raise build_validation_error(
            f"The policy has no key {unknown_keys[0]!r}.", f"Use: {', '.join(_POLICY_KEYS)}."
        )
    merged = {key: value for key, value in (stored_policy | changes).items() if value is not None}
    try:
        msgspec.convert(merged, Policy)
    except msgspec.ValidationError as error:
        raise convert_schema_error(error) from None
    # A name that is already stored stays valid, so that other keys of an old policy can be changed.
    for name in merged.get("blockedTools", ()):
        if name not in tool_names and name not in stored_policy.get("blockedTools", ()):
            similar = difflib.get_close_matches(name, tool_names, 3)
            hint = f"Did you mean {' or '.join(similar)}?" if similar else "Use a write's operationId."
            raise build_field_error("blockedTools", f"There is no tool {name!r} to block.", hint)
    return merged
