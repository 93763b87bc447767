"""What a user supervises: one list of work, what needs the user, and the agents. Not MCP tools.

The listings read the node's memory, so none waits for a hub. Each has a `version` for `WaitForChange`. Times
are Unix times in milliseconds. Titles, notes and questions are agents' text, and must be shown as text.
"""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from covey.operations.base import Operation
from covey.operations.results import Result, Tasks, View
from covey.protocol.delivery import MergeState
from covey.protocol.usage import Usage

WorkKind = Literal["task", "run", "step"]
"""A task of the backlog, a run on the hub, or a step of a run."""
WorkState = Literal[
    "needs_input", "failed", "stuck", "running", "ready", "waiting", "paused", "unmerged", "done", "cancelled"
]
"""`needs_input` and `stuck` last until a user acts, and `waiting` until other work or a delay ends.

A task that was replaced, as by a retry, is `cancelled` unless it was done.
"""
WORK_STATES: tuple[WorkState, ...] = get_args(WorkState)

AttentionKind = Literal[
    "permission", "question", "plan", "acceptance", "approval", "budget", "merge_failure", "failure", "stuck"
]
"""`plan` and `acceptance` are a run's plan and answer. `approval` is a commit that waits to be merged."""
ATTENTION_KINDS: tuple[AttentionKind, ...] = get_args(AttentionKind)

Action = Literal["answer", "permit", "decide", "approve", "retry", "raise_limit", "edit", "cancel", "dismiss"]
"""How an item is resolved, with its `task_id`:

- `answer`: `AnswerTask`. To a permission request, that is a denial with an instruction.
- `permit`: `DecidePermission`.
- `decide`: `DecideRun`.
- `approve`: `covey task approve`, which needs the task's clone.
- `retry`: `RetryTask`.
- `raise_limit` and `edit`: `UpdateTask`.
- `cancel`: `FailTask`, with the outcome `cancelled`.
- `dismiss`: `DismissFailure`.
"""
AgentState = Literal["waiting", "working", "idle", "offline"]
PageSize = Annotated[int, Meta(ge=0, le=1000)]


class HubState(View, kw_only=True):
    """Unless the joined hub is `connected`, its items are the last that it sent, or absent."""

    status: Literal["none", "connecting", "connected", "unreachable"] = "none"
    error_message: str = ""
    url: str = ""


class Listing(Result, kw_only=True):
    version: str
    now: int
    hub: HubState


class WorkItem(View, kw_only=True):
    """`name` is `task_id`, shortened for a hub's task. Operations and commands accept either."""

    task_id: str
    name: str
    kind: WorkKind = "task"
    title: str
    state: WorkState
    note: str = ""
    """Its progress, what it waits for, or why it failed."""
    project: str = ""
    """The `key` of a `ProjectSummary`."""
    priority: int = 5
    deps: list[str] = []
    blocked_by: list[str] = []
    replaced_by: list[str] = []
    run_id: str = ""
    """For a step, its run."""
    role: str = ""
    holder: str = ""
    """The `name` of the agent that has it, or that completed it."""
    failed_attempt_count: int = 0
    merge: MergeState | None = None
    no_change: bool = False
    usage: Usage | None = None
    created_at: int
    finished_at: int = 0
    merged_at: int = 0


class ProjectSummary(View, kw_only=True):
    """A repository. The `key` "" stands for the work that has none."""

    key: str
    name: str
    directory: str = ""
    """A checkout of it on this machine, if the node knows one."""
    counts: dict[WorkState, int]


class WorkList(Listing, kw_only=True):
    items: list[WorkItem]
    counts: dict[WorkState, int]
    """Of the selected project, for every state."""
    projects: list[ProjectSummary]


