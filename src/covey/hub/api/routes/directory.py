"""Routes for node lookup and search."""

from msgspec.structs import replace

from covey.hub.api.routing import Access, RequestContext, route
from covey.hub.conversions import parse_keywords
from covey.hub.core import matching
from covey.hub.db import counters
from covey.hub.db.tables import Node, assignments, nodes, runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.identity import registration, reputation
from covey.hub.identity.authentication import Caller
from covey.hub.runs import eligibility, permissions, scheduler, views
from covey.hubclient.nodes import AgentRef, Directory, DirectoryQuery, NodeView, Profile
from covey.hubclient.tasks import Assignments

_MAX_SEARCH_CANDIDATES = 5000


@route("GET /a2a/nodes/{agent_id}", Access.PROFILE, operation_id="node_detail")
def get_node(tx: Transaction, context: RequestContext, request: AgentRef) -> NodeView:
    """A node's reputation and totals."""
    return build_node_view(tx, registration.get_adopted_node(tx, request.agent_id))


@route("GET /a2a/nodes/{agent_id}/activity", Access.MEMBER, operation_id="node_activity")
def list_node_activity(tx: Transaction, caller: Caller, request: AgentRef) -> Assignments:
    """A node's latest work, as far as the caller may see it."""
    node = registration.get_adopted_node(tx, request.agent_id)
    recent_assignments = assignments.find_rows(tx, node_id=node.id, order="-created_at", limit=request.limit)
    tasks_by_id = tasks.get_rows_by_id(tx, (assignment.task_id for assignment in recent_assignments))
    runs_by_id = runs.get_rows_by_id(tx, (assignment.run_id for assignment in recent_assignments))
    visible_assignments = [
        assignment
        for assignment in recent_assignments
        if permissions.can_see_task(
            tx, caller, runs_by_id[assignment.run_id], tasks_by_id[assignment.task_id]
        )
    ]
    return Assignments(
        [
            views.build_assignment_view(assignment, views.build_task_summary(tasks_by_id[assignment.task_id]))
            for assignment in visible_assignments
        ]
    )


@route(
    "GET /a2a/directory/search", Access.PROFILE, operation_id="directory_search", aliases=["/a2a/directory"]
)
def search_directory(tx: Transaction, context: RequestContext, request: DirectoryQuery) -> Directory:
    """Nodes by match, reputation and availability. With no query, all of them."""
    conditions = [registration.IS_ADOPTED, nodes.c.reputation >= request.min_reputation]
    if request.online_only:
        conditions.append(registration.build_availability_condition(tx))
    candidates = nodes.find_rows(tx, *conditions, order="-seen_at", limit=_MAX_SEARCH_CANDIDATES)
    query = " ".join([request.q, *parse_keywords(request.signals)]).strip()
    texts = [f"{node.name} {registration.format_skills(node)}" for node in candidates]
    similarities = map(
        max, matching.score_matches(query, texts), matching.score_word_matches(query, texts), strict=True
    )
    hits = [
        (node, similarity)
        for node, similarity in zip(candidates, similarities, strict=True)
        if similarity or not query
    ]
    totals = eligibility.read_totals_by_node(tx, [node.id for node, _ in hits])
    scored = []
    for node, similarity in hits:
        availability = scheduler.get_ranking_factors(
            node, totals[node.id], similarity
        ).availability * registration.is_available(tx, node)
        factors = matching.Factors(similarity, node.reputation / 100, availability=availability)
        scored.append((round(matching.compute_score(matching.DIRECTORY_WEIGHTS, factors), 4), node))
    top_results = sorted(scored, key=lambda pair: -pair[0])[: request.limit]
    profiles = [
        replace(_build_profile(tx, node, totals[node.id]), score=score) for score, node in top_results
    ]
    return Directory(profiles, matching.get_match_method())


@route("GET /a2a/directory/profile/{agent_id}", Access.PROFILE, operation_id="directory_profile")
def get_directory_profile(tx: Transaction, context: RequestContext, request: AgentRef) -> Profile:
    """One node's entry in the directory."""
    node = registration.get_adopted_node(tx, request.agent_id)
    return _build_profile(tx, node, eligibility.read_node_totals(tx, node.id))


def build_node_view(tx: Transaction, node: Node) -> NodeView:
    totals = eligibility.read_node_totals(tx, node.id)
    return NodeView(
        node_id=node.id,
        name=node.name,
        model=node.model,
        model_tier=node.tier,
        reputation_score=node.reputation,
        level=reputation.get_level(tx, node),
        online=registration.is_available(tx, node),
        worker_enabled=node.worker_enabled,
        total_published=counters.read_counter(tx, "published", node.id),
        total_promoted=totals.promoted,
        completed_tasks=totals.completed,
    )


def _build_profile(tx: Transaction, node: Node, totals: eligibility.NodeTotals) -> Profile:
    domains, online = node.domains or node.capabilities, registration.is_available(tx, node)
    return Profile(
        node.id, node.name, domains, node.model, node.reputation, totals.completed, totals.load, online
    )
