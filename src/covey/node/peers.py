"""The nodes that may connect, and their labels."""

from collections.abc import Callable, Collection, Iterable

import msgspec

from covey.config.peers import Peer, format_timestamp
from covey.protocol.identity import derive_node_id, get_fingerprint
from covey.protocol.labels import sanitize_label
from covey.protocol.ops import Actor
from covey.protocol.team import Membership


class PeerRegistry:
    """Combines the allowlist, the team membership and open-mode guests."""

    def __init__(self, own_key: str, own_label: str, *, is_open: bool) -> None:
        self.own_id = derive_node_id(own_key)
        self.own_label = own_label
        self.is_open = is_open
        self.paired: dict[str, Peer] = {}
        """The allowlist and the team's other members, excluding nodes that the team has removed."""
        self.trusted = {own_key}
        """This node's key and the paired keys. Open-mode guests are not trusted."""
        self.teammates: dict[str, Peer] = {}
        self.removed_keys: Collection[str] = ()
        self.guests: dict[str, Peer] = {}
        """In open mode, the nodes that are connected without being paired."""
        self.on_removed: list[Callable[[str], None]] = []
        self.on_change: list[Callable[[], None]] = []
        self._own_key = own_key
        self._allowlist: dict[str, Peer] = {}

    @property
    def reachable(self) -> dict[str, Peer]:
        return self.guests | self.paired

    def set_paired(self, peers: Iterable[Peer]) -> None:
        self._allowlist = self._index_by_key(peers)
        self._recompute_peers()

    def set_team(self, team: Membership) -> None:
        """Apply the membership of `team`. It is ignored unless this node is a current member."""
        self.teammates, self.removed_keys = {}, ()
        if self._own_key in team.members:
            admissions = map(team.get_admission, team.members)
            self.teammates = self._index_by_key(
                Peer(a.member, a.label, format_timestamp(a.at), ()) for a in admissions
            )
            self.removed_keys = team.removed
        self._recompute_peers()

    def is_allowed(self, key: str) -> bool:
        return key in self.paired or (self.is_open and key != self._own_key and key not in self.removed_keys)

    def is_trusted(self, key: str) -> bool:
        return key in self.trusted

    def list_trusted_ids(self) -> list[str]:
        return list(map(derive_node_id, self.trusted))

    def find_key(self, node: str) -> str | None:
        return next((key for key in self.reachable if derive_node_id(key) == node), None)

    def describe_node(self, node: str) -> str:
        key = self.find_key(node)
        return (
            f"{get_fingerprint(node)} ({self.paired[key].label})"
            if key in self.paired
            else get_fingerprint(node)
        )

    def format_actor(self, actor: Actor) -> str:
        """Return an address of `actor` with its node's label if that is unique, and else its id."""
        labels = {derive_node_id(key): peer.label for key, peer in self.reachable.items()}
        labels[self.own_id] = self.own_label
        label = labels.get(actor.node, "")
        is_unique = label and [each.casefold() for each in labels.values()].count(label.casefold()) == 1
        return f"{label}/{actor.seat}".removesuffix("/") if is_unique else str(actor)

    def _index_by_key(self, peers: Iterable[Peer]) -> dict[str, Peer]:
        others = (peer for peer in peers if peer.pubkey != self._own_key)
        return {p.pubkey: msgspec.structs.replace(p, label=sanitize_label(p.label)) for p in others}

    def _recompute_peers(self) -> None:
        previous_keys = [*self.paired, *(key for key in self.guests if key in self.removed_keys)]
        candidates = self.teammates | self._allowlist
        self.paired = {key: peer for key, peer in candidates.items() if key not in self.removed_keys}
        self.trusted = {self._own_key, *self.paired}
        for key in previous_keys:
            if key not in self.paired:
                for notify in self.on_removed:
                    notify(key)
        for callback in self.on_change:
            callback()
