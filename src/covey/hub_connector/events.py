"""Typed forms of the hub's events, as a seat or a goal's owner needs them.

Each struct has only the payload fields that are read here, so a hub of another version may add others.
"""

import msgspec
from msgspec import Struct

from covey.hubclient.events import OFFER_EVENT_TYPES, EventView
from covey.hubclient.nodes import PRESUMED_GONE
from covey.hubclient.runs import Moment
from covey.protocol.canonical_json import to_text

INSTRUCTION_EVENT_TYPE = "parent_instruction"
_FAILOVER_EVENT_TYPE = "subtask_failover"


class TaskOffered(Struct):
    """The seat can claim `task_id`."""

    task_id: str
    title: str
    role: str


class TaskAssigned(Struct):
    """The seat claimed a task, or the hub assigned one to it."""

    assignment_id: str


class AssignmentRevoked(Struct):
    """A task was cancelled or failed over, so the seat may have lost an assignment."""


class SeatExpired(Struct):
    """The seat sent no heartbeat within its `max_silence_ms`, so its assignments expired."""


class TeamChanged(Struct):
    """A team of the seat formed, gained a member or dissolved."""


class Notice(Struct):
    """Any other event. `text` is its payload without the ids."""

    text: str
    task_id: str | None = None
    from_node_id: str | None = None


class Failover(Struct):
    """An attempt at the task `title` failed."""

    title: str
    reason: str | None = None


type SeatEvent = TaskOffered | TaskAssigned | AssignmentRevoked | SeatExpired | TeamChanged | Notice

_CLASSES_BY_EVENT_TYPE: dict[str, type[SeatEvent]] = {
    **dict.fromkeys(OFFER_EVENT_TYPES, TaskOffered),
    "task_assigned": TaskAssigned,
    "work_assigned": TaskAssigned,
    "task_cancelled": AssignmentRevoked,
    _FAILOVER_EVENT_TYPE: AssignmentRevoked,
    PRESUMED_GONE: SeatExpired,
    "team_formed": TeamChanged,
    "team_member_joined": TeamChanged,
    "team_dissolved": TeamChanged,
}


def decode_seat_event(event: EventView) -> SeatEvent:
    """Return the typed form of `event`, which is from a node's stream."""
    if event_class := _CLASSES_BY_EVENT_TYPE.get(event.type):
        return msgspec.convert(event.payload, event_class)
    text = to_text({name: value for name, value in event.payload.items() if not name.endswith("_id")})
    return msgspec.convert({**event.payload, "text": text}, Notice)


def decode_failover(event: Moment) -> Failover | None:
    """Return the failover that `event` of a run's timeline records, or None if it has another type."""
    return msgspec.convert(event.payload, Failover) if event.type == _FAILOVER_EVENT_TYPE else None
