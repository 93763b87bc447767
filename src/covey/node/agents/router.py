"""Message routing: from local seats to seats and peers, and from peers to local seats."""

import random
import uuid

import msgspec

from covey.errors import CoveyError
from covey.node.agents.inbox import NEXT_ATTACHED_SEAT, Inbox
from covey.node.agents.outbox import Outbox, build_message_frame
from covey.node.agents.seats import SeatManager
from covey.node.limits import MAX_QUEUED_MESSAGES, PEER_LIMIT_FACTOR
from covey.node.peers import PeerRegistry
from covey.node.state.journal import USER_ROLE, JournalEntry
from covey.node.storage.quota import DiskQuota
from covey.protocol.canonical_json import encode_compact, get_wire_size, replace_surrogates
from covey.protocol.frames import MAX_FRAME_SIZE, Intent, MessageFrame, encode_frame
from covey.protocol.identity import Identity, derive_node_id
from covey.protocol.ops import Actor


class SendResult(msgspec.Struct, frozen=True):
    """The local seats and the peers to which a message was routed."""

    seats: list[str]
    peer_keys: list[str]
    corr: str
    question_is_known: bool = False
    answered_before_by: str | None = None


class MessageRouter:
    """Routes each message to local inboxes and to the outbox."""

    def __init__(
        self,
        inbox: Inbox,
        outbox: Outbox,
        seats: SeatManager,
        peers: PeerRegistry,
        quota: DiskQuota,
        identity: Identity,
        rng: random.Random,
    ) -> None:
        self._inbox = inbox
        self._outbox = outbox
        self._seats = seats
        self._peers = peers
        self._quota = quota
        self._identity = identity
        self._rng = rng

    def send_message(
        self, seat: str, text: str, recipient: Actor | None, *, is_user: bool = False
    ) -> SendResult:
        """Send `text` from `seat` to `recipient`, or broadcast it if `recipient` is None."""
        return self._route_message(seat, text, recipient, "tell", "", USER_ROLE * is_user)

    def send_question(self, seat: str, text: str, recipient: Actor) -> SendResult:
        return self._route_message(seat, text, recipient, "ask", self._generate_id()[:16])

    def send_reply(self, seat: str, text: str, recipient: Actor, corr: str) -> SendResult:
        question = self._inbox.find_question(corr, recipient.node)
        if question is None:
            return self._route_message(seat, text, recipient, "reply", corr)
        seq, question_entry, answered_by = question
        result = self._route_message(
            seat,
            text,
            recipient if recipient.seat or not question_entry.actor else question_entry.actor,
            "reply",
            corr,
        )
        self._inbox.close_question(seq, Actor(self._identity.node_id, seat))
        return msgspec.structs.replace(result, question_is_known=True, answered_before_by=answered_by)

    def receive_message(self, peer_key: str, frame: MessageFrame) -> bool:
        """Store a peer's message unless it is a duplicate. Return False if it must not be acknowledged."""
        if frame.to and frame.to != self._identity.public_key:
            return False
        message_id = replace_surrogates(frame.id) if frame.id else None
        if message_id and self._inbox.has_message(peer_key, message_id):
            return True
        if not self._quota.has_room_for(derive_node_id(peer_key)):
            return False
        to_seat, corr = frame.to_seat or "", frame.corr or ""
        if frame.intent == "reply" and (question := self._inbox.find_question(corr, self._identity.node_id)):
            to_seat = to_seat or (question[1].actor or Actor("")).seat
        role = USER_ROLE * (frame.from_user is True and self._peers.is_trusted(peer_key))
        seats = self._inbox.resolve_recipients(to_seat if to_seat in self._seats.known else "")
        seats += self._seats.list_supervised_seats() if role and not to_seat else []
        if any(self._inbox.count_unread(seat) >= MAX_QUEUED_MESSAGES * PEER_LIMIT_FACTOR for seat in seats):
            return False
        sender = Actor(derive_node_id(peer_key), frame.from_seat or "")
        mail = JournalEntry(
            "message",
            sender,
            text=frame.text,
            sender_key=peer_key,
            corr=corr,
            intent=frame.intent or "",
            role=role,
        )
        self._inbox.store_mail(mail, seats, message_id)
        self._quota.charge_node(sender.node, len(encode_compact(mail)))
        return True

    def _route_message(
        self, seat: str, text: str, recipient: Actor | None, intent: Intent, corr: str, role: str = ""
    ) -> SendResult:
        own_key, message_id = self._identity.public_key, self._generate_id()
        sender = Actor(self._identity.node_id, seat)
        mail = JournalEntry(
            "message", sender, text=text, sender_key=own_key, corr=corr, intent=intent, role=role
        )
        to_seat = recipient.seat if recipient else ""
        _check_frame_size(build_message_frame(mail, message_id, own_key, to_seat))
        seats, peer_keys = self._resolve_recipients(seat, recipient)
        if role and recipient in (None, Actor(self._identity.node_id)):
            seats += self._seats.list_supervised_seats()
        self._check_capacity(seats if recipient else [], peer_keys)
        seq = self._inbox.store_mail(mail, seats, message_id)
        for key in peer_keys:
            self._outbox.enqueue_message(seq, key, addressed=recipient is not None, to_seat=to_seat)
        return SendResult(seats, peer_keys, corr)

    def _resolve_recipients(self, seat: str, recipient: Actor | None) -> tuple[list[str], list[str]]:
        if recipient is None:
            seats, peer_keys = self._inbox.list_broadcast_seats(exclude=seat), list(self._peers.reachable)
            return (seats, peer_keys) if seats or peer_keys else ([NEXT_ATTACHED_SEAT], [])
        if recipient.node == self._identity.node_id:
            return self._inbox.resolve_recipients(recipient.seat, exclude=seat), []
        if key := self._peers.find_key(recipient.node):
            return [], [key]
        raise CoveyError(
            f"Node {recipient.node} is not paired with this one, and messages go only to direct peers.",
            code="peer_not_paired",
            hint="A user can pair the two with `covey pair`; until then use push_context or create_task.",
            details={"node_id": recipient.node},
        )

    def _check_capacity(self, seats: list[str], peer_keys: list[str]) -> None:
        if peer_keys and not self._outbox.has_capacity(MAX_QUEUED_MESSAGES):
            raise CoveyError(
                f"The outbox is full: {MAX_QUEUED_MESSAGES:,} messages wait for peers that are "
                "away. Nothing was sent.",
                code="limit_exceeded",
                hint="Bring those peers back, or remove them with `covey peers remove`.",
                details={"limit": MAX_QUEUED_MESSAGES},
            )
        if any(self._inbox.count_unread(seat) >= MAX_QUEUED_MESSAGES for seat in seats):
            raise CoveyError(
                f"That agent has {MAX_QUEUED_MESSAGES:,} unread messages.",
                code="limit_exceeded",
                hint="Wait until it reads some.",
                details={"limit": MAX_QUEUED_MESSAGES},
            )

    def _generate_id(self) -> str:
        return str(uuid.UUID(int=self._rng.getrandbits(128), version=4))


def _check_frame_size(frame: MessageFrame) -> None:
    frame.validate_fields()
    if (excess := get_wire_size(encode_frame(frame)) - MAX_FRAME_SIZE) > 0:
        raise CoveyError(
            f"The message is {excess:,} characters too long to send.",
            code="limit_exceeded",
            hint="Shorten it or split it.",
        )
