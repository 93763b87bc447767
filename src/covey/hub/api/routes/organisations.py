"""Routes for organisations, and for the swarm policy of an organisation or a user."""

from typing import Any, cast

import msgspec

from covey.hub.api.routing import Access, route
from covey.hub.collaboration import offboarding
from covey.hub.db import tables
from covey.hub.db.tables import invitations, memberships, users
from covey.hub.db.transaction import Transaction
from covey.hub.hooks import BlockableTools
from covey.hub.identity import orgs
from covey.hub.identity.authentication import Caller
from covey.hub.identity.users import get_user
from covey.hub.runs import task_actions
from covey.hubclient import accounts as api
from covey.hubclient.fields import Nothing, Status


@route("GET /a2a/task/swarm-policy", Access.MEMBER, operation_id="policy_read")
def get_policy(tx: Transaction, caller: Caller, request: Nothing) -> api.Policy:
    """The policy in force: your values, overridden by your organisation's."""
    return orgs.get_effective_policy(tx, caller)


@route("PUT /a2a/task/swarm-policy", Access.USER, operation_id="policy_write")
def update_policy(tx: Transaction, caller: Caller, request: dict[str, Any]) -> api.Policy:
    """Set some of your own policy's keys. Null unsets one."""
    stored_policy = users.require_row(tx, caller.user.id, lock=True).policy
    users.update_row(tx, caller.user, policy=_merge_policy(tx, stored_policy, request))
    return orgs.get_effective_policy(tx, caller)


@route("POST /org", Access.USER, operation_id="org_create")
def create_org(tx: Transaction, caller: Caller, request: api.NewOrg) -> api.OrgView:
    """Found an organisation, as its owner."""
    org = orgs.create_org(tx, caller, request.name.strip())
    return api.OrgView(org.id, org.name, "owner")


@route("GET /org", Access.MEMBER, operation_id="org_list")
def list_orgs(tx: Transaction, caller: Caller, request: Nothing) -> api.Orgs:
    """Your organisations."""
    return api.Orgs([get_org(tx, caller, api.OrgRef(org_id)) for org_id in caller.roles])


@route("GET /org/{org_id}", Access.MEMBER, operation_id="org_detail")
def get_org(tx: Transaction, caller: Caller, request: api.OrgRef) -> api.OrgView:
    """One organisation, and your role in it."""
    orgs.require_role(caller, request.org_id, "viewer")
    org = tables.orgs.require_row(tx, request.org_id)
    return api.OrgView(org.id, org.name, cast(api.Role, caller.roles[org.id]))


@route("PUT /org/{org_id}", Access.USER, operation_id="org_rename")
def rename_org(tx: Transaction, caller: Caller, request: api.OrgRename) -> api.OrgView:
    """Rename it, as an admin."""
    orgs.require_role(caller, request.org_id, "admin")
    tables.orgs.update_row(tx, tables.orgs.require_row(tx, request.org_id), name=request.name.strip())
    return get_org(tx, caller, request)


@route("DELETE /org/{org_id}", Access.USER, operation_id="org_delete")
def delete_org(tx: Transaction, caller: Caller, request: api.OrgRef) -> Status:
    """Delete it, as an owner, once its tasks have ended. Its memory and assets can no longer be read."""
    orgs.require_role(caller, request.org_id, "owner")
    offboarding.delete_org(tx, request.org_id)
    return Status("deleted")


@route("GET /org/{org_id}/members", Access.MEMBER, operation_id="org_members")
def list_org_members(tx: Transaction, caller: Caller, request: api.OrgRef) -> api.Members:
    """Its members, and the users who are invited."""
    orgs.require_role(caller, request.org_id, "viewer")
    members, invited = (
        [
            api.Member(row.user_id, users.require_row(tx, row.user_id).name, cast(api.Role, row.role))
            for row in rows
        ]
        for rows in (
            memberships.find_rows(tx, org_id=request.org_id, order="created_at"),
            invitations.find_rows(tx, org_id=request.org_id, order="created_at"),
        )
    )
    return api.Members(members, invited)


