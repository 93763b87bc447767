"""Presence records, which describe a node's agents. P2PA reads the top-level fields; Covey also reads
`seats`.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from covey.protocol.canonical_json import Json
from covey.protocol.hlc import MINUTE_MS
from covey.protocol.supervision import InstructionTiming
from covey.protocol.validation import (
    SEAT_PATTERN,
    MalformedError,
    validate_length,
    validate_pattern,
    validate_range,
)

STALE_AFTER_MS = 5 * MINUTE_MS
MAX_CAPABILITIES = 32
WORKER_ROLE = "worker"

AgentStatus = Literal["idle", "working", "blocked", "offline"]
ActivityState = Literal["working", "idle", "permission", "question", "reply"]
"""An `idle` client has ended its turn. The next two wait for its user, and `reply` for another agent."""


class Activity(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """What an agent outside a worker is doing, as its client's hooks and its calls show."""

    state: ActivityState
    since: Annotated[int, Meta(ge=0, le=2**53)]
    subject: Annotated[str, Meta(max_length=100)] = ""
    """The tool that needs permission, or the address that was asked. It never has a call's arguments."""
    can_wake: bool = False
    """Mail starts a turn when it is `idle`."""
    ends_with_question: bool = False
    """It is `idle` after a message that asks its user something."""


class AgentProfile(msgspec.Struct, frozen=True, kw_only=True):
    """The role, status and capabilities that an agent has announced."""

    role: str
    status: AgentStatus
    capabilities: tuple[str, ...] = ()
    model: str | UnsetType = UNSET
    task: str | UnsetType = UNSET
    note: str | UnsetType = UNSET
    instruction_timing: InstructionTiming | UnsetType = msgspec.field(default=UNSET, name="instructionTiming")
    """Set by the node while a worker's AI agent runs a task in this seat."""
    activity: Activity | UnsetType = UNSET


class PresenceRecord(AgentProfile, frozen=True, kw_only=True):
    """A node's replicated presence, with one profile for each seat."""

    at: str
    seats: dict[str, AgentProfile] | UnsetType = UNSET


def validate_profile(profile: AgentProfile) -> None:
    validate_length("role", profile.role, 64)
    validate_range("The number of capabilities", len(profile.capabilities), 0, MAX_CAPABILITIES)
    for capability in profile.capabilities:
        validate_length("A capability", capability, 64)
    validate_length("model", profile.model, 64, 0)
    validate_length("task", profile.task, 128, 0)
    validate_length("note", profile.note, 200, 0)


def parse_presence_record(value: Json) -> PresenceRecord | None:
    """Return `value` as a record, or None if it is malformed. Such a value still replicates, but is not
    listed.
    """
    try:
        record = msgspec.convert(value, PresenceRecord)
        validate_profile(record)
        validate_length("at", record.at, 64)
        for seat, profile in (record.seats or {}).items():
            validate_pattern("seat", seat, SEAT_PATTERN)
            validate_profile(profile)
    except msgspec.ValidationError, UnicodeError, MalformedError:
        return None
    return record
