"""The mode interface: a pure function from a state and an event to the next state and a list of effects.

A mode identifies its tasks by keys that it chooses. The root task, which the user sees, has the key
`ROOT_KEY`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal

from msgspec import Struct

from covey.hub.db.tables import RunTerms
from covey.hub.events import RunEvent
from covey.hubclient.events import OfferEventType
from covey.hubclient.memory import Learnt
from covey.hubclient.runs import PlanPart, Round
from covey.hubclient.tasks import Verification
from covey.protocol.delivery import GitState

ROOT_KEY = "root"
BLIND_PHASE = "diverging"
"""The phase in which participants cannot read each other's results."""
CONFIRMING_PHASE = "confirming"
"""The phase in which a plan waits for its owner."""


def make_task_id(run_id: str, key: str) -> str:
    """Return the id of the task with `key`. It embeds `run_id`, so the run can be locked before any read."""
    return run_id if key == ROOT_KEY else f"{run_id}-{key}"


class Goal(Struct, frozen=True):
    """The read-only view of a run that its mode receives."""

    task_id: str
    title: str
    description: str
    signals: list[str]
    complexity: float
    terms: RunTerms
    now: int
    model_cents: int = 0


class WorkResult(Struct, frozen=True):
    """A reference to one node's submitted result."""

    node_id: str
    submission_id: str
    asset_id: str
    took_ms: int
    git: GitState | None = None
    """Its commit, in a repository run."""


# Events.


class Started(Struct, frozen=True):
    """The run has started."""


class Completed(Struct, frozen=True):
    """The task with `key` has a valid result."""

    key: str
    work: list[WorkResult]
    """One item, unless the task is shared."""
    result: Any
    """The first item's content, which fits the task's result schema."""


class Failed(Struct, frozen=True):
    """The task with `key` has exhausted its failovers."""

    key: str
    reason: str = ""


class TimerFired(Struct, frozen=True):
    """The timer that a `SetTimer` effect created has expired."""

    name: str


class SentBack(Struct, frozen=True):
    """The owner rejected the answer."""

    feedback: str
    part_numbers: list[int] = []
    """The parts of the plan that the owner named. If there are none, the mode decides."""


class Command(Struct, frozen=True):
    """A request from one of the mode's own routes. The mode may reject it by raising an API error."""

    node_id: str | None
    request: Struct


ModeEvent = Started | Completed | Failed | TimerFired | SentBack | Command


# Effects.


class Offer(Struct, frozen=True, kw_only=True):
    """Open a task, or reopen it if `key` exists. A field that is None keeps its value, or defaults to the
    goal's.
    """

    key: str
    role: str | None = None
    title: str | None = None
    brief: str | None = None
    """The task's description. Fields are copied to the task by name, so this has its column's name."""
    signals: list[str] | None = None
    weight: float | None = None
    """The advertised fraction of the bounty. Only an Answer's shares are paid."""
    result_schema: dict[str, Any] | None = None
    verification: Verification | None = None
    inputs: list[str] | None = None
    """Submissions that the task's assignee, and no other worker, can read."""
    feedback: str | None = None
    announcement: OfferEventType | None = None
    """The event type with which the task is announced."""
    reserved_for: str | None = None
    """The id of the only node that can see and claim the task."""
    excluded: list[str] | None = None
    shared: bool | None = None
    """Whether several nodes may work on it at once. It completes when all of them have ended."""
    crew: int | None = None
    """The number of workers that a shared task is pushed to."""
    gate: float = 0
    """The minimum reputation when the hub enforces gates."""
    context: str | None = None
    """Text appended to the description, for the assignee only."""
    depends_on: list[str] | None = None
    """The keys of its dependencies. Used only to display the task graph."""
    thinking: bool | None = None
    """Whether to assign it to the hub's LLM, if one is configured."""
    housekeeping: bool | None = None
    """Whether it has lower priority than all other tasks."""
    panel: str | None = None
    """A group name. A node may claim only one task of each group."""
    # The next three fields apply only to this offer, and only for `hub_patience_seconds`.
    preferred: str | None = None
    best_fit: bool = False
    """Prefer the node that best completes the run's team."""
    avoided: list[str] = []


class Draft(Struct, frozen=True):
    """Create a task that cannot be claimed yet, or update an existing one."""

    task: Offer


class SetPhase(Struct, frozen=True):
    """Change the run's phase."""

    name: str


class PostMessage(Struct, frozen=True):
    """Post a result to the run's dialog."""

    work: WorkResult
    type: str
    content: Any
    round: int
    reference_id: str | None = None


class Close(Struct, frozen=True):
    """End a run that has no bounty and gives no answer."""

    learnt: Learnt = Learnt()


class Unreserve(Struct, frozen=True):
    """Open a reserved task to all nodes."""

    key: str


class Delegate(Struct, frozen=True):
    """Make the root task wait for its children, and complete its active assignments."""


