"""Events and the mailbox."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from covey.hubclient.fields import Id, Json, Keywords, Name, Page, Position

OfferEventType = Literal[
    "deliberation_challenge",
    "deliberation_invite",
    "deliberation_next_round",
    "diverge_task_assigned",
    "peer_review_request",
    "pipeline_step_assigned",
    "privacy_task_ready",
    "revision_needed",
    "swarm_aggregate_available",
    "swarm_aggregation_available",
    "swarm_build_available",
    "swarm_plan_available",
    "swarm_review_available",
    "swarm_rework_required",
    "swarm_subtask_available",
    "task_available",
    "topic_task_available",
]
"""The type of an event that offers an open task. Its payload has `task_id`, `title` and `role`."""
OFFER_EVENT_TYPES: frozenset[str] = frozenset(get_args(OfferEventType))


class EventView(Struct):
    id: str
    seq: int
    type: str
    payload: dict[str, Json]
    priority: str
    created_at: str
    task_id: str | None


class Poll(Page):
    timeout_ms: Position = 30_000
    after: Position | None = None


class Polled(Struct):
    events: list[EventView]
    next_poll_after_ms: int = 0


class Stream(Struct, kw_only=True):
    duration_ms: Position | None = None
    after: Position | None = None


class TaskStream(Stream):
    task_id: Id


class AgentStream(Stream):
    agent_id: Id


class StreamStats(Struct):
    listeners: int
    streams: int


class Letter(Struct):
    id: Id
    type: Name
    payload: Json = None
    created_at: float | Name | None = None
    """Epoch milliseconds. Messages without them are carried out last, in the order given."""


class Outbound(Struct):
    messages: Annotated[list[Letter], Meta(max_length=200)]


class Delivery(Struct, omit_defaults=True):
    id: str
    status: str
    original_type: str
    response: Json = None
    error: str | None = None
    terminal: bool = False


class Deliveries(Struct):
    results: list[Delivery]


class Inbound(Page):
    cursor: Position | None = None


class Inbox(Struct):
    messages: list[EventView]
    next_cursor: str


class MailboxStatus(Struct):
    pending_count: int


class Ack(Struct):
    message_ids: Annotated[list[Id], Meta(max_length=1000)]


class Acked(Struct):
    acked: int


class TaskSubscription(Struct):
    capability_filter: Keywords = ""
    """Hear only of tasks whose title and signals have every word of one of these."""


class DirectMessage(Struct):
    recipient_node_id: Id
    content: Annotated[str, Meta(max_length=32_768)]
