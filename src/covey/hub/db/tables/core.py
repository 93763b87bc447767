"""Tables for facts, the ledger, counters, events, jobs and idempotency keys."""

from typing import Any

from msgspec import Struct

from covey.hub.db.repository import Repository


class Fact(Struct):
    """A hub-wide key and value."""

    id: str
    value: str


class Transfer(Struct):
    """One ledger entry."""

    id: str
    source: str
    target: str
    cents: int
    reason: str
    run_id: str | None
    node_id: str | None
    created_at: int


class Count(Struct):
    """The value of one counter for one subject."""

    name: str
    subject: str
    value: int


class Event(Struct):
    """One entry of an event stream."""

    stream: str
    seq: int
    type: str
    payload: dict[str, Any]
    urgent: bool
    created_at: int


class Job(Struct):
    """A durable job or timer."""

    id: str
    queue: str
    kind: str
    subject: str
    due_at: int
    detail: Any = None
    attempts: int = 0


class IdempotencyRecord(Struct):
    """The stored response for an idempotency key."""

    caller: str
    key: str
    fingerprint: str
    created_at: int
    body: Any = None


facts = Repository("facts", Fact)
transfers = Repository("transfers", Transfer, indexes=["source created_at", "target created_at"])
counts = Repository("counts", Count, "name subject")
events = Repository("events", Event, "stream seq", ["created_at"])
jobs = Repository("jobs", Job, indexes=["queue due_at", "subject"])
idempotency_records = Repository("replies", IdempotencyRecord, "caller key", ["created_at"])
