"""An ordinary key: a last-write-wins register, or a set whose floor is that register's timestamp."""

from typing import cast

from msgspec import UNSET

from covey.protocol.canonical_json import encode_canonical, get_utf16_sort_key, parse_json
from covey.protocol.crdt.add_wins_set import AddWinsSet
from covey.protocol.crdt.merge_result import REDUNDANT, MergeResult, get_overwrite_status
from covey.protocol.ops import Op, SetEntry, ValueEntry, get_entry_value


class ValueCell:
    """Holds the value or set stored under one ordinary key."""

    def __init__(self) -> None:
        self._register_op: Op | None = None
        self._set: AddWinsSet | None = None
        self._set_merge_count = 0

    @property
    def ops(self) -> list[Op]:
        return ([self._register_op] if self._register_op else []) + (self._set.ops if self._set else [])

    @property
    def newest(self) -> Op | None:
        """The op that decides whether the key is a plain value or a set."""
        register_op, latest_change = (
            self._get_effective_register_op(),
            self._set.newest if self._set else None,
        )
        if register_op is None or latest_change is None:
            return register_op or latest_change
        return register_op if register_op.entry.hlc.rank > latest_change.entry.hlc.rank else latest_change

    @property
    def is_live(self) -> bool:
        """Whether the key has a value. Cheaper than encoding it."""
        newest = self.newest
        return newest is not None and not (isinstance(newest.entry, ValueEntry) and newest.entry.deleted)

    @property
    def members(self) -> AddWinsSet | None:
        """The set, if the key is one."""
        return self._set if self._set and self.newest is self._set.newest is not None else None

    @property
    def text(self) -> bytes | None:
        """The key's value in the document as canonical JSON, or None if it has none."""
        if members := self.members:
            return b"[%b]" % b",".join(members.get_values())
        entry = cast(ValueEntry, self._register_op.entry) if self._register_op else None
        return None if entry is None or entry.deleted else encode_canonical(get_entry_value(entry))

    @property
    def entry(self) -> ValueEntry | SetEntry | None:
        """The one entry that P2PA would hold. A merged set has no single author, so it is unsigned."""
        newest, members = self.newest, self.members
        if newest is None:
            return None
        if members is None or (self._set_merge_count == 1 and members.floor == members.declared_floor):
            return cast(ValueEntry | SetEntry, newest.entry)
        return SetEntry(
            hlc=newest.entry.hlc,
            adds={tag: parse_json(text) for tag, text in members.elements.items()},
            removes=sorted(members.removed_tags - members.elements.keys(), key=get_utf16_sort_key),
            floor=members.floor or UNSET,
        )

    def restore_ops(self, ops: list[Op]) -> None:
        for op in ops:
            if isinstance(op.entry, SetEntry):
                self._set = self._set or AddWinsSet()
                self._set.retain_op(op)
                self._set_merge_count += 1
            elif self._register_op is None or _takes_precedence(op, self._register_op):
                self._register_op = op
        if self._set:
            self._update_floor(self._set)

    def merge_op(self, op: Op) -> MergeResult:
        return self._merge_set(op, op.entry) if isinstance(op.entry, SetEntry) else self._merge_register(op)

    def _merge_register(self, op: Op) -> MergeResult:
        previous_newest, old = self.newest, self._register_op
        if old is not None and not _takes_precedence(op, old):
            return REDUNDANT
        self._register_op = op
        dropped = [old] if old else []
        if self._set:
            if op.is_first_party:
                dropped += self._set.drop_below(op.entry.hlc)
            self._update_floor(self._set)
        return MergeResult(
            get_overwrite_status(op, previous_newest) if self.newest is op else "ignored", True, dropped
        )

    def _merge_set(self, op: Op, entry: SetEntry) -> MergeResult:
        if (
            self._register_op
            and self._register_op.is_first_party
            and entry.hlc.rank < self._register_op.entry.hlc.rank
        ):
            return REDUNDANT
        previous_newest, was_set = self.newest, self.members is not None
        members = self._set = self._set or AddWinsSet()
        self._set_merge_count += 1
        if members.dominates_op(op):
            return REDUNDANT
        has_new_tags = members.has_new_tags(entry)
        dropped = members.insert_op(op)
        self._update_floor(members)
        if was_set:
            return MergeResult("applied" if has_new_tags else "ignored", True, dropped)
        return MergeResult(
            get_overwrite_status(op, previous_newest) if self.members else "ignored", True, dropped
        )

    def _update_floor(self, members: AddWinsSet) -> None:
        register_op = self._get_effective_register_op()
        members.update_floor(register_op.entry.hlc if register_op else None)

    def _get_effective_register_op(self) -> Op | None:
        if (
            self._register_op
            and not self._register_op.is_first_party
            and self._set
            and self._set.has_first_party_op
        ):
            return None
        return self._register_op


def _takes_precedence(new: Op, old: Op) -> bool:
    new_rank, old_rank = (new.is_first_party, new.entry.hlc.rank), (old.is_first_party, old.entry.hlc.rank)
    return new_rank > old_rank if new_rank != old_rank else _get_tie_break_key(new) > _get_tie_break_key(old)


def _get_tie_break_key(op: Op) -> tuple[str, bool]:
    entry = cast(ValueEntry, op.entry)
    return get_utf16_sort_key(
        "-" if entry.deleted else encode_canonical(get_entry_value(entry)).decode()
    ), entry.sig is not UNSET
