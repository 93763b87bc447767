"""Resolution of an address string to an agent or a node."""

import difflib

from covey.errors import CoveyError
from covey.node.agents.registry import AgentRegistry
from covey.node.agents.seats import SeatManager
from covey.node.peers import PeerRegistry
from covey.protocol.identity import PUBLIC_KEY_PATTERN, derive_node_id, get_fingerprint
from covey.protocol.ops import Actor


class AddressResolver:
    """Resolves addresses against the local seats, the peers and the agent registry."""

    def __init__(
        self, peers: PeerRegistry, agent_registry: AgentRegistry, seats: SeatManager, own_id: str
    ) -> None:
        self._peers = peers
        self._agent_registry = agent_registry
        self._seats = seats
        self._own_id = own_id

    def resolve_address(self, address: str) -> Actor:
        """Return the actor that `address` identifies.

        `address` is `node/seat`, a node's id, key or label, or a seat name that is unique.
        """
        normalized_address = address.strip().lstrip("@").casefold()
        node_part, slash, seat = normalized_address.rpartition("/")
        matches = {Actor(node) for node in self._find_nodes(normalized_address)}
        if slash:
            matches |= {
                Actor(node, seat)
                for node in self._find_nodes(node_part)
                if seat in self._get_seat_names(node)
            }
        elif not any(normalized_address.startswith(match.node) for match in matches):
            matches |= {actor for actor in self._list_actors() if actor.seat == normalized_address != ""}
        if len(matches) == 1:
            return matches.pop()
        if matches:
            raise CoveyError(
                f'"{address}" could mean {" or ".join(map(str, sorted(matches)))}.',
                code="address_ambiguous",
                hint="Use one of those.",
                details={"matches": [str(match) for match in sorted(matches)]},
            )
        suggestion = self._suggest_address(seat)
        raise CoveyError(
            f'No agent or node is called "{address[:130]}".',
            code="agent_not_found",
            hint=f"Did you mean {suggestion}?" if suggestion else "list_agents shows the addresses.",
            details={"suggestion": suggestion},
        )

    def _find_nodes(self, name: str) -> set[str]:
        labels = {derive_node_id(key): peer.label for key, peer in self._peers.reachable.items()}
        labels[self._own_id] = self._peers.own_label
        requested_id = derive_node_id(name) if PUBLIC_KEY_PATTERN.fullmatch(name) else name
        nodes = labels.keys() | {agent.actor.node for agent in self._agent_registry.list_agents()}
        by_id = {node for node in nodes if requested_id in (node, get_fingerprint(node))}
        return by_id or {node for node, label in labels.items() if label.casefold() == name}

    def _get_seat_names(self, node: str) -> set[str]:
        if node == self._own_id:
            return set(self._seats.known)
        return {agent.actor.seat for agent in self._agent_registry.list_node_agents(node)}

    def _list_actors(self) -> list[Actor]:
        remote = [
            agent.actor for agent in self._agent_registry.list_agents() if agent.actor.node != self._own_id
        ]
        return [*(Actor(self._own_id, name) for name in self._seats.known), *remote]

    def _suggest_address(self, normalized_address: str) -> str:
        names = {actor.seat: str(actor) for actor in self._list_actors() if actor.seat}
        names |= {peer.label.casefold(): derive_node_id(key) for key, peer in self._peers.reachable.items()}
        close_matches = difflib.get_close_matches(normalized_address, names, n=1)
        return names[close_matches[0]] if close_matches else ""
