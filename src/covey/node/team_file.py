"""team.json: this node's team. Like the identity and the allowlist, it outlives a wiped database."""

from typing import Literal

import msgspec

from covey.config.config_file import write_json_object
from covey.config.peers import read_identity, read_peers, read_state_file
from covey.config.state_directory import StateDirectory
from covey.node.peers import PeerRegistry
from covey.protocol.identity import Identity
from covey.protocol.team import Membership, Statement, StatementId

TEAM_FILE = "team.json"


class SavedTeam(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of team.json."""

    version: Literal[1] = 1
    id: StatementId | None = None
    statements: tuple[Statement, ...] = ()

    def build_membership(self) -> Membership:
        return Membership(self.id or "", {statement.id: statement for statement in self.statements})


def read_team(state_directory: StateDirectory) -> SavedTeam:
    return read_state_file(state_directory, TEAM_FILE, SavedTeam) or SavedTeam()


def write_team(state_directory: StateDirectory, team: SavedTeam) -> None:
    write_json_object(state_directory.get_path(TEAM_FILE), msgspec.to_builtins(team))


def read_all_peers(state_directory: StateDirectory) -> PeerRegistry:
    """Return the allowlist and the team combined, as a node that started now would load them."""
    saved = read_identity(state_directory)
    own_key = Identity(saved.seed).public_key if saved else ""
    peers = PeerRegistry(own_key, saved.label if saved else "", is_open=False)
    peers.set_paired(read_peers(state_directory))
    peers.set_team(read_team(state_directory).build_membership())
    return peers