class Withdraw(Struct, frozen=True):
    """Cancel the task with `key` if it is unfinished."""

    key: str


class AdoptFiles(Struct, frozen=True):
    """Apply the file changes of the panel task `key`, which were kept apart, to the run's files."""

    key: str


class SetTimer(Struct, frozen=True):
    """Schedule a `TimerFired` event."""

    name: str
    after_ms: int


class Notify(Struct, frozen=True):
    """Send `event` to `node_ids` or, if that is None, to the run's stream."""

    event: RunEvent
    node_ids: Sequence[str] | None = None


class NotifyOwner(Struct, frozen=True):
    """Send `event` to the run's owner."""

    event: RunEvent


class Share(Struct, frozen=True):
    """One recipient's fraction of the bounty."""

    role: str
    node_id: str | None
    """None for the platform."""
    part: Fraction


class Answer(Struct, frozen=True):
    """The run's result and its payout shares. The unallocated remainder is refunded."""

    work: WorkResult
    shares: list[Share]
    needs_acceptance: bool = True
    review_score: float | None = None
    text: str | None = None
    """The answer text, if `work` contains other fields too."""
    learnt: Learnt = Learnt()


class Fail(Struct, frozen=True):
    """End the run as failed."""

    reason: str


Effect = (
    Offer
    | Draft
    | Unreserve
    | Delegate
    | Withdraw
    | AdoptFiles
    | SetPhase
    | PostMessage
    | SetTimer
    | Notify
    | NotifyOwner
    | Answer
    | Close
    | Fail
)


class ReviewScore(Struct, frozen=True):
    """A reviewer's score and feedback for one result."""

    score: float
    feedback: str
    rank: int | None = None


class ModeReport(Struct, frozen=True):
    """The fields that a mode's state contributes to the run view."""

    plan: list[PlanPart] = []
    iteration: int = 1
    scores: dict[str, ReviewScore] = {}
    unscored_keys: list[str] = []
    """The tasks whose latest result still awaits its review."""
    candidates: dict[str, WorkResult] = {}
    rounds: list[Round] = []
    independent: bool | None = None
    notes: list[str] = []
    review_failure: str | None = None
    """Why the work did not pass the review that the mode requires."""


class Panel(Struct, frozen=True):
    """How the hub selects the nodes that answer a goal independently, before the run starts."""

    get_size: Callable[[RunTerms, int | None], int]
    """Returns the number of nodes, given the run's terms and the request's `solvers`."""
    values_synergy: bool
    """Whether to prefer nodes that have worked well together."""
    accepts_solver_count: bool = False
    """Whether a request may set `solvers`."""


class Mode[State: Struct](Struct, frozen=True, kw_only=True):
    """A mode's state machine, and the capabilities that other packages read instead of comparing its name."""

    name: str
    """Stored in each run, and accepted as a request's `strategy`."""
    state: type[State]
    """Stored as JSON. Its defaults are the state before Started."""
    step: Callable[[Goal, State, ModeEvent], tuple[State, Sequence[Effect]]]
    commands: tuple[type[Struct], ...] = ()
    """The requests that `step` takes as a Command."""
    report: Callable[[State], ModeReport] = lambda state: ModeReport()

    # Selection.
    is_strategy: bool = True
    """Whether a bounty can select it. Only a strategy's outcomes and answers are stored in memory."""
    aliases: tuple[str, ...] = ()
    """Other values of `strategy` that select it."""
    accepts_plan: bool = False
    """Whether the owner can supply or confirm its subtasks."""
    panel: Panel | None = None

    # Collaboration.
    membership: Literal["none", "assignees", "open"] = "assignees"
    """Who forms the run's team. With "open", nodes are invited, join and leave, and one orchestrates."""
    id_field: Literal["session_id", "deliberation_id", "pipeline_id"] | None = None
    """An additional field that holds the run's id in team events."""
    has_rounds: bool = False
    """Whether a dialog message must belong to the current iteration."""
    publishes_answer: bool = False
    """Whether an accepted answer is published as an asset."""
    is_conversation: bool = False
    """Whether its tasks quote a private conversation, which only agents that its owner trusts may read."""

    # Payment and the hub's LLM.
    settles_on_completion: bool = False
    """Whether completing the root task pays all of its assignees in the same transaction."""
    min_llm_call_cents: int = 0
    """If positive, each LLM call is billed separately and costs at least this."""
    agent_fallback: Literal["always", "if_online", "never"] = "always"
    """When a task that the LLM failed is offered to agents. Otherwise the task fails."""

    # Display.
    label: str = ""
    is_listed: bool = True
    """Whether its runs appear in a user's lists of runs and activity."""
    step_labels: Mapping[str, str] = {}
    """A short title for each role whose task title only repeats the goal."""
    list_upcoming_roles: Callable[[str, Collection[str]], Sequence[str]] = lambda phase, roles: ()
    """Returns the roles of the tasks that it will create later, given the phase and each task's role."""
