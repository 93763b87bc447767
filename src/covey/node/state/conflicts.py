"""An in-memory log of recent writes that overwrote another agent's value."""

import random
import uuid
from collections.abc import Container

import msgspec

from covey.node.state.journal import Journal, JournalEntry
from covey.node.state.replica import Change, Clock
from covey.protocol.ops import Actor, SetEntry

MAX_ITEMS = 50
MAX_ITEMS_PER_NODE = 10


class Overwrite(msgspec.Struct, frozen=True):
    """A write by `winner` that replaced the value written by `previous`."""

    id: str
    key: str
    previous: Actor
    winner: Actor
    winning_text: bytes | None
    at: int


class ConflictLog:
    """Retains the last MAX_ITEMS overwrites, at most MAX_ITEMS_PER_NODE from each node."""

    def __init__(self, journal: Journal, node_id: str, now: Clock, rng: random.Random) -> None:
        self.items: list[Overwrite] = []
        self._journal = journal
        self._node_id = node_id
        self._now = now
        self._rng = rng

    def record_change(self, change: Change, winning_text: bytes | None) -> None:
        op, previous_op = change.op, change.previous
        if previous_op is None or previous_op.actor == op.actor:
            return
        are_set_ops = isinstance(op.entry, SetEntry) and isinstance(previous_op.entry, SetEntry)
        overwrites_peer_value = change.source is None and previous_op.actor.node != self._node_id
        # A local write over a peer's value is logged at that peer.
        if are_set_ops or overwrites_peer_value:
            return
        node_items = [item for item in self.items if item.winner.node == op.actor.node]
        if len(node_items) >= MAX_ITEMS_PER_NODE:
            self.items.remove(node_items[0])
        item_id = str(uuid.UUID(int=self._rng.getrandbits(128), version=4))
        item = Overwrite(item_id, op.key, previous_op.actor, op.actor, winning_text, self._now())
        self.items = [*self.items[1 - MAX_ITEMS :], item]
        self._journal.append_entry(
            JournalEntry("concurrent", op.actor, keys=(op.key,), other=previous_op.actor), is_event=False
        )

    def clear_keys(self, keys: Container[str]) -> None:
        self.items = [item for item in self.items if item.key not in keys]

    def erase_values(self, key: str) -> None:
        self.items = [
            msgspec.structs.replace(item, winning_text=None) if item.key == key else item
            for item in self.items
        ]
