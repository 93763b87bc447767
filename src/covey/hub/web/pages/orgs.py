"""Pages for organisations, and for the policy of an organisation or a user."""

import msgspec

from covey.hub.api.routes import goals, organisations
from covey.hub.db import tables
from covey.hub.hooks import BlockableTools
from covey.hub.identity import orgs
from covey.hub.web.labels import humanize_name
from covey.hub.web.routing import PageContext, TemplateResult, register_page, use_template
from covey.hubclient.accounts import Policy

_DEFAULT_POLICY = msgspec.to_builtins(Policy())


@register_page("/orgs")
def show_orgs(context: PageContext) -> TemplateResult:
    return use_template(
        "orgs",
        orgs=context.call_route(organisations.list_orgs).orgs,
        invitations=context.call_route(organisations.list_invitations).invitations,
    )


@register_page("/orgs/{org_id}")
def show_org(context: PageContext) -> TemplateResult:
    org = context.call_route(organisations.get_org, org_id=context.params["org_id"])
    roster = context.call_route(organisations.list_org_members, org_id=org.org_id)
    return use_template(
        "org",
        org=org,
        members=roster.members,
        invited=roster.invited,
        roles=[(role, humanize_name(role)) for role in orgs.ROLE_RANKS],
        is_admin=orgs.ROLE_RANKS[org.role] >= orgs.ROLE_RANKS["admin"],
        saved=tables.orgs.require_row(context.tx, org.org_id).policy,
        defaults=_DEFAULT_POLICY,
        tool_names=context.tx.get_service(BlockableTools).names,
    )


@register_page("/swarm/policy")
def show_policy(context: PageContext) -> TemplateResult:
    org_id = orgs.resolve_scope(context.caller)
    return use_template(
        "policy",
        approval=context.call_route(goals.get_approval_level),
        saved=context.caller.user.policy,
        defaults=_DEFAULT_POLICY,
        tool_names=context.tx.get_service(BlockableTools).names,
        overridden=tables.orgs.require_row(context.tx, org_id).policy if org_id else {},
    )


def list_scope_options(context: PageContext) -> list[tuple[str, str]]:
    """Return the (id, label) of each scope that the caller can post to, with the default first."""
    org_options = [
        (org.org_id, org.name)
        for org in context.call_route(organisations.list_orgs).orgs
        if orgs.can_work(org.role)
    ]
    return [*org_options, (orgs.PUBLIC, "No organisation")]
