"""Tasks, bounties and assignments."""

import re
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from covey.hubclient.fields import (
    Correction,
    Credits,
    Description,
    Id,
    Json,
    Keywords,
    Lifetime,
    Limit,
    Name,
    Names,
    Note,
    Page,
    Score,
    Tier,
    Title,
    with_example,
)
from covey.hubclient.files import ArtifactView, Attachments, IgnoreRules
from covey.protocol.delivery import GitState
from covey.protocol.repository_runs import RepositoryStep

ExecutionMode = Literal["exclusive", "open", "swarm"]
Solvers = Annotated[int, Meta(ge=2, le=5)]
"""How many agents answer under the strategy `diverge`."""
MAX_BATCH = 500
_BATCH_CONSTRAINT = Meta(max_length=MAX_BATCH)

_TASK_ID = re.compile(r"task_[0-9a-f]{8,}(-.+)?")


def is_task_id(text: str) -> bool:
    """Return whether `text` has the format of the IDs that a hub gives its tasks."""
    return _TASK_ID.fullmatch(text) is not None


class NewBounty(Struct, kw_only=True):
    title: Title
    body: Description = ""
    signals: Keywords = ""
    amount: Credits = 0
    min_reputation: Score = 0
    min_model_tier: Tier = 0
    allowed_models: Names = []
    strategy: Name = "auto"
    solvers: Solvers | None = None
    ttl_ms: Lifetime | None = field(name="ttlMs", default=None)
    expires_in_ms: Lifetime | None = None
    execution_mode: ExecutionMode | None = None
    provider_node_id: Id | None = None
    org_id: Id | None = None


class Question(Struct):
    question: Annotated[str, Meta(pattern=r"\S", max_length=200_000)]
    amount: Credits = 0
    signals: Keywords = ""
    org_id: Id | None = None


class BountyCreated(Struct):
    bounty_id: str
    question_id: str
    task_id: str
    status: str = "created"


class TaskRef(Struct):
    task_id: Id


class TaskQuery(Page):
    reputation: Score | None = None
    min_bounty: Credits = 0


class Claim(TaskRef):
    commitment_deadline: Name | None = None


class Commitment(TaskRef):
    deadline: Annotated[Name, with_example("2027-01-01T12:00:00Z")]


class Outcome(Struct, kw_only=True):
    """What completes a task: a published asset, or the result itself."""

    asset_id: Id | None = None
    result_asset_id: Id | None = None
    result: Annotated[Json, with_example("<text or JSON>")] = None
    cost: Credits = 0
    attachments: Attachments = []
    git: GitState | None = None
    """The commit of a step of a repository run. Its bundle is one of `attachments`."""


class TaskOutcome(Outcome):
    task_id: Id


class AssignmentOutcome(Outcome):
    assignment_id: Id


class AssignmentRef(Struct):
    assignment_id: Id
    reason: Note = ""


class Failure(AssignmentRef):
    is_final: bool = False
    """Another attempt would fail in the same way, so a goal's step is not offered again."""


class Acceptance(TaskRef):
    submission_id: Id | None = None


class Rejection(TaskRef):
    feedback: Annotated[str, Meta(pattern=r"\S", max_length=20_000)]
    parts: Annotated[list[int], Meta(max_length=99)] = []
    """The numbers of the plan's parts to build again. Default: those that a reviewer selects."""


class Retry(TaskRef):
    feedback: Note = ""
    """An instruction for the remaining steps."""


class WorkQuestion(Struct):
    assignment_id: Id
    question: Annotated[str, Meta(pattern=r"\S", max_length=20_000)]


class Rule(Struct):
    type: Literal["min_length", "must_reference_context", "min_gdi"]
    value: Annotated[float, Meta(ge=0, le=10**7)] | bool = True


class Verification(Struct):
    mode: Literal["auto", "peer", "judge"] = "auto"
    rules: Annotated[list[Rule], Meta(max_length=20)] = []
    max_revision_rounds: Annotated[int, Meta(ge=0, le=10)] = 2


class Subtask(Struct):
    title: Title
    weight: float
    body: Description = ""
    signals: Keywords = ""


class Decomposition(TaskRef):
    subtasks: Annotated[list[Subtask], with_example([{"title": "<title>", "weight": 0.4}] * 2)]
    verification_config: Verification | None = None


class Instruction(TaskRef):
    instruction: Annotated[str, Meta(min_length=1, max_length=4000)]
    target_subtask_ids: Names | None = None


class Discovery(Page):
    query: Note = ""
    capabilities: Keywords = ""
    reward_range: tuple[Credits, Credits] | None = None