@route("POST /org/{org_id}/invitations", Access.USER, operation_id="org_invite")
def invite_org_member(tx: Transaction, caller: Caller, request: api.NewInvitation) -> api.Members:
    """Invite a user, by id or name, who is not yet a member."""
    orgs.invite_user(tx, caller, request.org_id, request.user_id, request.role)
    return list_org_members(tx, caller, request)


@route("POST /org/{org_id}/members", Access.USER, operation_id="org_appoint")
def set_org_member(tx: Transaction, caller: Caller, request: api.Appointment) -> api.Members:
    """Invite a user, by id or name, or change a member's role. A viewer must accept a promotion."""
    if request.role is None:
        return invite_org_member(tx, caller, api.NewInvitation(request.org_id, request.user_id))
    orgs.set_member_role(tx, caller, request.org_id, request.user_id, request.role)
    if request.role == "viewer":
        task_actions.release_user_assignments(tx, get_user(tx, request.user_id).id, request.org_id)
    return list_org_members(tx, caller, request)


@route("DELETE /org/{org_id}/members/{user_id}", Access.USER, operation_id="org_remove")
def remove_org_member(tx: Transaction, caller: Caller, request: api.MemberRef) -> Status:
    """Remove a member, withdraw an invitation, or leave."""
    orgs.set_member_role(tx, caller, request.org_id, request.user_id, None)
    offboarding.revoke_org_access(tx, get_user(tx, request.user_id).id, request.org_id)
    return Status("removed")


@route("GET /account/invitations", Access.USER, operation_id="org_invitation_list")
def list_invitations(tx: Transaction, caller: Caller, request: Nothing) -> api.Invitations:
    """The organisations that have invited you."""
    return api.Invitations(
        [
            api.InvitationView(
                row.org_id,
                tables.orgs.require_row(tx, row.org_id).name,
                cast(api.Role, row.role),
                users.require_row(tx, row.invited_by).name,
            )
            for row in invitations.find_rows(tx, user_id=caller.user.id, order="created_at")
        ]
    )


@route("POST /account/invitations/{org_id}/accept", Access.USER, operation_id="org_invitation_accept")
def accept_invitation(tx: Transaction, caller: Caller, request: api.OrgRef) -> api.OrgView:
    """Join an organisation. If it is your first, your new work goes there and obeys its policy."""
    role = orgs.accept_invitation(tx, caller, request.org_id)
    return api.OrgView(request.org_id, tables.orgs.require_row(tx, request.org_id).name, cast(api.Role, role))


@route("DELETE /account/invitations/{org_id}", Access.USER, operation_id="org_invitation_decline")
def decline_invitation(tx: Transaction, caller: Caller, request: api.OrgRef) -> Status:
    """Decline an invitation."""
    orgs.decline_invitation(tx, caller, request.org_id)
    return Status("declined")


@route("GET /org/{org_id}/policy", Access.MEMBER, operation_id="org_policy_read")
def get_org_policy(tx: Transaction, caller: Caller, request: api.OrgRef) -> api.Policy:
    """Its policy."""
    orgs.require_role(caller, request.org_id, "viewer")
    return msgspec.convert(tables.orgs.require_row(tx, request.org_id).policy, api.Policy)


@route("PUT /org/{org_id}/policy", Access.USER, operation_id="org_policy_write")
def update_org_policy(tx: Transaction, caller: Caller, request: dict[str, Any]) -> api.Policy:
    """Set some of its policy's keys. Null unsets one."""
    orgs.require_role(caller, request["org_id"], "admin")
    org = tables.orgs.require_row(tx, request["org_id"], lock=True)
    tables.orgs.update_row(tx, org, policy=_merge_policy(tx, org.policy, request))
    return msgspec.convert(org.policy, api.Policy)


def _merge_policy(tx: Transaction, stored_policy: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    changes = {key: value for key, value in request.items() if key not in ("org_id", "node_id", "sender_id")}
    return orgs.merge_policy(stored_policy, changes, tx.get_service(BlockableTools).names)
