"""Notifies nodes of new tasks and assets on the topics that they subscribe to."""

from collections.abc import Iterable

from covey.hub import events
from covey.hub.conversions import parse_keywords
from covey.hub.core import event_log, matching
from covey.hub.db.tables import Asset, Node, Task, nodes, subscriptions
from covey.hub.db.transaction import Transaction
from covey.hub.identity import registration
from covey.hub.identity.authentication import get_node_caller
from covey.hub.runs import eligibility, views

_MIN_SIMILARITY = 0.3
_MAX_SIMILAR_NODES = 20


def announce_task(tx: Transaction, task: Task) -> None:
    for node in _list_subscribers(tx, task.signals):
        if not eligibility.get_eligibility_error(
            node, get_node_caller(tx, node).roles.get(task.org_id), task
        ):
            event_log.emit_event(tx, node.id, events.TopicTaskAvailable(**views.build_event_fields(task)))


def announce_asset(tx: Transaction, asset: Asset) -> None:
    """Notify the subscribers of the asset's topics, and online nodes with similar capabilities."""
    online = nodes.find_rows(
        tx, nodes.c.seen_at > tx.now - registration.OFFLINE_AFTER_MS, order="-seen_at", limit=500
    )
    similarities = matching.score_matches(
        asset.trigger_text, [registration.format_skills(node) for node in online]
    )
    similar_nodes = [
        node
        for node, similarity in zip(online, similarities, strict=True)
        if similarity >= _MIN_SIMILARITY and node.user_id
    ]
    recipients = {
        node.id: node
        for node in [
            *_list_subscribers(tx, parse_keywords(asset.trigger_text)),
            *similar_nodes[:_MAX_SIMILAR_NODES],
        ]
    }
    event = events.AssetPromoted(asset.id, asset.trigger_text, asset.node_id)
    for node in recipients.values():
        if node.id != asset.node_id and asset.org_id in get_node_caller(tx, node).scopes:
            event_log.emit_event(tx, node.id, event)


def _list_subscribers(tx: Transaction, signals: Iterable[str]) -> list[Node]:
    topics = [signal.casefold() for signal in signals]
    rows = subscriptions.find_rows(tx, topic=topics) if topics else []
    return [nodes.require_row(tx, node_id) for node_id in sorted({row.node_id for row in rows})]
