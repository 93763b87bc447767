"""A node with no network and no agents, for reading and writing its store."""

import random

from covey.config.node_settings import NodeSettings
from covey.config.peers import SavedIdentity
from covey.node.node import Node
from covey.node.state.replica import Clock
from covey.node.storage.database import Store
from covey.protocol.identity import Identity


def create_offline_node(store: Store, saved_identity: SavedIdentity, now: Clock) -> Node:
    """Create a node over `store`. It requires a running event loop."""
    identity, rng = Identity(saved_identity.seed), random.Random()
    return Node(
        store, identity, saved_identity.label, NodeSettings(), now=now, rng=rng, is_running=lambda _: False
    )
