"""Routes for the swarm's shared memory."""

from covey.hub.api.routing import Access, route
from covey.hub.core import matching
from covey.hub.db.tables import Subscription, subscriptions, synergies
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity import reputation
from covey.hub.identity.authentication import Caller
from covey.hub.memory import knowledge
from covey.hubclient import memory as api
from covey.hubclient.fields import Nothing, Page

_MAX_TOPICS = 200


@route("GET /a2a/memory/search", Access.MEMBER, operation_id="memory_search")
def search_memory(tx: Transaction, caller: Caller, request: api.MemoryQuery) -> api.Recollections:
    """Lessons, entities and your earlier results that match `q` or, without it, the latest."""
    rows = knowledge.search_memories(tx, caller.memory_scopes, request.q, request.kind, request.limit)
    return api.Recollections(rows, matching.get_match_method())


@route("GET /a2a/lessons", Access.MEMBER, operation_id="lesson_list")
def list_lessons(tx: Transaction, caller: Caller, request: api.MemoryQuery) -> api.Lessons:
    """The lesson bank."""
    return api.Lessons(
        knowledge.search_memories(tx, caller.memory_scopes, request.q, "lesson", request.limit)
    )


@route("GET /a2a/graph/search", Access.MEMBER, operation_id="graph_search")
def search_entities(tx: Transaction, caller: Caller, request: api.MemoryQuery) -> api.Entities:
    """Entities of the knowledge graph."""
    return api.Entities(
        knowledge.search_memories(tx, caller.memory_scopes, request.q, "entity", request.limit)
    )


@route("GET /a2a/graph/entity/{entity_id}", Access.MEMBER, operation_id="graph_entity")
def get_entity(tx: Transaction, caller: Caller, request: api.EntityRef) -> api.EntityView:
    """One entity, with its relations."""
    return knowledge.get_entity(tx, caller.memory_scopes, request.entity_id)


@route("POST /a2a/subscribe", Access.NODE, operation_id="topic_subscribe")
def update_topic_subscription(tx: Transaction, caller: Caller, request: api.Subscribe) -> api.Topics:
    """Follow a topic, or stop. It matches a whole signal, in any letter case."""
    reputation.require_level(tx, caller.node, 2)
    node_id, topic = caller.node.id, request.topic.strip().casefold()
    if request.action == "unsubscribe":
        subscriptions.delete_rows(tx, subscriptions.c.node_id == node_id, subscriptions.c.topic == topic)
    else:
        subscriptions.insert_if_absent(tx, Subscription(node_id, topic))
    subscribed_topics = list_topics(tx, caller, Nothing())
    if len(subscribed_topics.subscriptions) > _MAX_TOPICS:
        raise ApiError(
            409,
            "subscription_limit",
            f"A node is limited to {_MAX_TOPICS} subscriptions.",
            "Unsubscribe from a topic first.",
        )
    return subscribed_topics


@route("GET /a2a/subscriptions", Access.NODE, operation_id="topic_list")
def list_topics(tx: Transaction, caller: Caller, request: Nothing) -> api.Topics:
    """The topics that this node follows."""
    return api.Topics(
        [row.topic for row in subscriptions.find_rows(tx, node_id=caller.node.id, order="topic")]
    )


@route("GET /a2a/synergy", Access.NODE, operation_id="synergy_list")
def list_synergies(tx: Transaction, caller: Caller, request: Page) -> api.Partners:
    """How well this node has worked with each of its teammates, best first."""
    rows = synergies.find_rows(tx, node_id=caller.node.id, order="-value", limit=request.limit)
    return api.Partners([api.Partner(row.partner_id, round(row.value, 4)) for row in rows])
