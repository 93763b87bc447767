"""The result of merging one op into a cell."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from covey.protocol.ops import Op

MergeStatus = Literal["ignored", "applied", "contended"]


class MergeResult(msgspec.Struct, frozen=True):
    """Whether a merged op changed the cell, must be stored, and superseded other ops."""

    status: MergeStatus
    is_retained: bool
    """The op must be stored and forwarded. An op that changes nothing now may still affect a later merge."""
    dropped_ops: Sequence[Op] = ()
    """Stored ops that this one dominates."""


REDUNDANT = MergeResult("ignored", is_retained=False)


def get_overwrite_status(new: Op, old: Op | None) -> MergeStatus:
    return "applied" if old is None or old.entry.hlc.n == new.entry.hlc.n else "contended"


def can_replace(new: Op, old: Op) -> bool:
    """Return whether `new` may supersede `old`. A vouched op never supersedes one that its author signed."""
    return new.is_first_party or not old.is_first_party
