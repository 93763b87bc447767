"""Tables for users, organisations and nodes."""

from typing import Any

from msgspec import Struct

from covey.hub.db.repository import Repository
from covey.protocol.repository_runs import Clone

HUB_WIDE = ""
"""The `org_id` of something that belongs to no organisation."""
HUB_NODE_ID = "hub"
"""The `node_id` of work that the hub's own model does."""


class User(Struct):
    """An account that owns nodes and credits."""

    id: str
    name: str
    created_at: int
    is_admin: bool = False
    policy: dict[str, Any] = {}
    approval: str | None = None


class Token(Struct):
    """A credential of a user, stored by hash."""

    hash: str
    kind: str
    user_id: str
    expires_at: int | None = None
    uses_left: int | None = None


class Org(Struct):
    """An organisation and its policy overrides."""

    id: str
    name: str
    policy: dict[str, Any] = {}


class Membership(Struct):
    """A user's role in an organisation."""

    user_id: str
    org_id: str
    role: str
    created_at: int


class Invitation(Struct):
    """A role in an organisation that a user has been offered and has not yet accepted."""

    user_id: str
    org_id: str
    role: str
    invited_by: str
    created_at: int


class Node(Struct):
    """A registered agent, with its reputation, worker settings and event cursors."""

    id: str
    secret_hash: str
    created_at: int
    seen_at: int
    user_id: str | None = None
    claim_code: str | None = None
    name: str = ""
    model: str = ""
    tier: int = 0
    capabilities: list[str] = []
    webhook_url: str = ""
    reputation: float = 50
    asset_points: float = 0
    penalty_points: float = 0
    worker_enabled: bool = False
    # Disabled by its owner or the hub. Only its owner can enable it again.
    worker_barred: bool = False
    domains: list[str] = []
    max_load: int = 1
    daily_cap: int | None = None
    """The most cents that the node may spend in a UTC day, or None for no limit."""
    wants_tasks: bool = False
    task_filter: list[str] = []
    takes_work: bool = True
    heartbeat_cursor: int = 0
    poll_cursor: int = 0
    mailbox_cursor: int = 0
    clone: Clone = Clone()
    is_max_load_fixed: bool = False
    """Whether its owner has set `max_load`, which the node can then no longer change."""
    is_removed: bool = False
    """Whether its owner has removed it. The row stays, because runs and payments refer to it."""

    @property
    def is_listener(self) -> bool:
        """Whether the node is notified of new tasks rather than polling for them."""
        return self.worker_enabled or self.wants_tasks


class NodeChange(Struct):
    """The version at which a node last changed."""

    node_id: str
    number: int


users = Repository("users", User, indexes=["name"])
tokens = Repository("tokens", Token, "hash", ["user_id"])
orgs = Repository("orgs", Org)
memberships = Repository("memberships", Membership, "user_id org_id", ["org_id"])
invitations = Repository("invitations", Invitation, "user_id org_id", ["org_id"])
nodes = Repository("nodes", Node, indexes=["secret_hash", "claim_code", "user_id", "seen_at"])
node_changes = Repository("node_changes", NodeChange, "node_id", ["number"])
