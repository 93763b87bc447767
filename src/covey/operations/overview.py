"""The operation behind `covey top`. Its result is bounded, however large the backlog is."""

from typing import Annotated, Literal

from msgspec import Meta, field

from covey.operations.admin import NodeStatus
from covey.operations.base import Operation
from covey.operations.results import View
from covey.operations.work import AttentionItem, HubState

TaskState = Literal["running", "ready", "waiting", "stuck"]


class AgentRow(View, kw_only=True):
    """One agent in the overview."""

    name: str
    role: str = ""
    model: str = ""
    status: str
    waiting_for: str = ""
    holds: list[str]
    note: str = ""
    unread: int = 0


class TaskRow(View, kw_only=True):
    """One open task, run or step in the overview's dependency tree."""

    id: str
    title: str
    state: TaskState
    remark: str = ""
    """The task's holder, its assignee, or the reason that it cannot start."""
    depth: int = 0
    """The task depends on the nearest preceding row whose `depth` is one less."""
    also_after: list[str]
    hidden_dependents: int = 0


class LeaseRow(View, kw_only=True):
    """One lease or file reservation in the overview."""

    what: str
    holder: str
    remaining_ms: int
    is_files: bool = False


class FeedRow(View, kw_only=True):
    """One recent event in the overview."""

    at: int
    who: str
    verb: str
    what: str
    is_error: bool = field(default=False, name="isTrouble")


class TeamView(View, kw_only=True):
    """A snapshot of the team's agents, tasks, leases and recent events."""

    label: str
    now: int
    status: NodeStatus
    hub: HubState = field(default_factory=HubState)
    steering: str = ""
    steering_is_trusted: bool = False
    attention: list[AttentionItem] = []
    attention_count: int = 0
    counts: dict[str, int]
    """Tasks in each open state, and those done, failed or cancelled in the last week."""
    agents: list[AgentRow]
    live_agents: int
    tasks: list[TaskRow]
    open_count: int = 0
    """The length of `tasks` if it were not limited."""
    leases: list[LeaseRow]
    lease_count: int = field(name="heldLeases")
    feed: list[FeedRow]


class GetOverview(Operation[TeamView], kw_only=True):
    """Return a summary of the team, with at most `rows` items in each list."""

    operation_name = "overview"

    rows: Annotated[int, Meta(ge=1, le=500)] = 40
    task_rows: Annotated[int, Meta(ge=1, le=500)] = 40
