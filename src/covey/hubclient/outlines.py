"""The outlines of an owner's runs, which a node mirrors for its views."""

from msgspec import Struct

from covey.hubclient.fields import Name, Position
from covey.hubclient.runs import RunSummary, Spending


class OutlineQuery(Struct):
    version: Name | None = None
    """That of an earlier reply."""
    wait_ms: Position = 0
    """Wait this long for the outlines to differ from `version`."""


class StepOutline(Struct, kw_only=True, omit_defaults=True):
    task_id: str
    title: str
    role: str
    state: str
    """As in a run's `steps`."""
    attempt: int
    created_at_ms: int
    depends_on: list[str] = []
    holder_name: str = ""
    question: str = ""
    asked_at_ms: int = 0
    stall_reason: str = ""
    """Why no online agent can take it."""


class RunOutline(RunSummary, kw_only=True, omit_defaults=True):
    """A run without its results, files and timeline. Its texts are truncated."""

    created_at_ms: int
    changed_at_ms: int
    """When it ended, or else the time of its latest event."""
    revision: str = ""
    """Identifies the plan, answer or failure that its owner has to decide on."""
    summary: str = ""
    """That plan, answer or failure."""
    review_failure: str = ""
    can_retry: bool = False
    spending: Spending = Spending()
    project: tuple[str, ...] = ()
    """The fingerprints of a repository run's repository."""
    steps: list[StepOutline] = []
    """Only while it is running or awaits acceptance."""
    plan_details: str = ""
    """A plan that waits, with each part's description, dependencies, files and criteria."""


class RunOutlines(Struct):
    version: str
    runs: list[RunOutline]
    next_poll_after_ms: int = 0
    deleted_run_ids: list[str] = []
    """The latest deleted runs that the user owned or worked on. Erase any local copy of their work."""


class RunDeletionRequest(Struct):
    task_id: Name
    """The run's id, or its short name `swarm-ID`."""


class RunDeleted(Struct):
    """The run's files are deleted. Its title, plan and results remain."""