class AttentionItem(View, kw_only=True):
    """Something that waits for a user. `key` is the same on every node, and differs for a new occurrence."""

    key: str
    kind: AttentionKind
    task_id: str
    name: str
    work_kind: WorkKind = "task"
    title: str
    text: str
    """The question, tool call, plan, answer, paths or error."""
    since: int
    actions: list[Action]
    """The usual one first. There is none for a prompt in an interactive client, and `task_id` may be ""."""
    command: str = ""
    """The command line for the first action."""
    project: str = ""
    agent: str = ""
    """The `name` of the agent that waits, if one does."""
    minimum_limit: float = 0
    """For `budget`, the least limit with which the work continues, in the unit of the option in `command`."""
    plan_details: str = ""
    """For `plan`, `text` with each part's description, dependencies, files and criteria."""


class AttentionList(Listing, kw_only=True):
    items: list[AttentionItem]
    total: int


class AgentSummary(View, kw_only=True):
    """`name` is the seat on this machine, and otherwise `machine/seat`."""

    name: str
    address: str = ""
    """Empty for an agent that is known only from the hub."""
    machine: str
    role: str = ""
    capabilities: list[str] = []
    model: str = ""
    state: AgentState
    waiting_for: str = ""
    """A phrase that follows "waiting for". Empty if the agent announced that it is blocked: see `note`."""
    waiting_since: int = 0
    holds: list[str] = []
    """The `name` of each task, and any other lease, that it holds."""
    task_title: str = ""
    """Of the first of `holds`."""
    note: str = ""
    unread_count: int = 0


class MachineSummary(View, kw_only=True):
    name: str
    node_id: str = ""
    is_local: bool = False
    link: Literal["local", "connected", "disconnected", "indirect", "hub"]
    """An `indirect` machine is reached through other peers, and a `hub` one is known only from the hub."""
    transport: str = ""
    round_trip_ms: int = 0
    counts: dict[AgentState, int]


class TeamList(Listing, kw_only=True):
    agents: list[AgentSummary]
    machines: list[MachineSummary]


class CurrentVersion(Result, kw_only=True):
    version: str


class ListWork(Operation[WorkList], kw_only=True):
    """List the open work and that of the last week, in the order of `WORK_STATES`.

    Within a state, open work is ordered by priority and then age, and finished work latest first.
    """

    operation_name = "list_work"
    repeatable = True
    project: str | None = None
    states: list[WorkState] | None = None
    kinds: list[WorkKind] | None = None
    task_ids: list[str] | None = None
    """Only these, by id or name. Naming a run also selects its steps."""
    query: str = ""
    """Only items that have each of these words in their name or title, in any case. Counts ignore it."""
    limit: PageSize = 100
    cursor: str | None = None


class ListAttention(Operation[AttentionList], kw_only=True):
    """List what needs a user, from every machine, in the order of `ATTENTION_KINDS` and then oldest first."""

    operation_name = "list_attention"
    repeatable = True
    task_id: str | None = None
    limit: PageSize = 100
    cursor: str | None = None


class ListTeam(Operation[TeamList], kw_only=True):
    """List the agents, waiting ones first, and their machines."""

    operation_name = "list_team"
    repeatable = True


class WaitForChange(Operation[CurrentVersion], kw_only=True):
    """Return once the listings may differ from those of `version`, or after `timeout_seconds`."""

    operation_name = "wait_for_change"
    repeatable = True
    version: str = ""
    timeout_seconds: Annotated[float, Meta(ge=0, le=120)] = 60


class DecideRun(Operation[Result], kw_only=True):
    """Confirm the plan or accept the answer that a run waits with. With `feedback`, send that back instead.

    With `key`, fail with the code `attention_changed` unless that is still the run's attention item.
    """

    operation_name = "decide_run"
    task_id: str
    feedback: Annotated[str, Meta(max_length=2000)] = ""
    key: str = ""


class DismissFailure(Operation[Result], kw_only=True):
    """Remove the failure of a task or a run from what needs a user, on every node."""

    operation_name = "dismiss_failure"
    repeatable = True
    task_id: str


class GetWorkDetails(Operation[Tasks], kw_only=True):
    """Return one task, run or step in full, by its id or name. For a hub's task, this calls the hub."""

    operation_name = "get_work_details"
    repeatable = True
    task_id: Annotated[str, Meta(min_length=1)]
