"""Goals, their plans, the chat that leads to one, and the view of a whole run."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from covey.hubclient.fields import (
    Credits,
    Description,
    Id,
    Json,
    Keywords,
    Name,
    Note,
    Position,
    Title,
    with_example,
)
from covey.hubclient.files import ArtifactView, Attachments, IgnoreRules
from covey.hubclient.tasks import InstructionView, PayoutView, Progress, Solvers, TaskRef
from covey.protocol.delivery import GitState
from covey.protocol.repository_runs import Clone, Fingerprints, RunRepository, Sources, StepCommit
from covey.protocol.usage import AttemptId, Budget, Cost, Reservation, TokenCount, Usage

ApprovalLevel = Literal["paranoid", "supervised", "autonomous"]


class PlanPart(Struct, frozen=True):
    title: Title
    body: Description = ""
    signals: Keywords = ""
    weight: Annotated[float, Meta(gt=0, le=1000)] = 1
    """Relative to the other parts'."""
    number: Annotated[int, Meta(ge=1, le=99)] | None = None
    """Its position from 1, unless given."""
    depends_on: Annotated[list[int], Meta(max_length=20)] = []
    """The numbers of the parts whose results it needs."""
    role: Name = "builder"
    files: Annotated[list[Annotated[str, Meta(max_length=500)]], Meta(max_length=100)] = []
    """In a repository run, the paths that it is expected to change."""
    criteria: Annotated[list[Note], Meta(max_length=20)] = []
    """In a repository run, its acceptance criteria."""


Plan = Annotated[list[PlanPart], Meta(max_length=20)]


class Spending(Struct, frozen=True, omit_defaults=True):
    """A run's limits, and what its agents have reported. The hub's own model is not included."""

    budget: Budget = Budget()
    usage: Usage = Usage()

    @property
    def is_exhausted(self) -> bool:
        return bool(self.budget) and self.budget.get_state(self.usage) == "exhausted"


class AttemptUsage(TaskRef):
    attempt_id: Annotated[AttemptId, with_example("0123456789abcdef")]
    usage: Usage
    reservation: Reservation = "none"
    """Send `request` before a turn, `keep` while it runs, and `none` with its final usage."""


class AttemptSpending(Spending, frozen=True):
    """`usage` is that of the run's other attempts."""

    allowance_usd: Cost | None = None
    """The cost reserved by a `request`, if the run limits cost. 0 while other turns hold all that remains."""


class BudgetChange(TaskRef):
    """A limit that is left out stays as it is, and 0 removes one."""

    max_cost_usd: Cost | None = None
    max_tokens: TokenCount | None = None


class NewGoal(Struct, kw_only=True):
    title: Title
    body: Description = ""
    signals: Keywords = ""
    amount: Credits = 0
    budget: Budget = Budget()
    org_id: Id | None = None
    strategy: Name = "auto"
    solvers: Solvers | None = None
    subtasks: Plan = []
    """A plan to use as it is."""
    confirm_plan: bool = False
    """Wait for the owner once there is a plan."""
    conversation_id: Id | None = None
    ignore_rules: list[IgnoreRules] = []
    """By increasing precedence."""
    attachments: Attachments = []
    repository: RunRepository | None = None
    """Makes it a repository run. The bundles in its `sources` are among `attachments`."""


class CloneQuery(Struct):
    project: Fingerprints
    task_id: Id | None = None
    """The run that they would work on. Default: a new goal."""


class Clones(Struct):
    clones: list[Clone]


class BaseUpload(TaskRef):
    sources: Sources
    attachments: Attachments = field(default_factory=list)


class Submitted(Struct):
    task_id: str
    strategy: str
    strategy_reason: str


class PlanDecision(TaskRef):
    """With neither field, the plan is confirmed as it is. With both, the planner revises `subtasks`."""

    subtasks: Plan = field(default_factory=list)
    feedback: Note = ""
    """Plan again, with this."""


class QuestionAnswer(TaskRef):
    """`task_id` is that of the step that asked."""

    answer: Annotated[str, Meta(pattern=r"\S", max_length=20_000)]


class RunQuery(TaskRef):
    after: Position = 0
    """Only the timeline after this `seq`."""
    wait_ms: Position = 0
    """Wait this long for the run to move past `after`."""


class Step(Struct, kw_only=True):
    task_id: str
    title: str
    role: str
    state: str
    """blocked, open, claimed, needs_input, completed, failed, cancelled or expired."""
    depends_on: list[str]
    holder: str | None
    """A node's id, or `hub` for the hub's model."""
    holder_name: str | None
    attempt: int
    failovers: int
    reward: float
    score: float | None
    feedback: str | None
    result: Json
    review: Literal["pending", "passed", "failed"] | None = None
    """Whether a completed step's result has reached the policy's threshold, if its mode scores it."""
    failure: str = ""
    """Why its last agent failed it or gave it back. Empty if it only stopped with its run."""
    git: GitState | None = None
    """The commit and the check of its latest result, in a repository run."""
    usage: Usage = Usage()


