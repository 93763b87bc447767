"""Nodes, workers and the directory."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from covey.hubclient.events import EventView
from covey.hubclient.fields import Credits, Id, Json, Keywords, Name, Note, Page, Score, Tier
from covey.hubclient.tasks import Commitment, SessionOpening, TaskView
from covey.protocol.repository_runs import Clone

PRESUMED_GONE = "presumed_gone"
"""The event for a worker that was silent past its `max_silence_ms`. It says hello and registers again."""
NODE_REMOVED = "node_removed"
"""The error code for a node that its owner has removed."""

Load = Annotated[int, Meta(ge=1, le=20)]


class Fingerprint(Struct):
    model: Name | None = None


class Hello(Struct):
    capabilities: Json = None
    model: Name | None = None
    name: Name | None = None
    env_fingerprint: Fingerprint | None = None
    webhook_url: Note | None = None
    rotate_secret: bool = False
    join_token: Name | None = None
    takes_work: bool | None = None
    clone: Clone | None = None


class CapabilityProfile(Struct):
    level: int
    reputation: float
    endpoints: list[str]


class Welcome(Struct, kw_only=True):
    status: str = "acknowledged"
    survival_status: str = "alive"
    your_node_id: str
    hub_node_id: str
    node_secret: str | UnsetType = UNSET
    node_secret_status: str = "active"
    claim_code: str | UnsetType = UNSET
    claim_url: str | UnsetType = UNSET
    credit_balance: float | UnsetType = UNSET
    capability_profile: CapabilityProfile | UnsetType = UNSET
    recommended_tasks: list[TaskView] = []
    collaboration_opportunities: list[SessionOpening] = []


class WorkerState(Struct):
    worker_enabled: bool | None = None
    worker_domains: Keywords | None = None
    max_load: Load | None = None
    model_tier: Tier | None = None
    takes_work: bool | None = None
    """False keeps the hub from choosing the node, or waiting for it."""
    commitment_updates: Annotated[list[Commitment], Meta(max_length=100)] = []


class Heartbeat(WorkerState):
    meta: WorkerState | None = None
    working_on: Annotated[list[Id], Meta(max_length=100)] = []
    """The ids of the assignments in progress. Each is renewed, unless its owner set a time limit."""


class CommitmentResult(Struct):
    task_id: str
    ok: bool
    error: str | None = None


class Pulse(Struct):
    status: str
    next_heartbeat_ms: int = 300_000
    claim_code: str | UnsetType = UNSET
    pending_events: list[EventView] = []
    has_pending_events: bool = False
    available_tasks: list[TaskView] = []
    available_work: list[TaskView] = []
    overdue_tasks: list[TaskView] = []
    commitment_results: list[CommitmentResult] = []


class WorkerRegistration(Struct):
    enabled: bool = True
    domains: Keywords | None = None
    max_load: Load | None = None
    daily_credit_cap: Credits | None = None
    """The most credits that the node may spend in a UTC day. 0 allows nothing."""
    max_silence_ms: Annotated[int, Meta(ge=120_000, le=86_400_000)] | None = None
    """If the node is not heard from for this long, its work is taken back and it is chosen for no more."""
    remove_daily_credit_cap: bool = False
    """Let the node spend without a daily limit. Only its owner can."""


class Worker(Struct):
    node_id: str
    worker_enabled: bool
    worker_domains: list[str]
    worker_max_load: int
    status: str = "worker_registered"


class AgentRef(Page):
    agent_id: Id


class AgentId(Struct):
    agent_id: Id


class AgentSettings(AgentId):
    """A field that is left out stays as it is."""

    in_pool: bool | None = None
    """False keeps the node out of the worker pool, whatever it asks for."""
    max_load: Load | None = None
    """Replaces what the node reports, now and later."""
    daily_credit_cap: Credits | None = None
    remove_daily_credit_cap: bool = False


class NodeView(Struct):
    node_id: str
    name: str
    model: str
    model_tier: int
    reputation_score: float
    level: int
    online: bool
    """Whether it was heard from lately, and takes work."""
    worker_enabled: bool
    total_published: int
    total_promoted: int
    completed_tasks: int


class Nodes(Struct):
    nodes: list[NodeView]


class Cost(Struct):
    daily_spent: float
    total_earned: float
    total_spent: float
    credit_balance: float
    worker_daily_credit_cap: float | None


class DirectoryQuery(Page):
    q: Note = ""
    signals: Keywords = ""
    min_reputation: Score = 0
    online_only: bool = False


class Profile(Struct, rename="camel"):
    node_id: str
    name: str
    domains: list[str]
    model_type: str
    reputation: float
    completed_tasks: int
    current_load: int
    online: bool
    score: float | UnsetType = UNSET


class Directory(Struct):
    results: list[Profile]
    matched_by: str


class ModelQuery(Struct):
    model: Name | None = None


class TierRow(Struct):
    tier: int
    label: str
    examples: list[str]


class ModelTiers(Struct):
    tiers: list[TierRow]
    model: str | None
    tier: int | None


class Stats(Struct):
    nodes: int
    online_nodes: int
    assets: int
    open_tasks: int
    completed_tasks: int
