"""The results of operations. Fields at their default are omitted, to save the user tokens."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType, field

from covey.protocol.delivery import AwaitedCommit, GitState, MergeRecord, MergeState, Question
from covey.protocol.events import EntryKind
from covey.protocol.repository_runs import RepositoryStep
from covey.protocol.supervision import InstructionTiming, TaskInstruction
from covey.protocol.task_origin import TaskOrigin
from covey.protocol.usage import Budget, Usage

Arrival = (
    InstructionTiming
    | Literal["disconnected", "not_rerun", "next_task"]
    | Literal["now", "next_tool_call", "next_prompt", "after_user_input", "next_mail_check"]
)
"""When a worker's command receives an instruction, or else when an agent outside a worker reads mail."""


class View(msgspec.Struct, kw_only=True, omit_defaults=True, rename="camel"):
    pass


class Result(View, kw_only=True):
    cursor: str | None = None
    """The `cursor` argument for the next page, or None on the last page."""
    note: str = ""
    note_on_content: str = field(default="", name="note_on_content")
    unread: str = ""


class Written(Result, kw_only=True):
    keys: list[str]
    peers: int
    elements: int | None = None
    state_hash: str = ""


class Context(Result, kw_only=True):
    values: dict[str, Any]


class ConflictView(View, kw_only=True):
    id: str
    key: str
    previous_node: str
    previous_seat: str = ""
    peer_fingerprint: str
    seat: str = ""
    winning_value: Any = UNSET
    detected_at: str


class Conflicts(Result, kw_only=True):
    conflicts: list[ConflictView]


class LeaseView(View, kw_only=True):
    expires_at: str
    generation: int | None = None
    """Increases with each new holder. A hub's assignment has none."""
    confirmed: bool


class Claimed(Result, kw_only=True):
    task_id: str
    lease: LeaseView


class Released(Result, kw_only=True):
    released: list[str]


class ClaimView(View, kw_only=True):
    task_id: str
    holder: str
    seat: str = ""
    held: bool
    generation: int
    claimed_at: str
    expires_at: str
    remaining_ms: int
    released: bool = False
    note: str = ""
    held_by_you: bool


class ReservationView(View, kw_only=True):
    paths: list[str]
    holder: str
    seat: str = ""
    task_id: str = ""
    note: str = ""
    held_by_you: bool = False


class Claims(Result, kw_only=True):
    claims: list[ClaimView]
    files: list[ReservationView] = []


class Reserved(Result, kw_only=True):
    paths: list[str]
    confirmed: bool


class Handover(View, kw_only=True):
    """A task's outcome, as its dependents and its replacement receive it."""

    task_id: str = ""
    title: str = ""
    detail: str = ""
    result: Any = UNSET
    result_error: str = ""
    """Why `result` holds only the start of the stored result, when the caller asked for all of it."""
    more: str = ""
    last_error: str = ""
    completed_by: str = ""
    branch: str = ""
    commit: str = ""
    dirty: bool = False
    commit_missing: bool = False
    merge: MergeState | None = None
    merge_record: MergeRecord | None = None
    """Why the commit could not be merged. Only a fix task receives it."""
    changed_files: list[str] = []
    """This field and the next are set only for a hub's task, and name files in the receiver's `folder`."""
    deleted_files: list[str] = []


class AttemptView(View, kw_only=True):
    """One run of a task by a worker. `number` counts from 1, and includes those that used no attempt."""

    task_id: str
    number: int
    attempt_id: str
    started_at: str
    updated_at: str = ""
    """When its usage was last reported."""
    agent: str
    address: str
    """The worker's node and seat."""
    machine: str
    is_local: bool
    run_id: str = ""
    usage: Usage
    days: dict[str, Usage]


