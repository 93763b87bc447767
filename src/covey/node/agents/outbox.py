"""Messages queued for peers. Each is retained until the peer acknowledges it, for at most 7 days."""

from collections.abc import Callable, Iterable
from typing import cast

from msgspec import UNSET

from covey.node.agents.inbox import Inbox
from covey.node.state.journal import USER_ROLE, JournalEntry
from covey.node.state.replica import Clock
from covey.node.storage.database import Store
from covey.protocol.canonical_json import parse_json_as, replace_surrogates
from covey.protocol.frames import Intent, MessageFrame
from covey.protocol.hlc import DAY_MS
from covey.protocol.identity import derive_node_id
from covey.protocol.ops import Actor

MESSAGE_TTL = 7 * DAY_MS


class Outbox:
    """A persistent queue with one row per message and recipient peer."""

    def __init__(self, store: Store, inbox: Inbox, own_key: str, now: Clock) -> None:
        self.on_queued: list[Callable[[str], None]] = []
        self._store = store
        self._inbox = inbox
        self._own_key = own_key
        self._now = now
        self._row_count = 0

    def load(self) -> None:
        self._row_count = self._store.read_value("SELECT count(*) FROM outbox")

    def count_pending(self) -> int:
        return int(self._store.read_value("SELECT count(DISTINCT seq) FROM outbox"))

    def has_capacity(self, limit: int) -> bool:
        return self._row_count < limit or self.count_pending() < limit

    def get_oldest_timestamp(self) -> int | None:
        timestamp = self._store.read_value("SELECT at FROM mail WHERE seq = (SELECT min(seq) FROM outbox)")
        return cast(int | None, timestamp)

    def count_dropped(self) -> int:
        return self._store.get_counter("messages_given_up")

    def enqueue_message(self, seq: int, peer_key: str, *, addressed: bool, to_seat: str = "") -> None:
        self._row_count += self._store.write(
            "INSERT INTO outbox VALUES (?, ?, ?, ?)", peer_key, seq, addressed, to_seat
        )
        for notify in self.on_queued:
            notify(peer_key)

    def get_next_message(self, peer_key: str, after_seq: int) -> tuple[int, MessageFrame] | None:
        # Fast path: this is called after every write to every peer.
        if not self._row_count:
            return None
        row = self._store.read(
            "SELECT seq, id, addressed, to_seat, body FROM outbox JOIN mail USING (seq) "
            "WHERE peer = ? AND outbox.seq > ? ORDER BY outbox.seq LIMIT 1",
            peer_key,
            after_seq,
        ).fetchone()
        if row is None:
            return None
        seq, message_id, addressed, to_seat, body = row
        return seq, build_message_frame(
            parse_json_as(body, JournalEntry), message_id, peer_key if addressed else "", to_seat
        )

    def remove_acknowledged(self, peer_key: str, message_ids: Iterable[str]) -> None:
        sql = "DELETE FROM outbox WHERE peer = ? AND seq = (SELECT seq FROM mail WHERE sender = ? AND id = ?)"
        for message_id in message_ids:
            self._row_count -= self._store.write_lazily(
                sql, peer_key, self._own_key, replace_surrogates(message_id)
            )

    def drop_expired_messages(self) -> None:
        self._drop_messages("at < ?", self._now() - MESSAGE_TTL, "it was not reachable for 7 days")

    def drop_peer_messages(self, peer_key: str) -> None:
        self._drop_messages("peer = ?", peer_key, "it is no longer a peer")

    def _drop_messages(self, condition: str, argument: object, reason: str) -> None:
        sql = f"SELECT peer, seq, body FROM outbox CROSS JOIN mail USING (seq) WHERE {condition}"
        for peer_key, seq, body in self._store.read(sql, argument).fetchall():
            self._row_count -= self._store.write(
                "DELETE FROM outbox WHERE peer = ? AND seq = ?", peer_key, seq
            )
            self._store.set_counter("messages_given_up", self.count_dropped() + 1)
            mail = parse_json_as(body, JournalEntry)
            peer_id = derive_node_id(peer_key)
            text = f"Your message to {peer_id} was not delivered, as {reason}: {mail.text[:200]}"
            notice = JournalEntry("message_expired", None, text=text, corr=mail.corr)
            self._inbox.send_notice(cast(Actor, mail.actor).seat, notice)


def build_message_frame(mail: JournalEntry, message_id: str, to_key: str, to_seat: str) -> MessageFrame:
    return MessageFrame(
        text=mail.text,
        id=message_id,
        to=to_key or UNSET,
        corr=mail.corr or UNSET,
        intent=cast(Intent, mail.intent) or UNSET,
        from_seat=cast(Actor, mail.actor).seat or UNSET,
        to_seat=to_seat or UNSET,
        from_user=mail.role == USER_ROLE or UNSET,
    )
