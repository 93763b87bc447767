"""This node's team membership. Statements are replicated as records, one per key, keyed by their content
hash.

A record is accepted only from a current member, and only if it holds the statement that its key names. So no
record can be overwritten, and once the members know of a removal they accept nothing that the removed node
signs.
"""

from collections.abc import Callable, Iterable

import msgspec

from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.state.replica import Change, read_record
from covey.node.team_file import SavedTeam
from covey.protocol.crdt.cell import build_cell
from covey.protocol.labels import sanitize_label
from covey.protocol.ops import RECORD_PREFIX, Op
from covey.protocol.team import MAX_STATEMENTS, Membership, Statement

TEAM_RECORD_PREFIX = f"{RECORD_PREFIX}team/"

# The other half is reserved for removals.
_MAX_STATEMENTS_FOR_ADMISSION = MAX_STATEMENTS // 2


class Team:
    """Signs, validates, saves and replicates the team's admission and removal statements."""

    def __init__(self, node: Node, saved: SavedTeam, save: Callable[[SavedTeam], None]) -> None:
        self.id = saved.id
        self.statements = {statement.id: statement for statement in saved.statements}
        self.membership = saved.build_membership()
        self._node = node
        self._own_key = node.identity.public_key
        self._save = save
        self._may_be_unpublished = True
        self._own_removal: Statement | None = None
        node.replication.validator.record_filters[TEAM_RECORD_PREFIX] = self._should_accept_op
        # A member that fills the disk must still be removable.
        node.replication.validator.quota_exempt_prefixes.append(TEAM_RECORD_PREFIX)
        node.state.replica.watch_prefix(TEAM_RECORD_PREFIX, self._on_record)
        node.store.after_rollback.append(self._mark_unpublished)
        node.replication.peer_manager.on_change.append(self._publish_all)
        node.peers.set_team(self.membership)
        if self.id:
            stored = (
                read_record(cell, Statement)
                for _, _, cell in node.state.replica.iter_cells(self._get_record_key(""))
            )
            self._add_statements(filter(None, stored))

    @property
    def is_member(self) -> bool:
        return self._own_key in self.membership.members

    @property
    def was_removed(self) -> bool:
        removals = self.membership.removals.get(self._own_key, {}).values()
        latest = max(removals, key=lambda removal: removal.at, default=None)
        return not self.is_member and latest is not None and latest.by != self._own_key

    def get_credentials(self) -> tuple[Statement, ...]:
        return tuple(self.membership.get_chain(self.membership.members.get(self._own_key)))

    def list_removal_ids(self) -> tuple[str, ...]:
        return tuple(
            statement_id for removals in self.membership.removals.values() for statement_id in removals
        )

    def get_removal_proof(self, removed_key: str) -> tuple[Statement, ...]:
        """Return the statements that prove to `removed_key` that it was removed."""
        chains = map(self.membership.get_chain, self.membership.removals[removed_key])
        return tuple(dict.fromkeys(statement for chain in chains for statement in chain))

    def create_team(self) -> None:
        """Create a team with this node as its only member."""
        key, label = self._own_key, self._node.peers.own_label
        founding = Statement(
            does="admit", member=key, by=key, at=self._node.now(), label=sanitize_label(label)
        )
        self.join_team(founding.id, [founding.sign_with(self._node.identity)])
        self._publish_statements(self.statements.values())

    def join_team(self, team_id: str, statements: Iterable[Statement]) -> None:
        known = self.statements if team_id == self.id else {}
        known = known | _filter_new_authentic(statements, known)
        if self._own_key not in Membership(team_id, known).members:
            raise CoveyError(
                "The other node answered, but did not admit this one to its team.", code="not_admitted"
            )
        self._set_team(team_id, known)

    def admit_member(self, key: str, label: str, lifts: Iterable[str]) -> None:
        """Admit the node `key`, unless the team removed it with a statement that is not in `lifts`."""
        removals = self.membership.removals.get(key, {})
        if key not in self.membership.members and removals.keys() <= set(lifts):
            self.check_capacity()
            draft = Statement(does="admit", member=key, by=self._own_key, at=self._node.now())
            draft = msgspec.structs.replace(draft, label=sanitize_label(label), lifts=tuple(removals))
            self._publish_statements(self._add_statements([self._sign_statement(draft)]))

    def remove_member(self, key: str) -> None:
        if key not in self._node.peers.teammates:
            raise CoveyError(
                "That node is not in this node's team.",
                code="not_a_member",
                hint="`covey peers` lists the members.",
            )
        self._publish_statements(self._add_statements([self._create_removal(key)]))

    async def leave_team(self) -> None:
        """Remove this node. The removal is replicated first, because applying it locally closes the
        connections.
        """
        if not self.is_member:
            raise CoveyError("This node is not in a team.", code="no_team")
        self._own_removal = self._create_removal(self._own_key)
        self._publish_statements([self._own_removal])
        await self._node.replication.peer_manager.run_barrier([TEAM_RECORD_PREFIX])
        self._add_statements([self._own_removal])

    def check_capacity(self) -> None:
        if len(self.statements) >= _MAX_STATEMENTS_FOR_ADMISSION:
            raise CoveyError(
                f"The team has had {_MAX_STATEMENTS_FOR_ADMISSION} admissions and removals, the limit.",
                code="limit_exceeded",
                hint="Start a new one with --space NAME.",
            )

    def accept_credentials(self, caller_key: str, credentials: Iterable[Statement]) -> None:
        """Accept `credentials` if they chain the admission of `caller_key` back to an authorized member."""
        if self.id and self.is_member and caller_key not in self.membership.members:
            presented = _filter_new_authentic((s for s in credentials if s.does == "admit"), self.statements)
            if (
                presented
                and caller_key in (extended := Membership(self.id, self.statements | presented)).members
            ):
                self._publish_statements(
                    self._add_statements(extended.get_chain(extended.members[caller_key]))
                )

    def receive_statements(self, peer_key: str, statements: Iterable[Statement]) -> None:
        if peer_key in self._node.peers.teammates:
            self._publish_statements(self._add_statements(statements))

    def _create_removal(self, key: str) -> Statement:
        now, keeps = self._node.now(), self.membership.get_admissions_signed_by(key)
        return self._sign_statement(
            Statement(does="remove", member=key, by=self._own_key, at=now, keeps=keeps)
        )

    def _sign_statement(self, draft: Statement) -> Statement:
        statement = msgspec.structs.replace(draft, under=self.membership.members[self._own_key])
        return statement.sign_with(self._node.identity)

    def _add_statements(self, statements: Iterable[Statement]) -> list[Statement]:
        new = _filter_new_authentic(statements, self.statements)
        if new and self.id:
            self._set_team(self.id, self.statements | new)
        return list(new.values())

    def _set_team(self, team_id: str, statements: dict[str, Statement]) -> None:
        self._save(SavedTeam(id=team_id, statements=tuple(statements.values())))
        self.id, self.statements, self.membership = team_id, statements, Membership(team_id, statements)
        self._node.peers.set_team(self.membership)

    def _should_accept_op(self, op: Op, peer_key: str) -> bool:
        statement = read_record(build_cell(op.key, [op]), Statement)
        return (
            peer_key in self._node.peers.teammates
            and statement is not None
            and op.key == self._get_record_key(statement.id)
            and self._has_capacity_for(statement)
            and statement.is_authentic()
        )

    def _has_capacity_for(self, statement: Statement) -> bool:
        """Return whether `statement` may be added. A removal may exceed the limit, so filling it protects no
        member.
        """
        if len(self.statements) < MAX_STATEMENTS or statement.id in self.statements:
            return True
        return statement.does == "remove" and (
            statement.member in self.membership.members
            and self.membership.members.get(statement.by) == statement.under is not None
        )

    def _on_record(self, change: Change) -> None:
        statement = read_record(change.cell, Statement)
        if (
            statement
            and statement != self._own_removal
            and change.op.key == self._get_record_key(statement.id)
        ):
            self._add_statements([statement])

    def _publish_statements(self, statements: Iterable[Statement]) -> None:
        replica = self._node.state.replica
        for statement in statements:
            if replica.get_cell(key := self._get_record_key(statement.id)).newest is None:
                replica.put_record(key, statement)

    def _mark_unpublished(self) -> None:
        self._may_be_unpublished = True

    def _publish_all(self) -> None:
        """Publish every statement. After a crash, a full disk or a wipe, team.json can be ahead of the
        replica.
        """
        if self._may_be_unpublished and self._node.replication.peer_manager.sessions:
            self._may_be_unpublished = False
            self._publish_statements(list(self.statements.values()))

    def _get_record_key(self, statement_id: str) -> str:
        return f"{TEAM_RECORD_PREFIX}{self.id}/{statement_id}"


def _filter_new_authentic(
    statements: Iterable[Statement], known: dict[str, Statement]
) -> dict[str, Statement]:
    by_id = {statement.id: statement for statement in statements}
    return {
        statement_id: s for statement_id, s in by_id.items() if statement_id not in known and s.is_authentic()
    }
