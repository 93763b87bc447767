"""Messages and node notices for the local seats. They are stored apart from events, so events cannot evict
them.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import msgspec

from covey.node.agents.seats import SEAT_RETENTION, SeatManager
from covey.node.state.journal import Journal, JournalEntry
from covey.node.state.replica import Clock
from covey.node.storage.database import Store
from covey.protocol.canonical_json import encode_compact, parse_json_as, replace_surrogates
from covey.protocol.ops import Actor

NEXT_ATTACHED_SEAT = ""

NumberedEntry = tuple[int, JournalEntry]

_SET_READ_SQL = "UPDATE inbox SET read = ?1 WHERE seat = ?2 AND seq = ?3 AND read != ?1"
_SELECT_SEAT_MAIL_SQL = "SELECT mail.seq, body FROM inbox JOIN mail USING (seq) WHERE seat = ?"


class Inbox:
    """Stores mail and tracks which seats have read it."""

    def __init__(self, store: Store, journal: Journal, seats: SeatManager, node_id: str, now: Clock) -> None:
        self._store = store
        self._journal = journal
        self._seats = seats
        self._node_id = node_id
        self._now = now
        self._unread_counts: Counter[str] = Counter()
        self._uncommitted_reads: set[tuple[str, int]] = set()
        """Mail read since the last commit. A rollback must not make it unread again."""
        self._reads_rolled_back = False
        store.before_commit.append(self._reapply_reads)
        store.after_commit.append(self._uncommitted_reads.clear)
        seats.on_attach.append(self._deliver_pending_mail)

    def load(self) -> None:
        counts = self._store.read("SELECT seat, count(*) FROM inbox WHERE NOT read GROUP BY seat")
        self._unread_counts = Counter(dict(counts.fetchall()))
        unread_sql = "SELECT 1 FROM inbox WHERE seat = ? AND seq = ? AND NOT read"
        self._uncommitted_reads -= {
            mark for mark in self._uncommitted_reads if not self._store.read_value(unread_sql, *mark)
        }
        self._unread_counts.subtract(seat for seat, _ in self._uncommitted_reads)
        self._reads_rolled_back = bool(self._uncommitted_reads)

    def count_unread(self, seat: str) -> int:
        return self._unread_counts[seat]

    def list_broadcast_seats(self, exclude: str = "") -> list[str]:
        """Return the seats, other than `exclude`, that receive mail addressed to the node. Workers do not
        read mail.
        """
        return [
            name
            for name, attachment in self._seats.attached.items()
            if name != exclude and not attachment.is_worker
        ]

    def resolve_recipients(self, seat: str, exclude: str = "") -> list[str]:
        """Return the seats that receive mail for `seat`, or for the node if `seat` is empty."""
        return [seat] if seat else self.list_broadcast_seats(exclude) or [NEXT_ATTACHED_SEAT]

    def store_mail(self, mail: JournalEntry, seats: Iterable[str], message_id: str | None = None) -> int:
        """Store `mail` untruncated, add it to the inboxes of `seats` and return its sequence number."""
        seq, now = self._journal.append_entry(mail, is_event=False), self._now()
        question = replace_surrogates(mail.corr) if mail.intent == "ask" and mail.corr else None
        body = encode_compact(msgspec.structs.replace(mail, at=now))
        row = seq, now, mail.sender_key or None, message_id, question, body
        self._store.write("INSERT INTO mail VALUES (?, ?, ?, ?, ?, NULL, ?)", *row)
        for seat in seats:
            self._unread_counts[seat] += self._store.write("INSERT INTO inbox VALUES (?, ?, 0)", seat, seq)
            self._journal.schedule_notification()
        return seq

    def send_notice(self, seat: str, notice: JournalEntry) -> None:
        self.store_mail(notice, [seat])

    def has_message(self, sender_key: str, message_id: str) -> bool:
        return bool(
            self._store.read_value("SELECT 1 FROM mail WHERE sender = ? AND id = ?", sender_key, message_id)
        )

    def count_received_ids(self, own_key: str) -> int:
        return int(self._store.read_value("SELECT count(id) FROM mail WHERE sender != ?", own_key))

    def iter_unread(self, seat: str, skipped_seqs: Iterable[int] = ()) -> Iterator[NumberedEntry]:
        """Yield the unread mail of `seat`, oldest first, without loading that in `skipped_seqs`."""
        sql = (
            "SELECT seq, body FROM inbox INDEXED BY unread JOIN mail USING (seq) WHERE seat = ? AND NOT read "
            "AND +inbox.seq NOT IN (SELECT value FROM json_each(?)) ORDER BY inbox.seq"
        )
        rows = self._select_mail(sql, seat, encode_compact(list(skipped_seqs)).decode())
        return (mail for mail in rows if (seat, mail[0]) not in self._uncommitted_reads)

    def iter_after(self, seat: str, seq: int, *, newest_first: bool = False) -> Iterator[NumberedEntry]:
        order = "DESC" if newest_first else "ASC"
        return self._select_mail(
            f"{_SELECT_SEAT_MAIL_SQL} AND inbox.seq > ? ORDER BY inbox.seq {order}", seat, seq
        )

    def get_mail(self, seat: str, seq: int) -> JournalEntry | None:
        return next(
            (mail for _, mail in self._select_mail(f"{_SELECT_SEAT_MAIL_SQL} AND inbox.seq = ?", seat, seq)),
            None,
        )

    def filter_unread(self, seat: str, seqs: list[int]) -> list[int]:
        if not (seqs and self._unread_counts[seat]):
            return []
        sql = "SELECT seq FROM inbox WHERE seat = ? AND NOT read AND seq BETWEEN ? AND ?"
        return list({seq for (seq,) in self._store.read(sql, seat, min(seqs), max(seqs))}.intersection(seqs))

    def set_read(self, seat: str, seqs: Iterable[int], *, read: bool) -> None:
        self._reapply_reads()
        for seq in seqs:
            if self._store.write_lazily(_SET_READ_SQL, read, seat, seq):
                self._unread_counts[seat] += -1 if read else 1
                (self._uncommitted_reads.add if read else self._uncommitted_reads.discard)((seat, seq))

    def copy_pending_mail(self, seat: str) -> None:
        """Copy to `seat` the mail held for the next agent to attach, which will still receive it."""
        for seq in self._list_pending_seqs(seat):
            self._unread_counts[seat] += self._store.write_lazily(
                "INSERT OR IGNORE INTO inbox VALUES (?, ?, 0)", seat, seq
            )

    def list_open_questions(self, seat: str) -> list[NumberedEntry]:
        sql = (
            "SELECT mail.seq, body FROM mail INDEXED BY mail_by_question CROSS JOIN inbox USING (seq) "
            "WHERE question IS NOT NULL AND answered_by IS NULL AND seat = ? ORDER BY mail.seq DESC LIMIT 100"
        )
        return list(self._select_mail(sql, seat))

    def find_question(self, corr: str, sender_node: str) -> tuple[int, JournalEntry, str | None] | None:
        """Return the sequence number, entry and answerer of question `corr` from `sender_node`."""
        sql = "SELECT seq, body, answered_by FROM mail WHERE question = ? ORDER BY seq DESC"
        for seq, body, answered_by in self._store.read(sql, replace_surrogates(corr)).fetchall():
            question = parse_json_as(body, JournalEntry)
            if question.actor and question.actor.node == sender_node:
                return seq, question, answered_by
        return None

    def close_question(self, seq: int, answerer: Actor) -> None:
        """Record the first answer to question `seq`, and mark the question read for every seat."""
        sql = "UPDATE mail SET answered_by = ? WHERE seq = ? AND answered_by IS NULL"
        self._store.write(sql, str(answerer), seq)
        for seat in [name for name, count in self._unread_counts.items() if count]:
            self.set_read(seat, [seq], read=True)

    def prune_old_mail(self) -> None:
        """Delete old mail, unless it is unread by a known seat or queued for a peer."""
        cutoff = self._now() - SEAT_RETENTION
        old_mail_sql = "SELECT seq FROM mail WHERE at < ?"
        if not self._store.read_value(old_mail_sql, cutoff):
            return
        self._store.write_lazily(f"DELETE FROM inbox WHERE read AND seq IN ({old_mail_sql})", cutoff)
        referenced_sql = "SELECT seq FROM inbox UNION SELECT seq FROM outbox"
        self._store.write_lazily(f"DELETE FROM mail WHERE at < ? AND seq NOT IN ({referenced_sql})", cutoff)

    def _reapply_reads(self) -> None:
        if self._reads_rolled_back:
            self._reads_rolled_back = False
            for seat, seq in self._uncommitted_reads:
                self._store.write_lazily(_SET_READ_SQL, True, seat, seq)

    def _deliver_pending_mail(self, seat: str) -> None:
        if not self._seats.attached[seat].is_worker:
            pending_seqs = self._list_pending_seqs(seat)
            self.copy_pending_mail(seat)
            self.set_read(NEXT_ATTACHED_SEAT, pending_seqs, read=True)

    def _list_pending_seqs(self, seat: str) -> Collection[int]:
        if not self._unread_counts[NEXT_ATTACHED_SEAT]:
            return ()
        return [
            seq
            for seq, mail in self.iter_unread(NEXT_ATTACHED_SEAT)
            if mail.actor != Actor(self._node_id, seat)
        ]

    def _select_mail(self, sql: str, *arguments: object) -> Iterator[NumberedEntry]:
        return ((seq, parse_json_as(body, JournalEntry)) for seq, body in self._store.read(sql, *arguments))