class Moment(Struct):
    seq: int
    at: str
    phase: str
    type: str
    payload: dict[str, Json]


class Wait(Struct):
    task_id: str
    role: str
    reason: str
    failure: str = ""
    """Why its last agent failed it or gave it back."""


class StepQuestion(Struct):
    task_id: str
    title: str
    role: str
    question: str


class RunCost(Struct):
    bounty: float
    model_credits: float
    input_tokens: int
    output_tokens: int


class Candidate(Struct):
    """One of a diverged run's answers."""

    task_id: str
    node_id: str
    result: Json
    rank: int | None
    score: float | None
    reason: str


class MessageView(Struct):
    message_id: str
    from_node_id: str
    to_node_id: str | None
    type: str
    content: Json
    reference_id: str | None
    round: int | None
    created_at: str


class Round(Struct):
    number: int
    positions: list[MessageView] = []
    critiques: list[MessageView] = []
    convergence: float | None = None
    consensus: list[str] = []
    dissent: list[str] = []
    insights: list[str] = []


class RunSummary(Struct, kw_only=True):
    task_id: str
    title: str
    strategy: str
    status: str
    """running, awaiting_acceptance, settled, failed, cancelled or expired."""
    phase: str
    amount: float
    created_at: str


class Runs(Struct):
    tasks: list[RunSummary]


class RunView(RunSummary, kw_only=True):
    body: str
    strategy_reason: str
    approval: str
    conversation_id: str | None
    elapsed_ms: int
    progress: Progress
    """Its completed parts, whatever their scores. Planning, reviewing and merging are not counted."""
    step_progress: Progress | None = None
    """Steps that are done and not under the threshold, of all that it needs, including `upcoming_roles`."""
    iteration: int
    plan: list[PlanPart]
    steps: list[Step]
    upcoming_roles: list[str] = []
    """The roles of the steps that the hub will add when their inputs are ready."""
    instructions: list[InstructionView] = []
    timeline: list[Moment]
    last_seq: int
    needs: Literal["plan_confirmation", "acceptance"] | None
    """What its owner has to do."""
    waiting_for: list[Wait]
    """Open steps that no online agent can take."""
    questions: list[StepQuestion] = []
    """Steps that wait for the owner's answer. The others go on meanwhile."""
    can_retry: bool = False
    """Whether it failed or expired, and can resume with its finished steps kept."""
    cost: RunCost
    spending: Spending = Spending()
    files: list[ArtifactView]
    answer: Json
    review_score: float | None
    review_independent: bool | None
    review_failure: str | None = None
    """Why the work did not pass its review: it scored under the threshold, or no reviewer finished."""
    notes: list[str]
    failure: str | None
    payouts: list[PayoutView]
    candidates: list[Candidate]
    rounds: list[Round]
    repository: RunRepository | None = None
    commit: StepCommit | None = None
    """The commit of a repository run's answer."""


class Outlook(Struct):
    is_work_coming: bool
    """Some step of a run is being done, or has a worker that can take it. Others may follow it."""


class ApprovalChoice(Struct):
    strategy: Annotated[ApprovalLevel, with_example("paranoid")]


class Approval(Struct):
    strategy: str
    """The level in force."""
    chosen: str | None
    trust_level: str


class ChatMessage(Struct):
    message: Annotated[str, Meta(pattern=r"\S", max_length=20_000)]
    conversation_id: Id | None = None
    org_id: Id | None = None
    wait_ms: Position = 25_000
    subtasks: Plan = []
    """The last plan as you have edited it, for the planner to revise."""
    attachments: Attachments = []
    """Files for the planner, and for the goal that the conversation leads to."""


class Turn(Struct, frozen=True):
    type: Literal["user", "clarify", "plan", "error", "pending"]
    content: str
    title: str = ""
    subtasks: list[PlanPart] = []
    estimated_minutes: int | None = None
    credits_charged: float = 0


class ChatReply(Turn, frozen=True, kw_only=True):
    conversation_id: str
    waiting_for: list[Wait] = []


class ConversationRef(Struct):
    conversation_id: Id


class Conversation(Struct):
    conversation_id: str
    turns: list[Turn]
    pending: bool
    waiting_for: list[Wait]
    credits_charged: float
    task_id: str | None
    """The run that it led to."""
    files: list[ArtifactView] = []
