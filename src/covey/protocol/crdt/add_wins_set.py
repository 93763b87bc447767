"""An add-wins set, stored as the ops that built it.

Every element has a unique tag, and a removal lists the tags that it observed. A plain value written to the
same key is the set's *floor*: it removes every tag created before it, in whichever order the ops arrive.
"""

import re
from collections.abc import Iterable
from typing import cast

from msgspec import UNSET

from covey.protocol.canonical_json import encode_canonical, get_utf16_sort_key
from covey.protocol.crdt.merge_result import can_replace
from covey.protocol.hlc import HlcTimestamp, Rank
from covey.protocol.ops import Op, SetEntry

MAX_ELEMENTS = 5_000

# That many tags of the maximum length fit in one entry.
_MAX_TAGS_PER_REMOVAL = 200
_TIMESTAMPED_TAG = re.compile(r"([0-9a-f]{16})\.([0-9a-z]{1,11})\.([0-9a-z]{1,4})\.[0-9a-z]+")
_MIN_RANK: Rank = (-1, 0, "")


def create_tag(stamp: HlcTimestamp, serial: int) -> str:
    return ".".join([stamp.n, *map(_encode_base36, (stamp.w, stamp.c, serial))])


class AddWinsSet:
    """The retained ops of one set, and the elements derived from them."""

    def __init__(self) -> None:
        self.elements: dict[str, bytes] = {}
        """Tag to canonical value, for the elements now in the set."""
        self.removed_tags: set[str] = set()
        """Tags that were removed, or created below the floor."""
        self.newest: Op | None = None
        self.floor: HlcTimestamp | None = None
        self.declared_floor: HlcTimestamp | None = None
        """The highest floor that an op carries. P2PA sends one in place of the plain value."""
        self.has_first_party_op = False
        self._seen_removes: set[str] = set()
        self._seen_tags: set[str] = set()
        self._ops: dict[int, Op] = {}
        self._ops_by_tag: dict[str, dict[int, Op]] = {}

    @property
    def ops(self) -> list[Op]:
        return list(self._ops.values())

    def get_values(self) -> list[bytes]:
        return [self.elements[tag] for tag in sorted(self.elements, key=get_utf16_sort_key)]

    def plan_removal(self, tags: list[str]) -> list[list[str]]:
        """Return the `removes` of the ops that remove `tags` and dominate every op that added their value.

        Re-adding an element removes its previous tag in the same op, so those ops form a chain.
        """
        batches: list[dict[str, None]] = [{}]
        chain, seen_tags = list(tags), set(tags)
        for tag in chain:
            group = [tag]
            for op in self._ops_by_tag.get(tag, {}).values():
                entry = cast(SetEntry, op.entry)
                if entry.adds.keys() == {tag} and len(entry.removes) <= _MAX_TAGS_PER_REMOVAL // 2:
                    group += entry.removes
            chain += [other for other in dict.fromkeys(group) if other not in seen_tags]
            seen_tags.update(group)
            if batches[-1] and len(batches[-1]) + len(group) > _MAX_TAGS_PER_REMOVAL:
                batches.append({})
            batches[-1] |= dict.fromkeys(group)
        return [list(batch) for batch in batches]

    def has_new_tags(self, entry: SetEntry) -> bool:
        if entry.hlc.rank < _get_rank(self.floor):
            return False
        return not (self._seen_tags.issuperset(entry.adds) and self._seen_removes.issuperset(entry.removes))

    def would_change(self, entry: SetEntry) -> bool:
        return self.has_new_tags(entry) or _get_rank(_get_floor(entry)) > _get_rank(self.floor)

    def dominates_op(self, op: Op) -> bool:
        """Return whether a single stored op dominates `op`."""
        smallest_group = min((self._ops_by_tag.get(tag, {}) for tag in _get_index_tags(op)), key=len)
        return any(_dominates(stored, op) for stored in smallest_group.values())

    def insert_op(self, op: Op) -> list[Op]:
        """Store `op`, and return the stored ops that it makes redundant."""
        candidates: dict[int, Op] = {}
        for tag in _get_index_tags(op):
            candidates |= self._ops_by_tag.get(tag, {})
        dropped = [stored for stored in candidates.values() if _dominates(op, stored)]
        self._remove_ops(dropped)
        self.retain_op(op)
        return dropped

    def retain_op(self, op: Op) -> None:
        entry = cast(SetEntry, op.entry)
        self._ops[id(op)] = op
        for tag in _get_index_tags(op):
            self._ops_by_tag.setdefault(tag, {})[id(op)] = op
        if self.newest is None or entry.hlc.rank >= self.newest.entry.hlc.rank:
            self.newest = op
        self.declared_floor = max(self.declared_floor, _get_floor(entry), key=_get_rank)
        self.has_first_party_op |= op.is_first_party
        self._apply_entry(entry)

    def drop_below(self, stamp: HlcTimestamp) -> list[Op]:
        dropped = [op for op in self._ops.values() if op.entry.hlc.rank < stamp.rank]
        self._remove_ops(dropped)
        if not self._ops:
            self.newest = None
        return dropped

    def update_floor(self, value_stamp: HlcTimestamp | None) -> None:
        floor = max(value_stamp, self.declared_floor, key=_get_rank)
        if floor != self.floor:
            self.floor = floor
            for derived in (self.elements, self.removed_tags, self._seen_removes, self._seen_tags):
                derived.clear()
            for op in self._ops.values():
                self._apply_entry(cast(SetEntry, op.entry))

    def _apply_entry(self, entry: SetEntry) -> None:
        floor = _get_rank(self.floor)
        if entry.hlc.rank < floor:
            return
        self._seen_tags.update(entry.adds, entry.removes)
        self._seen_removes.update(entry.removes)
        self.removed_tags.update(entry.removes)
        for tag in entry.removes:
            self.elements.pop(tag, None)
        for tag, value in entry.adds.items():
            if tag in self._seen_removes:
                continue
            if self.floor is not None and _get_tag_rank(tag, entry.hlc) < floor:
                self.removed_tags.add(tag)
            elif tag in self.elements:
                self.elements[tag] = max(self.elements[tag], encode_canonical(value), key=_get_text_sort_key)
            else:
                self.elements[tag] = encode_canonical(value)

    def _remove_ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            del self._ops[id(op)]
            for tag in _get_index_tags(op):
                del self._ops_by_tag[tag][id(op)]
                if not self._ops_by_tag[tag]:
                    del self._ops_by_tag[tag]


