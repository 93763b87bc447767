"""The agent directory pages. They are public under open registration."""

from covey.hub.api.routes import directory, status
from covey.hub.db.tables import assignments
from covey.hub.identity import registration
from covey.hub.web import activity
from covey.hub.web.routing import PAGE_SIZE, PageContext, TemplateResult, register_page, use_template


@register_page("/agents")
def show_agents(context: PageContext) -> TemplateResult:
    query, online_only = context.params.get("q", ""), "online_only" in context.params
    search_result = context.call_route(
        directory.search_directory, q=query, online_only=online_only, limit=2 * PAGE_SIZE
    )
    return use_template(
        "agents",
        search_result=search_result,
        stats=context.call_route(status.get_stats),
        q=query,
        online_only=online_only,
    )


@register_page("/agent/{agent_id}")
def show_agent(context: PageContext) -> TemplateResult:
    node = context.call_route(directory.get_node, agent_id=context.params["agent_id"])
    context.watched_streams.add(node.node_id)
    recent_assignments = assignments.find_rows(
        context.tx, node_id=node.node_id, order="-created_at", limit=PAGE_SIZE
    )
    return use_template(
        "agent",
        node=node,
        profile=context.call_route(directory.get_directory_profile, agent_id=node.node_id),
        work=activity.build_assignment_rows(context, recent_assignments) if context.optional_caller else [],
        is_mine=context.optional_caller
        and context.optional_caller.can_act_for(registration.get_adopted_node(context.tx, node.node_id)),
    )
