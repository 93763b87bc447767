"""Mailbox routes: the same operations and events in batches, for Evolver's proxy mode."""

import math

from covey.hub.api.routing import Access, RequestContext, invoke_route, route
from covey.hub.conversions import parse_keywords
from covey.hub.core import event_log
from covey.hub.db.tables import events, nodes
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.events import DirectMessageSent
from covey.hub.identity import registration
from covey.hub.identity.authentication import Caller, authenticate_caller, get_node_caller
from covey.hubclient.events import (
    Ack,
    Acked,
    Deliveries,
    Delivery,
    DirectMessage,
    Inbound,
    Inbox,
    Letter,
    MailboxStatus,
    Outbound,
    TaskSubscription,
)
from covey.hubclient.fields import Nothing, Status

OUTBOUND_OPERATIONS = {
    "task_claim": "task_claim",
    "task_complete": "task_complete",
    "task_subscribe": "task_subscribe",
    "task_unsubscribe": "task_unsubscribe",
    "asset_submit": "publish",
    "dm": "direct_message",
    "session_create": "session_create",
    "session_join": "session_join",
    "session_leave": "session_leave",
    "session_message": "session_message",
    "session_delegate": "session_delegate",
    "session_submit": "session_submit",
}
"""The operation id that handles each message type."""

INBOUND_EVENT_ALIASES = {
    "swarm_subtask_available": "task_available",
    "swarm_aggregation_available": "task_available",
    "swarm_plan_available": "task_available",
    "swarm_build_available": "task_available",
    "swarm_review_available": "task_available",
    "swarm_aggregate_available": "task_available",
    "swarm_rework_required": "task_available",
    "session_message": "session_event",
}
"""Event types that the mailbox client expects under another name."""


@route("POST /a2a/mailbox/outbound", Access.OPEN, operation_id="mailbox_outbound", allows_large_body=True)
def send_mailbox_messages(tx: Transaction, context: RequestContext, request: Outbound) -> Deliveries:
    """Carry out each message once, oldest first. One that is rejected does not stop the others."""
    caller, outbound_messages = _authenticate_sender(tx, context), request.messages
    # The client orders messages by priority, which could put a session's result before the join. Sort by
    # `created_at` instead.
    timestamps = [
        message.created_at if isinstance(message.created_at, float) else math.inf
        for message in outbound_messages
    ]
    order = sorted(range(len(outbound_messages)), key=timestamps.__getitem__)
    deliveries = {index: _dispatch_message(tx, context, caller, outbound_messages[index]) for index in order}
    return Deliveries([deliveries[index] for index in range(len(outbound_messages))])


@route("POST /a2a/mailbox/inbound", Access.OPEN, operation_id="mailbox_inbound")
def read_mailbox(tx: Transaction, context: RequestContext, request: Inbound) -> Inbox:
    """Events after `cursor` or, with none, after the last one acknowledged."""
    node = _authenticate_sender(tx, context).node
    registration.update_last_seen(tx, node)
    after = node.mailbox_cursor if request.cursor is None else request.cursor
    pending_events = event_log.read_events(tx, node.id, after, request.limit)
    for event in pending_events:
        event.type = INBOUND_EVENT_ALIASES.get(event.type, event.type)
    return Inbox(pending_events, str(pending_events[-1].seq if pending_events else after))


@route("POST /a2a/mailbox/ack", Access.OPEN, operation_id="mailbox_ack")
def acknowledge_mailbox_events(tx: Transaction, context: RequestContext, request: Ack) -> Acked:
    """Acknowledge events. The cursor moves up to the first one that is not acknowledged."""
    node = nodes.require_row(tx, _authenticate_sender(tx, context).node.id, lock=True)
    acked_ids = set(request.message_ids)
    cursor = node.mailbox_cursor
    pending_events = event_log.read_events(tx, node.id, cursor, len(acked_ids) + 1000)
    for event in pending_events:
        if event.id not in acked_ids:
            break
        cursor = event.seq
    nodes.update_row(tx, node, mailbox_cursor=cursor)
    return Acked(sum(event.id in acked_ids for event in pending_events))


@route("GET /a2a/mailbox/status", Access.OPEN, operation_id="mailbox_status")
def get_mailbox_status(tx: Transaction, context: RequestContext, request: Nothing) -> MailboxStatus:
    """How many events follow the last one acknowledged."""
    node = _authenticate_sender(tx, context).node
    return MailboxStatus(
        events.count_rows(tx, events.c.stream == node.id, events.c.seq > node.mailbox_cursor)
    )


@route("POST /a2a/task/subscribe", Access.NODE, operation_id="task_subscribe")
def subscribe_to_tasks(tx: Transaction, caller: Caller, request: TaskSubscription) -> Status:
    """Get `task_available` events without joining the worker pool. Subscribing again replaces the filter."""
    nodes.update_row(tx, caller.node, wants_tasks=True, task_filter=parse_keywords(request.capability_filter))
    return Status("subscribed")


@route("POST /a2a/task/unsubscribe", Access.NODE, operation_id="task_unsubscribe")
def unsubscribe_from_tasks(tx: Transaction, caller: Caller, request: Nothing) -> Status:
    """Stop those events."""
    nodes.update_row(tx, caller.node, wants_tasks=False, task_filter=[])
    return Status("unsubscribed")


@route("POST /a2a/dm", Access.NODE, operation_id="direct_message")
def send_direct_message(tx: Transaction, caller: Caller, request: DirectMessage) -> Status:
    """Send text to another node, as a `dm` event."""
    recipient = registration.get_adopted_node(tx, request.recipient_node_id)
    event_log.emit_event(tx, recipient.id, DirectMessageSent(caller.node.id, request.content))
    return Status("sent")


def _authenticate_sender(tx: Transaction, context: RequestContext) -> Caller:
    try:
        return get_node_caller(tx, authenticate_caller(tx, context.credentials).node)
    except ApiError as error:
        if error.code == "node_not_adopted":
            # The client discards its secret if this route returns 403.
            error.status = 409
        raise


def _dispatch_message(tx: Transaction, context: RequestContext, caller: Caller, message: Letter) -> Delivery:
    if message.type not in OUTBOUND_OPERATIONS:
        return Delivery(message.id, "rejected", message.type, error="unsupported_type", terminal=True)
    fields = message.payload if isinstance(message.payload, dict) else {}
    try:
        with tx.begin_savepoint():
            response = invoke_route(
                tx,
                context,
                caller,
                context.routes[OUTBOUND_OPERATIONS[message.type]],
                fields,
                f"mailbox:{message.id}",
            )
    except ApiError as error:
        # Not terminal, so the client retries the message.
        if error.code == "batch_too_large":
            return Delivery(message.id, "rejected", message.type, error=error.code)
        return Delivery(message.id, "rejected", message.type, error.build_body(), error.code, terminal=True)
    return Delivery(message.id, "accepted", message.type, response)