def _dominates(new: Op, old: Op) -> bool:
    new_entry, old_entry = cast(SetEntry, new.entry), cast(SetEntry, old.entry)
    return (
        can_replace(new, old)
        and new_entry.hlc.rank >= old_entry.hlc.rank
        and _get_rank(_get_floor(new_entry)) >= _get_rank(_get_floor(old_entry))
        and _covers_tags(new_entry, old_entry)
    )


def _covers_tags(new_entry: SetEntry, old_entry: SetEntry) -> bool:
    """Return whether `new_entry` has each removal of `old_entry`, and has or removes each addition."""
    removed_tags = set(new_entry.removes)
    return removed_tags.issuperset(old_entry.removes) and all(
        tag in removed_tags
        or (tag in new_entry.adds and encode_canonical(new_entry.adds[tag]) == encode_canonical(value))
        for tag, value in old_entry.adds.items()
    )


def _get_index_tags(op: Op) -> list[str]:
    entry = cast(SetEntry, op.entry)
    return list(dict.fromkeys([*entry.adds, *entry.removes])) or [""]


def _get_floor(entry: SetEntry) -> HlcTimestamp | None:
    return None if entry.floor is UNSET else min(entry.floor, entry.hlc, key=_get_rank)


def _get_tag_rank(tag: str, op_stamp: HlcTimestamp) -> Rank:
    """Return when `tag` was created: the time encoded in it, or else `op_stamp`."""
    match = _TIMESTAMPED_TAG.fullmatch(tag)
    return (int(match[2], 36), int(match[3], 36), match[1]) if match else op_stamp.rank


def _get_rank(stamp: HlcTimestamp | None) -> Rank:
    return _MIN_RANK if stamp is None else stamp.rank


def _get_text_sort_key(text: bytes) -> str:
    return get_utf16_sort_key(text.decode())


def _encode_base36(number: int) -> str:
    quotient, digit = divmod(number, 36)
    return (_encode_base36(quotient) if quotient else "") + "0123456789abcdefghijklmnopqrstuvwxyz"[digit]
