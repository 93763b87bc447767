"""The completions of a task. The earliest stands, and every other one is retained.

The v4 join shows the newest result. A *restatement* is a later op that repeats the standing completion, so
that nodes that only have the join show it too. Its `lastError` names the original's author and stamp.
"""

import re
from collections.abc import Iterable
from typing import cast

import msgspec
from msgspec import UNSET

from covey.protocol.canonical_json import Json, encode_canonical
from covey.protocol.deletion import is_deletion_stub
from covey.protocol.hlc import HlcTimestamp
from covey.protocol.ops import Actor, Op, TaskEntry
from covey.protocol.validation import SEAT_PATTERN

_RESTATEMENT_PATTERN = re.compile(
    rf"Completed first by ([0-9a-f]{{16}})(?:/({SEAT_PATTERN.pattern}))? at ([0-9]{{1,14}})\.([0-9]{{1,6}})"
)


class Completion(msgspec.Struct, frozen=True):
    """One completion of a task by `actor` at `stamp`."""

    actor: Actor
    stamp: HlcTimestamp
    result: Json
    op: Op
    """The original op or, if this replica lacks it, a restatement."""

    @property
    def is_restatement(self) -> bool:
        return self.stamp != self.op.entry.hlc

    @property
    def encoded_result(self) -> bytes:
        return encode_result(self.result)

    def format_restatement(self) -> str:
        """Return the `lastError` of an op that restates this completion."""
        return f"Completed first by {Actor(self.stamp.n, self.actor.seat)} at {self.stamp.w}.{self.stamp.c}"


def encode_result(result: Json) -> bytes:
    return b"" if result is UNSET else encode_canonical(result)


def parse_completion(op: Op) -> Completion | None:
    """Return the completion that `op` records or restates, or None if it does neither."""
    entry = cast(TaskEntry, op.entry)
    if entry.status != "done" or is_deletion_stub(entry):
        return None
    if entry.last_error and (match := _RESTATEMENT_PATTERN.fullmatch(entry.last_error)):
        stamp = HlcTimestamp(int(match[3]), int(match[4]), match[1])
        if stamp.rank < entry.hlc.rank:
            return Completion(Actor(match[1], match[2] or ""), stamp, entry.result, op)
    return Completion(op.actor, entry.hlc, entry.result, op)


def list_completions(ops: Iterable[Op]) -> list[Completion]:
    """Return the distinct completions in `ops`, with the standing one first."""
    completions = list(filter(None, map(parse_completion, ops)))
    if len(completions) < 2:
        return completions
    distinct: dict[tuple[HlcTimestamp, bytes], Completion] = {}
    for completion in sorted(completions, key=_get_precedence):
        # P2PA's join of a completion and a later failure is a `done` op that nobody wrote.
        if not distinct or completion.op.is_first_party or completion.result is not UNSET:
            distinct.setdefault((completion.stamp, completion.encoded_result), completion)
    return list(distinct.values())


def _get_precedence(completion: Completion) -> tuple[object, ...]:
    return (
        completion.result is UNSET,
        not completion.op.is_first_party,
        completion.stamp.rank,
        completion.op.entry.hlc.rank if completion.is_restatement else (),
        completion.encoded_result,
        completion.op.id,
    )
