"""The sign-in page, and the pages for a user's agents, activity and ledger, and an admin's list of users."""

from covey.hub.api.routes import accounts, admin, directory
from covey.hub.db.tables import nodes
from covey.hub.identity import registration
from covey.hub.runs import views
from covey.hub.web import activity
from covey.hub.web.routing import (
    MAX_LIST_SIZE,
    PAGE_SIZE,
    PageContext,
    TemplateResult,
    register_page,
    use_template,
)


@register_page("/sign-in")
def show_sign_in(context: PageContext) -> TemplateResult:
    return use_template("sign_in")


@register_page("/account/agents/claim")
def show_claim_form(context: PageContext) -> TemplateResult:
    """Show the target of hello's `claim_url`. A GET does not adopt the node."""
    context.call_route(accounts.get_account)
    code = context.params.get("claim_code", "").strip().upper()
    return use_template("claim", node=next(iter(nodes.find_rows(context.tx, claim_code=code)), None))


@register_page("/me")
@register_page("/me/agents/{agent_id}")
def show_own_agents(context: PageContext) -> TemplateResult:
    owned_nodes = registration.list_owned_nodes(
        context.tx, context.caller.user.id, "name created_at", MAX_LIST_SIZE
    )
    node_id = context.params.get("agent_id")
    if not (node_id or owned_nodes):
        return use_template("account_agents", node=None)
    node_id = node_id or max(owned_nodes, key=lambda node: registration.is_available(context.tx, node)).id
    node = registration.get_owned_node(context.tx, context.caller, node_id)
    context.watched_streams.add(node.id)
    return use_template(
        "account_agents",
        nodes=owned_nodes,
        node=node,
        view=context.call_route(directory.get_node, agent_id=node.id),
        cost=context.call_route(accounts.get_node_cost, agent_id=node.id),
        work=activity.build_assignment_rows(
            context, views.list_active_assignments(context.tx, node.id, PAGE_SIZE)
        ),
    )


@register_page("/me/activity")
def show_activity(context: PageContext) -> TemplateResult:
    kind = context.get_choice_param("kind", activity.FEED_KINDS)
    rows, next_cursor = activity.load_feed(context, kind)
    return use_template("account_activity", kind=kind, rows=rows, next_cursor=next_cursor)


@register_page("/me/ledger")
def show_ledger(context: PageContext) -> TemplateResult:
    limit = context.get_int_param("limit", PAGE_SIZE)
    entries = context.call_route(accounts.list_ledger_entries, limit=limit).entries
    tasks_by_id = context.find_visible_tasks(entry.task_id for entry in entries if entry.task_id)
    return use_template(
        "account_ledger",
        entries=entries,
        titles={task_id: task.title for task_id, task in tasks_by_id.items()},
        more=MAX_LIST_SIZE if len(entries) == limit < MAX_LIST_SIZE else None,
    )


@register_page("/users")
def show_users(context: PageContext) -> TemplateResult:
    return use_template("users", users=context.call_route(admin.list_users, limit=MAX_LIST_SIZE).users)