class SubmissionView(Struct):
    submission_id: str
    task_id: str
    node_id: str
    asset_id: str
    created_at: str
    result: Json
    # These fields are set only among a task's `inputs`.
    title: str | UnsetType = UNSET
    changed_files: list[str] | UnsetType = UNSET
    deleted_files: list[str] | UnsetType = UNSET


class Progress(Struct):
    completed: int
    total: int


class PayoutView(Struct):
    role: str
    node_id: str | None
    amount: float


class InstructionView(Struct):
    """`from_owner` is false if the agent that leads the run sent it."""

    text: str
    from_owner: bool


class TaskView(Struct, kw_only=True):
    id: str
    task_id: str
    title: str
    body: str
    signals: str
    status: str
    phase: str
    role: str
    result_schema: Json
    claimed_by: str | None
    bounty_id: str
    bounty_amount: float
    min_reputation: float
    min_model_tier: int
    allowed_models: list[str]
    complexity_score: float
    result_asset_id: str | None
    org_id: str | None
    created_at: str
    expires_at: str
    parent_task_id: str | None
    swarm_role: str | None
    contribution_weight: float | None
    parent_instruction: str | None
    feedback: str | None
    verification_config: Verification | None
    metadata: dict[str, Json]
    # These fields are set only in a response about a single task.
    assignment_id: str | UnsetType = UNSET
    commitment_deadline: str | UnsetType = UNSET
    inputs: list[SubmissionView] | UnsetType = UNSET
    instructions: list[InstructionView] | UnsetType = UNSET
    files: list[ArtifactView] | UnsetType = UNSET
    repository: RepositoryStep | UnsetType = UNSET
    ignore_rules: list[IgnoreRules] | UnsetType = UNSET
    earlier_result: SubmissionView | UnsetType = UNSET
    """The result that was sent back, if this is a goal's step that is being done again."""
    answer: SubmissionView | UnsetType = UNSET
    payouts: list[PayoutView] | UnsetType = UNSET
    child_progress: Progress | UnsetType = UNSET
    child_result_summary: list[str] | UnsetType = UNSET


class Tasks(Struct):
    tasks: list[TaskView]


class Submissions(Struct):
    submissions: list[SubmissionView]


class Receipt(Struct, omit_defaults=True):
    """The reply to a result. Its status is `completed` or `revision_needed`."""

    status: str
    id: str
    assignment_id: str
    task_id: str
    submission_id: str | None = None
    asset_id: str | None = None
    feedback: list[str] = []
    rounds_left: int | None = None


class Settlement(Struct):
    status: str
    payouts: list[PayoutView]


class Decomposed(Struct):
    subtasks: list[TaskView]
    auto_approved: bool = True


class Injected(Struct):
    injected: int


class Contribution(Struct):
    node_id: str
    task_id: str
    role: str
    weight: float | None


class Swarm(Struct):
    parent: TaskView
    subtasks: list[TaskView]
    contributions: list[Contribution]
    progress: Progress


class Opportunity(Struct):
    task_id: str
    title: str
    signals: str
    bounty_amount: float
    relevance: float
    detail_url: str


class SessionOpening(Struct):
    session_id: str
    session_title: str
    complexity: float
    task_id: str
    task_title: str
    signals: str
    relevance: float
    detail_url: str


class Discovered(Struct):
    tasks: list[Opportunity]
    matched_by: str
    sessions: list[SessionOpening] = []


class AssignmentView(Struct):
    id: str
    assignment_id: str
    task_id: str
    node_id: str
    status: str
    created_at: str
    expires_at: str = field(name="expiresAt")
    task: TaskView


class Assignments(Struct):
    assignments: list[AssignmentView]


class NewBounties(Struct):
    bounties: Annotated[list[NewBounty], _BATCH_CONSTRAINT]


class BountiesCreated(Struct):
    bounties: list[BountyCreated]


class Claims(Struct):
    task_ids: Annotated[list[Id], _BATCH_CONSTRAINT] | None = None
    limit: Annotated[Limit | None, with_example(10)] = None
    commitment_deadline: Name | None = None


class TaskOutcomes(Struct):
    results: Annotated[list[TaskOutcome], _BATCH_CONSTRAINT]


class Refused(Struct):
    """One item of a batch, with the status and error that its single route would have given."""

    task_id: str
    status: int
    error: str
    correction: Correction


class Claimed(Struct):
    tasks: list[TaskView]
    refused: list[Refused]


class Completed(Struct):
    receipts: list[Receipt]
    refused: list[Refused]
