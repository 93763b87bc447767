"""Tables for runs, their tasks, and the assignments and results of those."""

from typing import Any

from msgspec import Struct

from covey.hub.db.repository import Repository
from covey.hubclient.accounts import Policy
from covey.hubclient.files import IgnoreRules
from covey.hubclient.memory import Learnt
from covey.hubclient.runs import PlanPart, Spending
from covey.hubclient.tasks import Verification
from covey.protocol.repository_runs import RunRepository
from covey.protocol.usage import Usage

IS_CONFIRMING = "phase = 'confirming'"
"""The SQL condition for a run whose plan waits for its owner, or did when the run ended."""


class Payout(Struct):
    """One share of a run's bounty."""

    role: str
    node_id: str | None
    cents: int


class DeliberationRules(Struct, frozen=True):
    """The parameters of a deliberation."""

    seats: int = 3
    max_rounds: int = 3
    critiques: int = 1
    threshold: float = 0.7
    timeout_ms: int = 300_000


class RunTerms(Struct, frozen=True):
    """The parameters of a run, fixed at creation from the request and the hub's settings."""

    policy: Policy
    lifetime_ms: int
    assignment_ms: int
    min_reputation: float
    min_model_tier: int
    allowed_models: list[str]
    execution_mode: str | None
    provider_node_id: str | None
    fee_percent: int
    commission_percent: int
    priority_window_ms: int
    origin: str = "bounty"
    """bounty; goal; node, for a mode's own route; or hub, for chats and housekeeping."""
    approval: str = "paranoid"
    plan: list[PlanPart] = []
    planner: str | None = None
    confirm_plan: bool = False
    source_id: str | None = None
    """The conversation, task or asset that the run was created from."""
    ignore_rules: list[IgnoreRules] = []
    team: list[str] = []
    max_participants: int = 20
    deliberation: DeliberationRules = DeliberationRules()
    reason: str = ""
    """Why the run's mode was selected."""
    renewable: bool = False
    """Whether an assignee may renew its assignment: neither the request nor a policy set a time limit."""
    repository: RunRepository | None = None


class RunInstruction(Struct):
    """An instruction for `task_ids`, or if that is empty for all of a run's tasks, also later ones."""

    text: str
    from_owner: bool
    task_ids: list[str] = []


class Run(Struct):
    """One bounty from creation to payment. It shares its id with its root task, and its row lock guards all
    its tasks.
    """

    id: str
    mode: str
    user_id: str
    node_id: str | None
    org_id: str
    bounty: int
    terms: RunTerms
    created_at: int
    expires_at: int
    status: str = "running"
    state: Any = None
    answer_id: str | None = None
    review_score: float | None = None
    payouts: list[Payout] = []
    phase: str = "open"
    ended_at: int | None = None
    failure: str | None = None
    # The last answer that the owner rejected. `payouts` then belongs to that answer.
    sent_back_id: str | None = None
    learnt: Learnt = Learnt()
    recalled: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    model_cents: int = 0
    is_private: bool = False
    """Whether the run is hidden from users who are neither its owner nor in its organisation."""
    instructions: list[RunInstruction] = []
    spending: Spending = Spending()
    guidance: str = ""
    """What its owner agreed, edited and answered, as text for every later task."""
    interrupted: dict[str, str] = {}
    """If it can be retried: the state to which each unfinished task returns, by task key."""
    advances: list[Payout] = []
    """What it paid before it was retried. It is deducted from the later `payouts`."""
    retried_at: int | None = None


class Task(Struct):
    """One unit of work in a run."""

    id: str
    run_id: str
    org_id: str
    key: str
    role: str
    title: str
    brief: str
    signals: list[str]
    reward: int
    complexity: float
    min_reputation: float
    min_model_tier: int
    allowed_models: list[str]
    created_at: int
    expires_at: int
    state: str = "new"
    weight: float | None = None
    result_schema: Any = None
    verification: Verification | None = None
    inputs: list[str] = []
    announcement: str = "task_available"
    shared: bool = False
    crew: int = 1
    reserved_for: str | None = None
    excluded: list[str] = []
    standbys: list[str] = []
    failovers: int = 0
    attempt: int = 1
    claimed_by: str | None = None
    instruction: str | None = None
    feedback: str | None = None
    result_asset_id: str | None = None
    context: str = ""
    depends_on: list[str] = []
    thinking: bool = False
    housekeeping: bool = False
    preferred: str | None = None
    avoided: list[str] = []
    panel: str = ""
    model_failure: str = ""
    barred_user: str | None = None
    is_over_budget: bool = False
    """A copy of its run's `spending.is_exhausted`, so that listing tasks need not read their runs."""
    question: str = ""
    """What its last assignee asked the owner, until that is answered."""
    allowed_users: list[str] = []
    """If not empty, only the nodes of these users are eligible."""
    repository: RunRepository | None = None
    """If set, only the nodes whose clone has or can obtain its base are eligible."""
    failure: str = ""
    """Why its last assignee failed it or gave it back, since it was last offered."""


class Assignment(Struct):
    """A node's claim on a task."""

    id: str
    task_id: str
    run_id: str
    org_id: str
    node_id: str
    attempt: int
    state: str
    created_at: int
    expires_at: int
    deadline: int | None = None
    extensions: int = 0
    revisions: int = 0
    # The last submitted result, whether or not it passed verification.
    asset_id: str | None = None
    submission_id: str | None = None


class UsageReport(Struct):
    """The running totals of one attempt of a node at a task."""

    run_id: str
    task_id: str
    node_id: str
    attempt_id: str
    usage: Usage
    cost_ceiling_usd: float = 0
    """The attempt's cost at which its running turn has used its reservation. 0 if it has none."""


class RunDeletion(Struct):
    """Tells the machines of a user who owned a run, or worked on it, that its work is deleted."""

    user_id: str
    run_id: str
    created_at: int


class Submission(Struct):
    """A result submitted for a task."""

    id: str
    task_id: str
    run_id: str
    node_id: str
    asset_id: str
    created_at: int
    asset: dict[str, Any]


runs = Repository(
    "runs",
    Run,
    indexes=[
        "user_id created_at",
        "created_at",
        "status created_at",
        "mode status",
        "user_id mode status created_at",
        f"id WHERE {IS_CONFIRMING}",
    ],
)
tasks = Repository(
    "tasks",
    Task,
    indexes=[
        "run_id key",
        # A node skips the tasks of other nodes without reading their rows: SQLite with the last two columns
        # of the first index, and PostgreSQL with the second.
        "state created_at id reserved_for preferred",
        "reserved_for preferred WHERE state = 'open'",
        "state role created_at id WHERE role = 'contributor'",
        "run_id WHERE is_over_budget",
    ],
)
assignments = Repository(
    "assignments",
    Assignment,
    indexes=[
        "task_id",
        "run_id",
        "node_id state created_at",
        "node_id created_at",
        "node_id created_at id WHERE task_id != run_id",
    ],
)
submissions = Repository("submissions", Submission, indexes=["task_id", "asset_id"])
usage_reports = Repository("usage_reports", UsageReport, "run_id task_id node_id attempt_id")
run_deletions = Repository("run_deletions", RunDeletion, "user_id run_id")
