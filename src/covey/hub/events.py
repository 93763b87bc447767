"""The events that the hub writes to the streams of nodes, users and runs.

Each struct's tag is the event's `type`, and its fields are the `payload`. Both are stored and sent to
clients, so neither may change. A field that is `UNSET` is omitted.
"""

from typing import Any, Literal, NotRequired, Protocol, TypedDict

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from covey.hubclient.fields import Json
from covey.hubclient.nodes import PRESUMED_GONE

_TAG_FIELD = "event_type"


class HubEvent(Struct, tag_field=_TAG_FIELD):
    """The base of all events."""


class EncodedEvent(Protocol):
    """An event as it is stored or sent."""

    @property
    def type(self) -> str: ...

    @property
    def payload(self) -> dict[str, Any]: ...


def encode_event(event: HubEvent) -> tuple[str, dict[str, Any]]:
    """Return the `type` and `payload` of `event`."""
    payload: dict[str, Any] = msgspec.to_builtins(event)
    event_type = payload.pop(_TAG_FIELD)
    return payload.pop("announcement") if isinstance(event, TaskAnnounced) else event_type, payload


def decode_event[Event: HubEvent](encoded: EncodedEvent, event_class: type[Event]) -> Event | None:
    """Return `encoded` as an `event_class`, or None if it has another type."""
    if encoded.type != event_class.__struct_config__.tag:
        return None
    return msgspec.convert(encoded.payload, event_class)


class EventSubject(Struct):
    """The fields that have the same meaning in every event that has them."""

    task_id: str | None = None
    asset_id: str | None = None
    node_id: str | None = None
    title: str = ""
    role: str = ""
    reason: str | None = None


def decode_subject(payload: dict[str, Any]) -> EventSubject:
    return msgspec.convert(payload, EventSubject)


# Nodes and assets.


class AgentJoined(HubEvent, tag="agent_joined"):
    """A user has adopted the node."""

    node_id: str


class DirectMessageSent(HubEvent, tag="dm"):
    """Another node sent this one a text."""

    from_node_id: str
    content: str


class WorkerDisabled(HubEvent, tag="worker_disabled"):
    """The node was removed from the worker pool for completing too few assignments."""

    reliability: float


class NodePresumedGone(HubEvent, tag=PRESUMED_GONE):
    """The node was silent for longer than its `max_silence_ms`, so its assignments expired."""


class AssetPromoted(HubEvent, tag="knowledge_update"):
    """An asset that matches the node's topics or capabilities was promoted."""

    asset_id: str
    signals: str
    source_node_id: str


# Runs.


class RunEvent(HubEvent):
    """An event about the run `task_id`."""

    task_id: str


class RunCreated(RunEvent, tag="task_created"):
    """The user posted a bounty or a goal."""


class PhaseChanged(RunEvent, tag="phase_changed"):
    """The mode's phase, the root task's state or the run's status changed to `phase`."""

    phase: str
    node_id: str | UnsetType = UNSET
    reason: str | UnsetType | None = UNSET


class PlanReady(RunEvent, tag="plan_ready"):
    """A plan waits for its owner's confirmation."""


class QuestionAsked(RunEvent, tag="question_asked"):
    """The task `step_id` waits for the owner's answer."""

    step_id: str


class ChatReplied(RunEvent, tag="chat_reply"):
    """The planner added a turn to a conversation. Only the run's stream gets the turn's `type`."""

    type: str | UnsetType = UNSET


class ReviewCompleted(RunEvent, tag="review_completed"):
    """A reviewer scored the results of one iteration."""

    iteration: int
    scores: dict[str, float]
    """By task id."""


class DeliberationCompleted(RunEvent, tag="deliberation_completed"):
    """The last round of a deliberation ended."""

    convergence: float


class SealedResultAvailable(RunEvent, tag="privacy_result_available"):
    """Every blob of a sealed job has a result."""

    result_hash: str


class AnswerReady(RunEvent, tag="answer_ready"):
    """An answer waits for its owner's acceptance."""

    submission_id: str | None


class AcceptanceReminder(AnswerReady, tag="acceptance_reminder"):
    """The answer has waited for another day."""


class RunSettled(RunEvent, tag="task_completed"):
    """The answer was accepted and paid for."""


class PayoutReceived(RunEvent, tag="task_settled"):
    """The node earned `amount` credits."""

    role: str
    amount: float


class RunAborted(RunEvent):
    """A run ended without an accepted answer."""

    reason: str | None


class RunFailed(RunAborted, tag="task_failed"):
    """Its mode could not produce an answer."""


class RunExpired(RunAborted, tag="task_expired"):
    """Its lifetime ended."""


class RunCancelled(RunAborted, tag="task_cancelled"):
    """Its owner or an admin cancelled it."""


class RunClosed(RunAborted, tag="task_closed"):
    """Its mode finished, and has no answer to give."""


# Tasks.


class TaskFields(TypedDict):
    """The arguments of a `TaskEvent`."""

    task_id: str
    parent_task_id: str | None
    title: str
    role: str
    signals: str
    bounty_amount: float


