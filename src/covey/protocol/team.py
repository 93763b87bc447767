"""Team membership: a function of a grow-only set of signed statements, independent of their arrival order.

Each statement names the admission *under* which its signer acts, so the statements form a tree whose root is
the founder's admission of itself. No rule reads a clock, because a removed node could set its own back:

- A removal ends every admission of its member, except later ones, which list it in `lifts`.
- It also voids every admission that its member signed, except earlier ones, which it lists in `keeps`.
- Nothing voids a removal. Two members that remove each other concurrently are both removed.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from covey.protocol.canonical_json import encode_canonical
from covey.protocol.identity import Identity, verify_signature

MAX_STATEMENTS = 1000

Key = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
StatementId = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
StatementIds = Annotated[tuple[StatementId, ...], Meta(max_length=MAX_STATEMENTS)]


class Statement(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A signed admission or removal of one member."""

    does: Literal["admit", "remove"]
    member: Key
    by: Key
    at: Annotated[int, Meta(ge=0, le=2**47)]
    """For display only. No membership rule reads it."""
    under: StatementId | None = None
    label: Annotated[str, Meta(max_length=64)] = ""
    lifts: StatementIds = ()
    keeps: StatementIds = ()
    sig: Annotated[str, Meta(max_length=88)] = ""

    @property
    def id(self) -> str:
        return hashlib.sha256(self._get_signing_payload()).hexdigest()[:32]

    def sign_with(self, identity: Identity) -> Statement:
        return msgspec.structs.replace(self, sig=identity.sign_message(self._get_signing_payload()))

    def is_authentic(self) -> bool:
        return verify_signature(self.by, self._get_signing_payload(), self.sig)

    def _get_signing_payload(self) -> bytes:
        return b"covey-team-v1\n" + encode_canonical(msgspec.structs.replace(self, sig=""))


class Membership:
    """The members of the team founded by the statement `team_id`, derived from authentic `statements`."""

    def __init__(self, team_id: str, statements: Mapping[str, Statement]) -> None:
        self._statements = statements
        rooted = _find_descendants(team_id, statements)
        self.removals: dict[str, dict[str, Statement]] = {}
        for statement_id, statement in rooted.items():
            if statement.does == "remove":
                self.removals.setdefault(statement.member, {})[statement_id] = statement
        self._valid_admissions: dict[str, Statement] = {}
        for statement_id, statement in rooted.items():
            if statement.does == "admit" and (
                statement_id == team_id or self._was_authorized(statement_id, statement)
            ):
                self._valid_admissions[statement_id] = statement
        self.members: dict[str, str] = {
            admission.member: statement_id
            for statement_id, admission in sorted(
                self._valid_admissions.items(), key=lambda pair: (pair[1].at, pair[0])
            )
            if self.removals.get(admission.member, {}).keys() <= set(admission.lifts)
        }
        """Each member's key, with the id of its latest admission in force."""
        self.removed = self.removals.keys() - self.members.keys()

    def get_admission(self, member: str) -> Statement:
        return self._statements[self.members[member]]

    def get_admissions_signed_by(self, key: str) -> tuple[str, ...]:
        return tuple(
            sorted(
                statement_id
                for statement_id, admission in self._valid_admissions.items()
                if admission.by == key
            )
        )

    def get_chain(self, statement_id: str | None) -> list[Statement]:
        """Return the statement `statement_id` and the admissions that lead from it to the founder."""
        chain = []
        while statement_id is not None and statement_id in self._statements:
            chain.append(self._statements[statement_id])
            statement_id = chain[-1].under
        return chain

    def _was_authorized(self, statement_id: str, admission: Statement) -> bool:
        signer_admission = self._valid_admissions.get(admission.under or "")
        return signer_admission is not None and all(
            removal_id in signer_admission.lifts or statement_id in removal.keeps
            for removal_id, removal in self.removals.get(admission.by, {}).items()
        )


def _find_descendants(team_id: str, statements: Mapping[str, Statement]) -> dict[str, Statement]:
    """Return the statements connected to the root through their signers' own admissions, parents first."""
    children = defaultdict(list)
    for statement_id, statement in statements.items():
        children[statement.under, statement.by].append(statement_id)
    statement_ids = [team_id] if team_id in statements else []
    for statement_id in statement_ids:
        if statements[statement_id].does == "admit":
            statement_ids += children[statement_id, statements[statement_id].member]
    return {statement_id: statements[statement_id] for statement_id in statement_ids}
