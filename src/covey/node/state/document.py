"""The shared document: plain values and sets under ordinary keys."""

import random
from collections.abc import Iterator, Mapping
from typing import cast

from msgspec import UNSET

from covey.errors import CoveyError
from covey.node.limits import MAX_KEYS
from covey.node.state.conflicts import ConflictLog
from covey.node.state.journal import Journal, JournalEntry
from covey.node.state.replica import Change, Replica
from covey.node.storage.database import Store, get_key_range
from covey.node.storage.scrubber import request_scrub
from covey.protocol.canonical_json import Json, encode_canonical
from covey.protocol.crdt.add_wins_set import MAX_ELEMENTS, AddWinsSet, create_tag
from covey.protocol.crdt.register import ValueCell
from covey.protocol.digests import compute_state_digest
from covey.protocol.ops import PRESENCE_PREFIX, RECORD_PREFIX, Actor, SetEntry
from covey.protocol.validation import MANAGED_PREFIXES, validate_key, validate_values

STEERING_KEY = "steering"


class Document:
    """A materialized view of the replica's values and sets, with validated local writes."""

    def __init__(
        self, store: Store, replica: Replica, journal: Journal, conflict_log: ConflictLog, rng: random.Random
    ) -> None:
        self.size = 0
        """The number of live keys, excluding presence records."""
        self._store = store
        self._replica = replica
        self._journal = journal
        self._conflict_log = conflict_log
        self._rng = rng
        self._pending_events: dict[Actor, dict[str, None]] = {}
        self._digest: str | None = None
        replica.watch_prefix("", self._on_change)
        store.before_commit.append(self._flush_events)

    def load(self) -> None:
        presence_count_sql = "SELECT count(*) FROM document WHERE key >= ? AND key < ?"
        self.size = self._store.read_value(
            f"SELECT count(*) - ({presence_count_sql}) FROM document", *get_key_range(PRESENCE_PREFIX)
        )
        self._pending_events.clear()
        self._digest = None

    def get(self, key: str) -> bytes | None:
        """Return the value of `key` as canonical JSON, or None if it is absent."""
        row = self._store.read("SELECT text FROM document WHERE key = ?", key).fetchone()
        return row and self._get_text(key, row[0])

    def has_plain_value(self, key: str) -> bool:
        """Return whether `key` holds a value that is not a set."""
        return key.isascii() and bool(self._store.read_value("SELECT text FROM document WHERE key = ?", key))

    def items(self, prefix: str = "", start: str = "") -> Iterator[tuple[str, bytes]]:
        low, high = get_key_range(prefix)
        rows = self._store.read("SELECT * FROM document WHERE key >= ? AND key < ?", max(low, start), high)
        return ((key, text or self._get_text(key, text)) for key, text in rows)

    def get_digest(self) -> str:
        """Return P2PA's digest, in which an element that two nodes added concurrently counts twice."""
        if self._digest is None:
            rows = self._store.read("SELECT * FROM document")
            self._digest = compute_state_digest(
                (key, text or cast(bytes, self._replica.get_value_cell(key).text)) for key, text in rows
            )
        return self._digest

    def put_values(self, values: Mapping[str, Json], seat: str) -> None:
        """Write all of `values` atomically on behalf of `seat`."""
        cells = {key: self._get_writable_cell(key, seat) for key in values}
        self._check_capacity(sum(not cell.is_live for cell in cells.values()))
        validate_values(list(values.values()))
        ops = [self._replica.create_value_op(key, value, seat, cells[key]) for key, value in values.items()]
        for op in ops:
            self._replica.merge_op(op, cells[op.key])

    def delete_key(self, key: str, seat: str) -> None:
        cell = self._get_writable_cell(key, seat)
        if not cell.is_live:
            raise build_missing_key_error(key)
        self._replica.merge_op(self._replica.create_value_op(key, UNSET, seat, cell), cell)

    def add_to_set(self, key: str, value: Json, seat: str) -> int:
        """Add `value` to the set at `key`, and return the set's size."""
        cell = self._get_writable_cell(key, seat)
        self._check_capacity(not cell.is_live)
        validate_values([value])
        # Re-adding replaces the old tag, so the element is not duplicated and survives a concurrent removal.
        existing_tags = _find_tags(cell, value)
        if cell.members and len(cell.members.elements) - len(existing_tags) >= MAX_ELEMENTS:
            raise CoveyError(
                f'"{key}" holds {MAX_ELEMENTS:,} elements, the limit.',
                code="limit_exceeded",
                hint="Remove some, or use another key.",
                details={"limit": MAX_ELEMENTS},
            )
        stamp = self._replica.create_stamp_after(cell)
        tag = create_tag(stamp, self._rng.getrandbits(20))
        return self._write_set_entry(
            key, cell, SetEntry(hlc=stamp, adds={tag: value}, removes=existing_tags), seat
        )

    def remove_from_set(self, key: str, value: Json, seat: str) -> int:
        """Remove `value` from the set at `key`, and return the set's size."""
        cell = self._get_writable_cell(key, seat)
        validate_values([value])
        if not cell.members:
            if not cell.is_live:
                raise build_missing_key_error(key)
            raise CoveyError(f'"{key}" is not a set.', code="not_a_set", details={"key": key})
        if not (existing_tags := _find_tags(cell, value)):
            raise CoveyError(
                f'"{key}" has no element equal to that value.',
                code="element_not_found",
                hint="pull_context shows its elements.",
                details={"key": key},
            )
        for tags in cell.members.plan_removal(existing_tags):
            entry = SetEntry(hlc=self._replica.create_stamp_after(cell), adds={}, removes=tags)
            element_count = self._write_set_entry(key, cell, entry, seat)
        return element_count

    def _write_set_entry(self, key: str, cell: ValueCell, entry: SetEntry, seat: str) -> int:
        self._replica.merge_op(self._replica.create_op(key, entry, seat), cell)
        return len(set(cell.members.elements.values())) if cell.members else 0

    def _get_writable_cell(self, key: str, seat: str) -> ValueCell:
        validate_key(key)
        # Every agent has a seat. The node writes on a user's behalf with an empty one.
        if seat and key == STEERING_KEY:
            raise CoveyError(
                f'"{STEERING_KEY}" holds the directives of users, so only `covey steer` and the linked '
                "Google Doc change it.",
                code="user_required",
                hint='To suggest a change, send a message or write a key such as "proposal/steering".',
            )
        if key.startswith(MANAGED_PREFIXES):
            raise CoveyError(
                f"Keys under {key.partition('/')[0]}/ are Covey's own.",
                code="key_reserved",
                hint="Choose another key, or use announce_self, claim_task or create_task.",
                details={"key": key},
            )
        return self._replica.get_value_cell(key)

    def _check_capacity(self, new_key_count: int) -> None:
        if new_key_count and self.size + new_key_count > MAX_KEYS:
            raise CoveyError(
                f"The document has {self.size:,} keys; the limit is {MAX_KEYS:,}.",
                code="limit_exceeded",
                hint="Delete some first.",
                details={"limit": MAX_KEYS},
            )

    def _get_text(self, key: str, stored: bytes | None) -> bytes:
        if stored:
            return stored
        members = cast(AddWinsSet, self._replica.get_value_cell(key).members)
        return b"[%b]" % b",".join(dict.fromkeys(members.get_values()))

    def _on_change(self, change: Change) -> None:
        key, cell = change.op.key, change.cell
        if not isinstance(cell, ValueCell) or key.startswith(RECORD_PREFIX):
            return
        self._digest = None
        text = None if cell.members else cell.text
        if text is None and not cell.members:
            size_delta = -self._store.write("DELETE FROM document WHERE key = ?", key)
        elif change.previous and self._store.write("UPDATE document SET text = ? WHERE key = ?", text, key):
            size_delta = 0
        else:
            size_delta = self._store.write("INSERT INTO document VALUES (?, ?)", key, text)
        if not key.startswith(PRESENCE_PREFIX):
            self.size += size_delta
            if change.outcome.status != "ignored":
                self._pending_events.setdefault(change.op.actor, {})[key] = None
                self._conflict_log.record_change(change, text)
            entry = change.op.entry
            if change.outcome.dropped_ops and (
                entry.removes if isinstance(entry, SetEntry) else not cell.is_live
            ):
                self._conflict_log.erase_values(key)
                request_scrub(self._store)

    def _flush_events(self) -> None:
        while self._pending_events:
            actor, keys = self._pending_events.popitem()
            self._journal.append_entry(JournalEntry("state", actor, keys=tuple(keys)))


def build_missing_key_error(key: str) -> CoveyError:
    if key == STEERING_KEY:
        return CoveyError(
            'No key "steering" exists: no user has set it yet.',
            code="key_not_found",
            details={"key": key},
        )
    return CoveyError(
        f'No key "{key[:256]}" exists.',
        code="key_not_found",
        hint="pull_context with no key lists what does.",
        details={"key": key[:256]},
    )


def _find_tags(cell: ValueCell, value: Json) -> list[str]:
    text = encode_canonical(value)
    if not cell.members or text not in cell.members.elements.values():
        return []
    return [tag for tag, element in cell.members.elements.items() if element == text]
