"""The event log. Each node, user and run has a stream, numbered from 1 without gaps."""

import msgspec
import sqlalchemy as sa

from covey.hub.conversions import format_time
from covey.hub.core import jobs
from covey.hub.db import counters
from covey.hub.db.statements import InArray, PreparedQuery
from covey.hub.db.tables import Event, events, nodes
from covey.hub.db.transaction import Transaction
from covey.hub.events import HubEvent, encode_event
from covey.hubclient.events import EventView

_SELECT_AFTER = PreparedQuery(
    events.table.select()
    .where(events.c.stream == sa.bindparam("name"), events.c.seq > sa.bindparam("after"))
    .order_by(events.c.seq)
    .limit(sa.bindparam("row_limit"))
)
_SELECT_WEBHOOK_NODES = PreparedQuery(
    sa.select(nodes.c.id).where(InArray(nodes.c.id, sa.bindparam("ids")), nodes.c.webhook_url != "")
)


def emit_event(tx: Transaction, stream: str, event: HubEvent, *, urgent: bool = False) -> None:
    """Append `event` to `stream`. It gets its sequence number at commit."""
    counters.increment_counter(tx, counters.STREAM, stream)
    tx.events.append(Event(stream, 0, *encode_event(event), urgent, tx.now))


def flush_events(tx: Transaction, totals: counters.Totals) -> None:
    """Assign sequence numbers while the stream counters are locked, so that events commit in order."""
    if not tx.events:
        return
    for event in reversed(tx.events):
        event.seq = totals[counters.STREAM, event.stream]
        totals[counters.STREAM, event.stream] -= 1
    events.append_rows(tx, tx.events)
    webhook_node_ids = _select_webhook_nodes(
        tx, {event.stream for event in tx.events if event.stream.startswith("node_")}
    )
    for event in tx.events:
        if event.stream in webhook_node_ids:
            jobs.schedule_job(
                tx,
                "webhook",
                event.stream,
                tx.now,
                msgspec.structs.asdict(build_event_view(event)),
                jobs.WEBHOOK_QUEUE,
            )


def _select_webhook_nodes(tx: Transaction, node_ids: set[str]) -> set[str]:
    """Return those of `node_ids` that have a webhook."""
    cached_nodes = [node for node_id in node_ids if (node := nodes.get_cached_row(tx, node_id))]
    if len(cached_nodes) == len(node_ids):
        return {node.id for node in cached_nodes if node.webhook_url}
    return {node_id for (node_id,) in tx.fetch_rows(_SELECT_WEBHOOK_NODES, ids=tuple(node_ids))}


def read_events(tx: Transaction, stream: str, after: int, limit: int) -> list[EventView]:
    """Return up to `limit` events of `stream` with a sequence number above `after`."""
    return [
        build_event_view(event)
        for event in events.select_rows(
            tx, _SELECT_AFTER, {"name": stream, "after": after, "row_limit": limit}
        )
    ]


def get_last_seq(tx: Transaction, stream: str) -> int:
    return counters.read_counter(tx, counters.STREAM, stream)


def has_urgent_event(tx: Transaction, stream: str, after: int) -> bool:
    return bool(events.find_rows(tx, events.c.seq > after, stream=stream, urgent=True, limit=1))


def build_event_view(event: Event) -> EventView:
    return EventView(
        id=f"{event.stream}.{event.seq}",
        seq=event.seq,
        type=event.type,
        payload=event.payload,
        priority="high" if event.urgent else "normal",
        created_at=format_time(event.created_at),
        task_id=event.payload.get("task_id"),
    )
