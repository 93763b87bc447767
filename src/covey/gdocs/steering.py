"""The users' directives to the team: the `steering` key, its provenance and change notifications.

Any P2PA agent can write that key, with any content. So a node that writes it for a user also signs an
attestation of that op's ID, which neither an agent's tools nor a P2PA node can do.
"""

import contextlib
from typing import Literal

import msgspec

from covey.concurrency.notifier import Notifier, compute_deadline
from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.state.document import STEERING_KEY
from covey.node.state.journal import JournalEntry
from covey.node.state.replica import Change, read_record
from covey.protocol.canonical_json import Json, parse_json, to_text
from covey.protocol.hlc import format_iso
from covey.protocol.ops import RECORD_PREFIX, Op

Origin = Literal["command", "document"]

MAX_CHARACTERS = 16_000

ATTESTATION_PREFIX = RECORD_PREFIX + "steering/"
_ORIGIN_PHRASES: dict[Origin, str] = {
    "command": "with `covey steer` on",
    "document": "in the Google Doc linked to",
}

DEBOUNCE_SECONDS = 10
"""A document's directives change with each poll while a user types. Only the final text is sent as a notice.
"""

_MAX_QUOTED_CHARACTERS = 1_000


class _Attestation(msgspec.Struct):
    op: str
    origin: Origin


class Steering(msgspec.Struct, frozen=True):
    """The current directives and their provenance."""

    value: Json
    text: str
    author: str
    """Completes "Steering, ..."."""
    origin: Origin | None
    """None if an agent may have written it."""
    is_trusted: bool
    """True if this node, or one paired with it, attests that a user set it."""


def set_steering(node: Node, text: str, origin: Origin, doc_revision: str = "") -> None:
    """Write `text` as the steering and attest that a user set it through `origin`."""
    if len(text) > MAX_CHARACTERS:
        raise CoveyError(
            f"The directives have {len(text):,} characters and the limit is {MAX_CHARACTERS:,}, "
            "so the agents still have the earlier ones. Shorten them."
        )
    value = {"text": text, "updatedAt": format_iso(node.now())} | (
        {"docRevision": doc_revision} if doc_revision else {}
    )
    node.state.document.put_values({STEERING_KEY: value}, seat="")
    if op := node.state.replica.get_cell(STEERING_KEY).newest:
        node.state.replica.put_record(ATTESTATION_PREFIX + node.id, _Attestation(op.id, origin))


def get_steering(node: Node) -> Steering | None:
    stored = node.state.document.get(STEERING_KEY)
    if stored is None or (op := node.state.replica.get_cell(STEERING_KEY).newest) is None:
        return None
    value, origin, author = parse_json(stored), _get_attested_origin(node, op), op.actor.node
    text = to_text(value.get("text", value) if isinstance(value, dict) else value)
    name = f"node {node.peers.describe_node(author)}"
    is_trusted = origin is not None and node.peers.is_trusted(op.entry.by or "")
    if origin is None:
        attribution = f"written on {name} by an unverified author, possibly an agent"
    elif author == node.id:
        attribution = f"set {_ORIGIN_PHRASES[origin]} this machine"
    elif is_trusted:
        attribution = f"set {_ORIGIN_PHRASES[origin]} {name}, by that node's word"
    else:
        attribution = (
            f"set {_ORIGIN_PHRASES[origin]} {name}, by the word of that node, "
            "which is not paired with this one"
        )
    return Steering(value, text, attribution, origin, is_trusted)


def is_being_typed(steering: Steering, now: int) -> bool:
    """Return whether a document changed `steering` within DEBOUNCE_SECONDS of `now`, in milliseconds."""
    updated_at = steering.value.get("updatedAt") if isinstance(steering.value, dict) else ""
    return steering.origin == "document" and str(updated_at) > format_iso(now - 1000 * DEBOUNCE_SECONDS)


def _get_attested_origin(node: Node, op: Op) -> Origin | None:
    cell = node.state.replica.get_cell(ATTESTATION_PREFIX + op.actor.node)
    record = read_record(cell, _Attestation)
    same_signer = cell.newest is not None and op.is_first_party and cell.newest.entry.by == op.entry.by
    return record.origin if record and same_signer and record.op == op.id else None


class SteeringNotifier:
    """Sends mail to this node's agents when a user changes the steering, so that hooks deliver it to busy
    agents.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._changed = Notifier()
        self._has_changed = False
        node.state.replica.watch_prefix(ATTESTATION_PREFIX, self._on_change)

    async def run(self) -> None:
        while True:
            if await self._changed.wait_until(lambda: self._has_changed, compute_deadline(3600)):
                while (steering := get_steering(self._node)) and steering.origin == "document":
                    if not await self._changed.wait(compute_deadline(DEBOUNCE_SECONDS)):
                        break
                self._has_changed = False
                # The disk may be full. The summary that agents get still includes the steering.
                with contextlib.suppress(CoveyError):
                    self._notify_agents()

    def _on_change(self, change: Change) -> None:
        self._has_changed = True
        self._changed.notify_all()

    def _notify_agents(self) -> None:
        steering, seats = get_steering(self._node), self._node.agents.inbox.list_broadcast_seats()
        if not (steering and steering.is_trusted and seats):
            return
        text = f"New steering, {steering.author}: {steering.text[:_MAX_QUOTED_CHARACTERS]}"
        if len(steering.text) > _MAX_QUOTED_CHARACTERS:
            text += "... (more: pull_context(key='steering'))"
        notice = JournalEntry("steering", None, text=text if steering.text else "The steering was withdrawn.")
        self._node.agents.inbox.store_mail(notice, seats)
