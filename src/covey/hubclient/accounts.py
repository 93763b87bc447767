"""Users, organisations and swarm policy."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from covey.hubclient.fields import Credits, Id, Lifetime, Name, Names, Score, Tier, with_example

Role = Literal["viewer", "member", "admin", "owner"]
OrgName = Annotated[str, Meta(pattern=r"\S", max_length=200)]


class Policy(Struct, rename="camel", frozen=True):
    auto_decompose: bool = True
    max_subtasks: Annotated[int, Meta(ge=2, le=10)] = 6
    quality_threshold: Score = 70
    max_iterations: Annotated[int, Meta(ge=1, le=20)] = 5
    max_failover_retries: Annotated[int, Meta(ge=0, le=20)] = 3
    credit_budget: Credits | None = None
    blocked_tools: Names = []
    min_model_tier: Tier = 0
    subtask_timeout_ms: Lifetime = 1_800_000


class Adoption(Struct):
    claim_code: Name


class MachineJoin(Struct):
    join_token: Annotated[Name, with_example("<join_token>")] = ""


class MachinePass(Struct):
    seat_token: str
    """What each of the machine's agents gives as its `join_token`."""


class Account(Struct):
    user_id: str
    name: str
    is_admin: bool
    credit_balance: float


class Accounts(Struct):
    users: list[Account]


class NewUser(Struct):
    name: Name
    is_admin: bool = False
    credits: Credits = 0


class UserCreated(Struct):
    user_id: str
    name: str
    token: str
    """Their bearer token, which also signs a browser in. It is shown once."""


class LedgerLine(Struct):
    amount: float
    reason: str
    task_id: str | None
    node_id: str | None
    created_at: str


class Ledger(Struct):
    entries: list[LedgerLine]


class NewOrg(Struct):
    name: OrgName


class OrgRef(Struct):
    org_id: Id


class OrgRename(OrgRef):
    name: OrgName


class OrgView(Struct):
    org_id: str
    name: str
    role: Role


class Orgs(Struct):
    orgs: list[OrgView]


class NewInvitation(OrgRef):
    user_id: Id
    role: Role = "member"


class Appointment(OrgRef):
    user_id: Id
    role: Role | None = None
    """Without it, the user is invited as a member, and must not be one already."""


class MemberRef(OrgRef):
    user_id: Id


class Member(Struct):
    user_id: str
    name: str
    role: Role


class Members(Struct):
    members: list[Member]
    invited: list[Member] = []
    """The users who have not yet accepted the role shown."""


class InvitationView(Struct):
    """An organisation's offer of a role."""

    org_id: str
    name: str
    role: Role
    invited_by: str
    """The name of the user who sent it."""


class Invitations(Struct):
    invitations: list[InvitationView]
