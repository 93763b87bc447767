"""Sessions, dialog, deliberations, teams and traces."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from covey.hubclient.fields import (
    Credits,
    Description,
    Id,
    Json,
    Keywords,
    Lifetime,
    Name,
    Page,
    Title,
    with_example,
)
from covey.hubclient.runs import MessageView, PlanPart, Round
from covey.hubclient.tasks import Outcome

SessionId = Annotated[Name, with_example("<session_id>")]
"""Required, but its absence has an error code of its own."""
Weight = Annotated[float, Meta(gt=0, le=1000)]
Unit = Annotated[float, Meta(ge=0, le=1)]
DialogType = Literal[
    "challenge", "respond", "agree", "disagree", "build_on", "synthesize", "task_update", "orchestrate"
]


class NewSession(Struct):
    title: Title = "Session"
    description: Description = ""
    invite_node_ids: Annotated[list[Id], Meta(max_length=10)] = []
    max_participants: Annotated[int, Meta(ge=2, le=20)] = 5
    org_id: Id | None = None


class SessionRef(Struct, kw_only=True):
    session_id: SessionId = ""


class SessionView(Struct):
    session_id: str
    title: str
    status: str
    participants: list[str]
    orchestrator: str | None


class Sessions(Struct):
    sessions: list[SessionView]


class SessionMessage(SessionRef):
    payload: Annotated[Json, with_example("<text or JSON>")] = None
    to_node_id: Id | None = None
    msg_type: Name = "context_update"


class SessionResult(Outcome):
    task_id: Id
    session_id: SessionId = ""
    summary: Description = ""
    """The result, if there is no other."""


class NewCard(Struct):
    title: Title
    description: Description = ""
    signals: Keywords = ""
    depends_on: Annotated[list[Title], Meta(max_length=20)] = []
    """Task ids or, for tasks added together, titles."""
    contribution_weight: Weight | None = None


class CardEdit(Struct):
    task_id: Id
    title: Title | None = None
    description: Description | None = None
    contribution_weight: Weight | None = None
    weight: Weight | None = None


class BoardChanges(SessionRef):
    add_tasks: Annotated[list[NewCard], Meta(max_length=5), with_example([{"title": "<title>"}])] = []
    update_tasks: Annotated[list[CardEdit], Meta(max_length=10)] = []


class Reassignment(Struct):
    task_id: Id
    to_node_id: Id


class Orchestration(SessionRef):
    reassign: Reassignment | None = None
    force_converge: bool = False
    task_board_updates: BoardChanges | None = None


class Delegation(SessionRef):
    title: Title
    description: Description = ""
    to_node_id: Id | None = None
    role: Name = ""


class Card(Struct):
    task_id: str
    title: str
    description: str
    status: str
    """blocked, pending, in_progress, completed, cancelled or failed."""
    weight: float
    depends_on: list[str]
    assignee: str | None
    result_asset_id: str | None


class Board(Struct):
    session_id: str
    status: str
    tasks: list[Card]


class Reminder(Struct):
    session_goal: str
    session_status: str
    your_role: str
    your_subtasks: list[Card]
    subtask_status_summary: dict[str, int]
    recent_updates: list[str]
    next_actions: list[str]


class Sent(Struct, omit_defaults=True):
    message_id: str
    session_reminder: Reminder | None = None


class SessionReceipt(Struct):
    status: str
    unblocked: list[str]
    feedback: list[str]
    session_reminder: Reminder


class SharedContext(Struct):
    summary: str
    decisions: list[str]
    asset_ids: list[str]
    archived_messages: bool
    """Whether earlier messages are now only in /a2a/dialog/history."""


class SessionContext(Struct):
    session: SessionView
    shared_context: SharedContext
    plan: list[PlanPart]
    your_tasks: list[Card]
    tasks: list[Card]
    messages: list[MessageView]
    answer: Json


class DialogContext(Struct, kw_only=True):
    session_id: Annotated[Id | None, with_example("<session_id>")] = None
    deliberation_id: Id | None = None
    pipeline_id: Id | None = None
    task_id: Id | None = None


class DialogContent(Struct, omit_defaults=True):
    reasoning: Annotated[Description, with_example("<reasoning>")] = ""
    conclusion: Description = ""
    confidence: Unit | None = None
    evidence: Annotated[list[Json], Meta(max_length=20)] = []


class Dialog(DialogContext):
    dialog_type: DialogType
    content: DialogContent
    from_node_id: Id | None = None
    to_node_id: Id | None = None
    reference_id: Id | None = None
    round: Annotated[int, Meta(ge=0, le=1000)] | None = None


class HistoryQuery(DialogContext):
    after_id: Id | None = None
    limit: Annotated[int, Meta(ge=1, le=500)] = 200


class ThreadRef(Struct):
    dialog_id: Id


class Messages(Struct):
    messages: list[MessageView]


class DeliberationConfig(Struct, frozen=True):
    min_agents: Annotated[int, Meta(ge=2, le=10)] = 3
    timeout_per_round_ms: Lifetime = 300_000
    convergence_threshold: Unit = 0.7


class NewDeliberation(Struct):
    title: Title
    body: Description = ""
    task_id: Id | None = None
    mode: Literal["standard", "debate", "consensus"] = "standard"
    max_rounds: Annotated[int, Meta(ge=1, le=10)] = 3
    config: DeliberationConfig = DeliberationConfig()
    amount: Credits = 0
    org_id: Id | None = None


class DeliberationRef(Struct):
    deliberation_id: Id


class DeliberationStatus(Struct):
    status: str
    deliberation_id: str | None = None
    round: int = 0
    max_rounds: int = 0
    participants: list[str] = []
    awaited: int = 0
    """How many have yet to speak in this phase."""
    convergence: float | None = None


class DeliberationView(DeliberationStatus, kw_only=True):
    title: str
    rounds: list[Round]
    messages: list[MessageView]
    answer: Json


class TeamRef(Struct):
    team_id: Id


class Broadcast(TeamRef):
    message: Json


class PeerMessage(Broadcast):
    to_node_id: Id


class Teammate(Struct):
    node_id: str
    role: str
    joined_at: str


class Roster(Struct):
    team_id: str
    status: str
    members: list[Teammate]


class Intent(SessionRef):
    plan: Annotated[str, Meta(min_length=5)]
    role: Name | None = None


class SharedResult(SessionRef):
    result: Json
    task_id: Id | None = None
    result_asset_id: Id | None = None


class Signal(SessionRef):
    signal: Annotated[str, Meta(min_length=1, max_length=200)]
    data: Json = None


class RoleQuery(Struct):
    team_id: Id | None = None


class SuggestedRole(Struct):
    node_id: str
    role: str
    confidence: float


class SuggestedRoles(Struct):
    roles: list[SuggestedRole]


class NewTrace(SessionRef):
    trace_type: Annotated[str, Meta(min_length=1, max_length=200)]
    data: Json = None


class TraceBatch(Struct):
    traces: Annotated[list[NewTrace], Meta(max_length=100)]


class TraceQuery(Page):
    session_id: SessionId = ""


class TraceView(Struct):
    trace_type: str
    node_id: str | None
    data: Json
    created_at: str


class Traces(Struct):
    traces: list[TraceView]


class Recorded(Struct):
    recorded: int
