"""Leases. The highest generation wins, and within a generation the earliest claim."""

from typing import cast

from msgspec import UNSET

from covey.protocol.canonical_json import get_utf16_sort_key
from covey.protocol.crdt.merge_result import REDUNDANT, MergeResult, get_overwrite_status
from covey.protocol.hlc import SECOND_MS
from covey.protocol.ops import ClaimEntry, Op

LEASE_GRACE_MS = 30 * SECOND_MS
"""How long after its expiry another node's lease is still honored, to allow for clock skew."""

MAX_CLOCK_DIFFERENCE_MS = 10 * SECOND_MS
"""No claim is confirmed between nodes whose clocks differ by more than this."""


def get_expiry(claim: ClaimEntry) -> int:
    return claim.hlc.w + claim.ttl


def is_held(claim: ClaimEntry, now: int) -> bool:
    return not claim.released and now < get_expiry(claim)


class ClaimCell:
    """Holds the winning claim on one lease key."""

    def __init__(self) -> None:
        self.newest: Op | None = None

    @property
    def ops(self) -> list[Op]:
        return [self.newest] if self.newest else []

    @property
    def entry(self) -> ClaimEntry | None:
        return cast(ClaimEntry, self.newest.entry) if self.newest else None

    def restore_ops(self, ops: list[Op]) -> None:
        for op in ops:
            self.merge_op(op)

    def merge_op(self, op: Op) -> MergeResult:
        old = self.newest
        if old is not None and not _takes_precedence(op, old):
            return REDUNDANT
        self.newest = op
        return MergeResult(get_overwrite_status(op, old), True, [old] if old else [])


def _takes_precedence(new: Op, old: Op) -> bool:
    new_claim, old_claim = cast(ClaimEntry, new.entry), cast(ClaimEntry, old.entry)
    if (new.is_first_party, new_claim.gen) != (old.is_first_party, old_claim.gen):
        return (new.is_first_party, new_claim.gen) > (old.is_first_party, old_claim.gen)
    if new_claim.hlc != old_claim.hlc:
        return new_claim.hlc.rank < old_claim.hlc.rank
    return _get_tie_break_key(new_claim) > _get_tie_break_key(old_claim)


def _get_tie_break_key(claim: ClaimEntry) -> tuple[bool, str, bool]:
    # Generation and timestamp are equal here, so only these parts of the wire format's tie-break text can
    # differ.
    return bool(claim.released), get_utf16_sort_key(f"{claim.ttl} {claim.note or ''}"), claim.sig is not UNSET