class TaskView(View, kw_only=True):
    # A listing builds thousands of views, and each list or dict default is an allocation. Prefer tuples.
    task_id: str
    title: str
    detail: str = ""
    status: Literal["open", "done", "failed", "cancelled"]
    priority: int = 5
    attempts: int = 0
    needs: list[str] = []
    deps: list[str] = []
    origin: TaskOrigin | None = None
    blocked_by: list[str] = []
    awaited_commits: tuple[AwaitedCommit, ...] = ()
    """The commits that the caller's clone must receive before the task is offered there."""
    files: list[str] = []
    assignee: str = ""
    paused: bool = False
    elsewhere: bool = False
    untrusted: dict[str, list[str]] = {}
    """Why workers here skip it: the tasks in its prompt that unpaired nodes signed, with those nodes' ids."""
    holder: str = ""
    seat: str = ""
    lease_expires_at: str = ""
    holder_role: str = ""
    holder_live: bool | None = None
    runnable: bool | None = None
    held_by_you: bool = False
    progress: str = ""
    progress_by: str = ""
    created_by: str = ""
    created_by_seat: str = ""
    created_at: str = ""
    result: Any = UNSET
    result_error: str = ""
    """Why `result` holds only the start of the stored result, when the caller asked for all of it."""
    more: str = ""
    last_error: str = ""
    completed_by: str = ""
    completed_at: str = ""
    branch: str = ""
    commit: str = ""
    dirty: bool = False
    commit_missing: bool = False
    check: Literal["passed", "failed"] | None = None
    """The result of the project's check on the task's latest commit."""
    merge: MergeState | None = None
    no_change: bool = False
    """It is done, and changed no file."""
    question: str = ""
    """The question that it waits for a user to answer."""
    is_over_budget: bool = False
    """Whether `question` is resolved by a higher limit, and not by an answer."""
    permission: str = ""
    """The tool call that `question` is about, if it waits for `covey task approve`."""
    answers: tuple[Question, ...] = ()
    instructions: tuple[TaskInstruction, ...] = ()
    revision: int = 1
    """1, plus the number of edits of its title or detail."""
    arrivals: dict[str, Arrival] = {}
    """In the result of an edit: when its holder receives that."""
    answered_revision: int | None = None
    """For a task that was edited and is done, the revision that its result answers."""
    retry_at: str = ""
    fixes: str = ""
    """For a fix task, the task whose commit could not be merged."""
    fixed_by: str = ""
    attempt: GitState | None = None
    """The commit, base and check of its latest attempt in a worker. Only in the full view."""
    merge_record: MergeRecord | None = None
    budget: Budget | None = None
    usage: Usage | None = None
    """The total of `attempt_history`. Only `covey task show` sets these two."""
    attempt_history: tuple[AttemptView, ...] = ()
    replaces: Handover | None = None
    replaced_by: list[str] = []
    late_results: list[Handover] = []
    cancelled_by: str = ""
    """Who cancelled it on one node, while it was completed on another."""
    stale_deps: tuple[str, ...] = ()
    """The dependencies whose result it started from, before an earlier completion replaced that result."""
    role: str = ""
    """This field and those below it are set only for a hub's task."""
    decision: Literal["plan", "acceptance"] | None = None
    """What a run waits for its owner to decide. `role` is "run" for a run."""
    plan: str = ""
    bounty: float = 0
    """The credits that a run pays when its answer is accepted."""
    result_schema: dict[str, Any] | None = None
    folder: str = ""
    attachments: list[str] = []


class Assignment(TaskView, kw_only=True):
    """A leased task, as `next_task` returns it."""

    dependencies: list[Handover] = []
    repository: RepositoryStep | None = None
    """For a step of a repository run, its commits. Their bundles are in `bundle_directory`."""
    bundle_directory: str = ""
    lease: LeaseView
    note: str = ""
    note_on_content: str = field(default="", name="note_on_content")
    unread: str = ""


class NextWork(Result, kw_only=True):
    task: Assignment | None = None
    open: int = 0
    withheld: dict[str, int] = {}
    """With no task: how many open ones are blocked, leased, paused and so on.

    While the node is catching up with a peer, the only key is `catching_up`, and its count is at least 1.
    """
    reason: str = ""
    """With no task: why there is none, without the advice that a model receives."""


class TaskChanged(Result, kw_only=True):
    task: TaskView
    unblocked: list[str] = []
    stranded: list[str] = []
    warnings: list[str] = []
    """Dependencies of the task that do not exist, or that failed or were cancelled."""


class Tasks(Result, kw_only=True):
    tasks: list[TaskView]
    counts: dict[str, int] = {}
    has_hub: bool = False
    """For a command: whether a hub is joined."""
    lacks_hub_tasks: bool = False
    """For a command: whether the hub failed to list its open tasks in time."""


class MessageSent(Result, kw_only=True):
    corr: str = ""
    delivered_now: int
    queued: int = 0
    arrivals: dict[str, Arrival] = {}
    """By address, when each agent among the recipients receives it, if that is known."""


class Event(View, kw_only=True):
    seq: int
    kind: EntryKind
    at: str
    peer: str | None
    sender: str = field(default="", name="from")
    address: str = ""
    """The address of the agent that caused the event."""
    task_id: str = ""
    holder: str = ""
    role: str = ""
    status: str = ""
    keys: list[str] = []
    more_keys: int = 0
    intent: str = ""
    corr: str = ""
    text: str = ""
    more: str = ""


class Events(Result, kw_only=True):
    events: list[Event]
    next_cursor: int | UnsetType = UNSET
    latest_seq: int | UnsetType = UNSET
    missed_events: int = 0


class OutboxReport(Result, kw_only=True):
    pending: int
    oldest_pending: str | None
    seen_ids: int
    dropped: int
    connected_peers: int


class AgentView(View, kw_only=True):
    address: str
    node_id: str
    role: str
    capabilities: list[str] = []
    status: str
    model: str = ""
    task: str = ""
    note: str = ""
    waiting_for: str = ""
    """Set only by `covey agents`."""
    at: str
    age_ms: int
    live: bool
    is_self: bool


class Agents(Result, kw_only=True):
    agents: list[AgentView]


class Briefing(Result, kw_only=True):
    address: str
    peers: int
    tasks: list[TaskView] = []
    questions: list[Event] = []
    finished: list[TaskView] = []
    stuck: dict[str, str] = {}
    steering: str = ""
    steering_by: str = ""


class PeerVersion(View, kw_only=True):
    node_id: str
    version: int


class ProtocolReport(View, kw_only=True):
    speaks: int
    oldest_supported: int
    peers: list[PeerVersion]


class Health(Result, kw_only=True):
    node_id: str
    address: str
    protocol: ProtocolReport
    state_hash: str
    keys: int
    connected_peers: int
    agents_known: int
    agents_live: int
    blocked_connections: int
    rejected_connections: int
    concurrent_updates: int
    claims_hash: str
    tasks_hash: str
    latest_event_seq: int
    outbox_pending: int
    claims_held_here: int
    claims_held_by_peers: int


class History(Result, kw_only=True):
    text: str
