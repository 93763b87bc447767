"""The names under which the views show agents, machines and projects."""

from covey.git.checkout import ProjectId, is_same_project
from covey.node.node import Node
from covey.protocol.identity import derive_node_id, get_fingerprint
from covey.protocol.labels import format_unique_label, sanitize_label
from covey.protocol.ops import Actor


class Names:
    """A snapshot, for one listing."""

    def __init__(self, node: Node) -> None:
        self._node_id = node.id
        self.own_label = sanitize_label(node.peers.own_label)
        self._labels = {derive_node_id(key): peer.label for key, peer in node.peers.reachable.items()}
        clones = [(clone.project, clone.checkout.root) for clone in node.tasks.commits.clones.values()]
        self._checkouts = clones + node.tasks.projects.list_checkouts()
        self._project_keys: dict[ProjectId, str] = {(): ""}
        self.directories: dict[str, str] = {}
        """A local checkout for each project key that `get_project_key` has returned, if there is one."""

    def format_machine(self, node_id: str) -> str:
        label = self.own_label if node_id == self._node_id else self._labels.get(node_id)
        fingerprint, all_labels = get_fingerprint(node_id), [self.own_label, *self._labels.values()]
        return format_unique_label(label, fingerprint, all_labels) if label else fingerprint

    def format_actor(self, actor: Actor) -> str:
        if actor.node == self._node_id:
            return actor.seat or "this node"
        # A local agent has no prefix, so only a label that two peers share is ambiguous.
        label = self._labels.get(actor.node) or get_fingerprint(actor.node)
        machine = format_unique_label(label, get_fingerprint(actor.node), list(self._labels.values()))
        return f"{machine}/{actor.seat}" if actor.seat else machine

    def format_hub_name(self, actor: Actor) -> str:
        """Return what `format_hub_agent` returns for the steps of `actor`."""
        label = self._labels.get(actor.node)
        return f"{label}/{actor.seat}" if label else self.format_actor(actor)

    def format_hub_agent(self, hub_name: str, *, is_held_here: bool) -> str:
        """A seat's name on the hub is `machine/seat`, which is ambiguous if a peer has this node's label."""
        if not is_held_here and self.own_label in self._labels.values():
            return hub_name
        return hub_name.removeprefix(f"{self.own_label}/")

    def get_project_key(self, project: ProjectId) -> str:
        """Return a key that the clones of one repository share: the fingerprint of its root commit."""
        if project not in self._project_keys:
            known_project, directory = next(
                (pair for pair in self._checkouts if is_same_project(pair[0], project)), (project, None)
            )
            self._project_keys[project] = key = known_project[:2][-1]
            if directory:
                self.directories.setdefault(key, str(directory))
        return self._project_keys[project]