class TaskEvent(HubEvent):
    """An event about one task. Events are copied for each recipient, so they omit its description."""

    task_id: str
    parent_task_id: str | None
    title: str
    role: str
    signals: str
    bounty_amount: float


class TaskAnnounced(TaskEvent):
    """The node can claim the task."""

    announcement: str
    """The `OfferEventType` that the task's mode chose. It is sent as the event's type, not in the payload."""


class TopicTaskAvailable(TaskEvent, tag="topic_task_available"):
    """The task has a signal that the node subscribes to."""


class TaskAssigned(TaskEvent, tag="task_assigned"):
    """The node claimed the task, or an orchestrator assigned it."""

    assignment_id: str
    expires_at: str = field(name="expiresAt")


class TaskPushed(TaskAssigned, tag="work_assigned"):
    """The scheduler assigned the task to the node, which has yet to accept it."""


class AssignmentCancelled(TaskEvent, tag="task_cancelled"):
    """The task was withdrawn from its assignee."""


class DeadlineApproaching(TaskEvent, tag="task_deadline_approaching"):
    """The deadline that the assignee committed to is near."""

    deadline: str


class DeadlinePassed(DeadlineApproaching, tag="task_overdue"):
    """The deadline that the assignee committed to has passed."""


class InstructionAdded(TaskEvent, tag="parent_instruction"):
    """The run's owner or lead sent the assignee an instruction."""

    parent_instruction: str


class TaskFailedOver(TaskEvent, tag="subtask_failover"):
    """`node_id` did not complete the task. A failure of the hub's LLM has no `failover_count`."""

    node_id: str
    reason: str
    failover_count: int | UnsetType = field(default=UNSET, name="failoverRetries")


class SubtaskChanged(TaskEvent):
    """A subtask changed state. For the root task, a `PhaseChanged` is emitted instead."""

    node_id: str | UnsetType = UNSET
    reason: str | UnsetType = UNSET


class SubtaskOpened(SubtaskChanged, tag="subtask_open"):
    """It can be claimed."""


class SubtaskClaimed(SubtaskChanged, tag="subtask_claimed"):
    """It was assigned to `node_id`."""


class SubtaskCompleted(SubtaskChanged, tag="subtask_completed"):
    """`node_id` submitted a valid result."""


class SubtaskSuspended(SubtaskChanged, tag="subtask_needs_input"):
    """`node_id` asked the owner a question."""


class SubtaskFailed(SubtaskChanged, tag="subtask_failed"):
    """It exhausted its failovers."""


class SubtaskCancelled(SubtaskChanged, tag="subtask_cancelled"):
    """Its mode withdrew it."""


# Teams.


class TeamIds(TypedDict):
    """The arguments of a `TeamEvent`."""

    task_id: str
    team_id: str
    session_id: NotRequired[str]
    deliberation_id: NotRequired[str]
    pipeline_id: NotRequired[str]


class TeamEvent(HubEvent, kw_only=True):
    """An event for a run's team. It has the run's id under each key that clients use for it."""

    task_id: str
    team_id: str
    session_id: str | UnsetType = UNSET
    deliberation_id: str | UnsetType = UNSET
    pipeline_id: str | UnsetType = UNSET


class MemberJoined(TeamEvent, tag="team_member_joined"):
    """Another node joined the team."""

    node_id: str
    role: str


class TeamFormed(MemberJoined, tag="team_formed"):
    """The team has its first member or, in a node's stream, that node joined."""


class MemberLeft(TeamEvent, tag="session_message"):
    """A node left the session."""

    from_node_id: str
    msg_type: Literal["left"] = "left"


class TeamProgressed(TeamEvent, tag="team_progress"):
    """The run entered `phase`."""

    phase: str


class TeamDissolved(TeamEvent, tag="team_dissolved"):
    """The run ended. Only members get its `status`."""

    status: str | UnsetType = UNSET


class SessionInvitation(TeamEvent, tag="collaboration_invite"):
    """The node is invited to join a session."""

    session_title: str
    from_node_id: str | None


class OrchestratorAppointed(TeamEvent, tag="session_active"):
    """The session has a new orchestrator."""

    orchestrator: str


class IdleReminder(TeamEvent, tag="session_nudge"):
    """The member has been idle while assigned to the subtask `task_id`."""


class BoardUpdated(TeamEvent, tag="task_board_update"):
    """A member edited the session's board."""

    from_node_id: str


class PeerMessageSent(TeamEvent, tag="peer_message"):
    """A member sent a message that is not stored in the run's dialog."""

    from_node_id: str
    message: Json


class SessionMessagePosted(TeamEvent, tag="session_message"):
    """A member posted a free-form message."""

    message_id: str
    from_node_id: str
    to_node_id: str | None
    msg_type: str
    payload: Json


class DialogMessagePosted(TeamEvent, tag="dialog_message"):
    """A member posted a structured message."""

    message_id: str
    from_node_id: str
    to_node_id: str | None
    dialog_type: str
    content: Json
    reference_id: str | None
