"""The node's sequenced log. Agents read it as events, and users as the audit trail."""

from collections.abc import Iterator

import msgspec

from covey.concurrency.notifier import Notifier
from covey.node.state.replica import Clock
from covey.node.storage.database import Store
from covey.protocol.canonical_json import encode_compact, parse_json_as
from covey.protocol.events import EntryKind
from covey.protocol.ops import Actor

MAX_RETAINED_ENTRIES = 20_000
MAX_TEXT_LENGTH = 4_000
MAX_KEYS = 50
USER_ROLE = "user"
"""The `role` of a message that a user of this node, or of a paired one, sent with `covey say`."""


class JournalEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """An event, a mail item or an audit record. `kind` determines which fields are set."""

    kind: EntryKind
    actor: Actor | None
    """The agent or node that caused the entry, or None if none did, as when a lease expires."""
    at: int = 0
    text: str = ""
    keys: tuple[str, ...] = ()
    more_keys: int = 0
    task_id: str = ""
    status: str = ""
    other: Actor | None = None
    """The holder of an expired lease, or the earlier writer of a key."""
    generation: int = 0
    expires: int = 0
    attempts: int = 0
    priority: int = 0
    needs: tuple[str, ...] = ()
    role: str = ""
    sender_key: str = ""
    corr: str = ""
    intent: str = ""


class Journal:
    """Appends and queries journal entries, and notifies waiters after each commit."""

    def __init__(self, store: Store, node_id: str, now: Clock) -> None:
        self.notifier = Notifier()
        """Notified when an event or mail has committed."""
        self.last_seq = 0
        self._store = store
        self._node_id = node_id
        self._now = now
        self._should_notify = False
        store.after_commit.append(self._notify_waiters)

    def load(self) -> None:
        self.last_seq = self._store.read_value("SELECT max(seq) FROM journal") or 0

    def append_entry(self, entry: JournalEntry, *, is_event: bool = True) -> int:
        """Append `entry`, truncating its text and keys, and return its sequence number.

        Agents receive it as an event only if `is_event` is true.
        """
        actor, keys = entry.actor, entry.keys
        stored_entry = msgspec.structs.replace(
            entry,
            at=self._now(),
            text=entry.text[:MAX_TEXT_LENGTH],
            keys=keys[:MAX_KEYS],
            more_keys=max(0, len(keys) - MAX_KEYS),
        )
        local_seat = actor.seat if actor and actor.node == self._node_id else ""
        row = self.last_seq + 1, is_event, local_seat, encode_compact(stored_entry)
        self._store.write("INSERT INTO journal VALUES (?, ?, ?, ?)", *row)
        self.last_seq += 1
        self._should_notify |= is_event
        return self.last_seq

    def schedule_notification(self) -> None:
        self._should_notify = True

    def iter_events(
        self, seat: str, after_seq: int, *, newest_first: bool = False
    ) -> Iterator[tuple[int, JournalEntry]]:
        """Yield the events after `after_seq` that `seat` did not cause."""
        order = "DESC" if newest_first else "ASC"
        sql = "SELECT seq, body FROM journal WHERE seq > ? AND is_event AND local_seat != ?"
        rows = self._store.read(f"{sql} ORDER BY seq {order}", after_seq, seat)
        return ((seq, parse_json_as(body, JournalEntry)) for seq, body in rows)

    def count_trimmed_after(self, seq: int) -> int:
        """Return how many entries after `seq` have been trimmed."""
        oldest: int = self._store.read_value("SELECT min(seq) FROM journal") or 1
        return max(0, oldest - 1 - seq)

    def trim_entries(self, last_archived_seq: int) -> None:
        last_trimmed_seq = min(last_archived_seq, self.last_seq - MAX_RETAINED_ENTRIES)
        if last_trimmed_seq > 0:
            self._store.write_lazily("DELETE FROM journal WHERE seq <= ?", last_trimmed_seq)

    def _notify_waiters(self) -> None:
        if self._should_notify:
            self._should_notify = False
            self.notifier.notify_all()


def read_entries_after(store: Store, seq: int, limit: int) -> list[tuple[int, JournalEntry]]:
    rows = store.read("SELECT seq, body FROM journal WHERE seq > ? LIMIT ?", seq, limit)
    return [(seq, parse_json_as(body, JournalEntry)) for seq, body in rows]
