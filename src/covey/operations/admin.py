"""Operations that CLI commands send to a running node. They are never offered to agents."""

from covey.operations.base import Operation
from covey.operations.results import View

CLOSE_NOT_ACCEPTED = "not_accepted"
"""A `last_close` value: the peer is reachable but closes the connection."""
DUPLICATE_IDENTITY_HINT = (
    "Run `covey stop` for one of them. For a second node, use an empty state directory and `covey invite`."
)


class PeerStatus(View, kw_only=True):
    """The state of the connection to one peer."""

    pubkey: str
    label: str
    connected: bool
    paired: bool = True
    in_team: bool = False
    transport: str = ""
    runs: str = ""
    round_trip_ms: int = 0
    clock_ahead_ms: int = 0
    clock_problem: str = ""
    """The entry of `NodeStatus.problems` for this peer's clock, if it is too far off to confirm a lease."""
    last_close: str = ""
    left_out: int = 0
    """The number of entries that exceed a P2PA peer's quotas."""
    links: tuple[str, ...] = ()
    bytes_sent: int = 0
    bytes_received: int = 0
    ops_received: int = 0


class NodeStatus(View, kw_only=True):
    """The state of a running node and its peers."""

    pid: int
    version: str
    auth: str
    port: int | None
    """None while the node has no need to bind a port."""
    peers: list[PeerStatus]
    seats: list[str]
    keys: int
    open_tasks: int
    problems: tuple[str, ...] = ()


class GetStatus(Operation[NodeStatus]):
    """Report the state of the node and its connections."""

    operation_name = "status"


class ReplicaComparison(View, kw_only=True):
    """The result of comparing this node's replica with one peer's."""

    label: str
    differing_parts: list[str] | None
    """None if the peer sent no digests, or writes continued throughout the comparison."""


class CompareReplicas(Operation[list[ReplicaComparison]]):
    """Compare the replica with each connected Covey peer's, and request all ops from each that differs."""

    operation_name = "compare_replicas"


class ReloadAllowlist(Operation[NodeStatus]):
    """Reload the allowlist."""

    operation_name = "reload"


class StopNode(Operation[NodeStatus]):
    """Shut the node down."""

    operation_name = "stop"


class IssueInvite(Operation[str], kw_only=True):
    """Create a token that one node can redeem within `seconds`, and listen for that node."""

    operation_name = "issue_invite"

    seconds: int
    team: bool = False


class RevokeInvites(Operation[int]):
    """Revoke every open invite, and return their count."""

    operation_name = "revoke_invites"


class RedeemInvite(Operation[NodeStatus], kw_only=True):
    """Dial the node that issued `token`, and return once the two are connected."""

    operation_name = "redeem_invite"

    token: str
    seconds: int


class RemoveMember(Operation[NodeStatus], kw_only=True):
    """Remove the node `pubkey` from the team, for every member."""

    operation_name = "remove_member"

    pubkey: str


class LeaveTeam(Operation[bool]):
    """Remove this node from its team, and return whether any member was connected to receive the removal."""

    operation_name = "leave_team"
