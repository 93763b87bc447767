"""A joined hub: four agent tools, followed by the operations of CLI commands."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from covey.operations.base import Operation
from covey.operations.results import Result, View
from covey.operations.table import Text

Mode = Literal["auto", "single", "pdri", "session", "pipeline", "diverge", "deliberation"]


class GoalReport(Result, kw_only=True):
    goal_id: str
    mode: str
    status: str
    phase: str = ""
    steps: tuple[str, ...] = ()
    waiting_for: tuple[str, ...] = ()
    question: str = ""
    files: tuple[str, ...] = ()
    answer: str = ""


class Memories(Result, kw_only=True):
    memories: list[str]


class SubmitGoal(Operation[GoalReport], kw_only=True):
    """Give the hub's swarm a goal to plan, build, review and merge. bounty: your user's credits to pay."""

    operation_name = "submit_goal"
    agent_redacted_fields = ("goal",)

    goal: Text
    mode: Mode = "auto"
    bounty: Annotated[float, Meta(ge=0, le=10**9)] = 0


class FollowGoal(Operation[GoalReport], kw_only=True):
    """A goal's steps and answer. wait_seconds (try 45): wait for the answer. Then accept it, which pays, or
    send it back with feedback. feedback also answers a question, or retries a failed goal."""

    operation_name = "follow_goal"
    agent_redacted_fields = ("feedback",)

    goal_id: Text
    wait_seconds: Annotated[int, Meta(ge=0, le=120)] = 0
    accept: bool = False
    feedback: str = ""
    cursor: str | None = None


class SearchMemory(Operation[Memories], kw_only=True):
    """Search the swarm's lessons and earlier results."""

    operation_name = "search_memory"

    repeatable = True
    query: Text


class TellTeam(Operation[Result], kw_only=True):
    """Message those in the team or session of a hub task or goal, or one of them (to: a hub node id).
    await_peer_event brings theirs."""

    operation_name = "tell_team"
    agent_redacted_fields = ("message",)

    task_id: Text
    message: Text
    to: str | None = None


TOOLS: tuple[type[Operation[Any]], ...] = (SubmitGoal, FollowGoal, SearchMemory, TellTeam)


class HubReport(View, kw_only=True):
    url: str = ""
    """The hub's URL on this machine. Empty if no hub is joined."""
    through: str = ""
    """The peer whose tunnel reaches the hub."""
    hosted: bool = False
    pid: int = 0
    """The process ID of the hosted hub."""
    shared: bool = False
    work: bool = False
    seats: dict[str, str] = field(default_factory=dict)
    """Each present seat's id on the hub."""
    undelivered: int = 0
    error_message: str = field(default="", name="trouble")


class JoinHub(Operation[HubReport], kw_only=True):
    """Join the hub at a URL or a peer or, with `host_on_port`, start one and join that."""

    operation_name = "join_hub"

    target: str = ""
    host_on_port: int | None = None
    token: str = ""
    work: bool = False


class LeaveHub(Operation[HubReport]):
    """Reports on the membership that was ended."""

    operation_name = "leave_hub"


class ShareHub(Operation[HubReport], kw_only=True):
    """Let paired nodes reach the hub on this machine, or stop that."""

    operation_name = "share_hub"

    shared: bool


class ShowHub(Operation[HubReport]):
    """How the membership is doing."""

    operation_name = "show_hub"
