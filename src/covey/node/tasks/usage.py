"""Stores and reads the usage record of each attempt."""

import itertools
from collections.abc import Iterator

import msgspec

from covey.node.state.replica import Replica, read_record
from covey.protocol.ops import Actor
from covey.protocol.usage import USAGE_PREFIX, AttemptId, AttemptRecord, Usage, get_usage_key, sum_usage
from covey.protocol.validation import validate_task_id


class StoredAttempt(msgspec.Struct, frozen=True):
    """`actor` is the worker's seat that ran the attempt."""

    attempt_id: str
    actor: Actor
    record: AttemptRecord
    updated_at: int


class UsageLedger:
    """The records are outside a task's own, so they neither affect its trust nor go with its deletion."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def store_attempt(self, actor: Actor, task_id: str, attempt_id: str, record: AttemptRecord) -> None:
        validate_task_id(task_id)
        key = get_usage_key(task_id, attempt_id)
        if read_record(self._replica.get_cell(key), AttemptRecord) != record:
            self._replica.put_record(key, record, actor.seat)

    def list_attempts(self, task_id: str) -> list[StoredAttempt]:
        """Return the attempts of `task_id`, oldest first."""
        return dict(self._iter_tasks(get_usage_key(task_id, ""), "")).get(task_id, [])

    def sum_attempts(self, task_id: str, excluded_attempt_id: str = "") -> Usage:
        attempts = self.list_attempts(task_id)
        return sum_usage(each.record.usage for each in attempts if each.attempt_id != excluded_attempt_id)

    def iter_tasks(self, first_task_id: str) -> Iterator[tuple[str, list[StoredAttempt]]]:
        """Yield each task's id and attempts, in the order of their keys, from `first_task_id` on."""
        return self._iter_tasks(USAGE_PREFIX, first_task_id and get_usage_key(first_task_id, ""))

    def _iter_tasks(self, prefix: str, first_key: str) -> Iterator[tuple[str, list[StoredAttempt]]]:
        cells = self._replica.iter_cells(prefix, first_key=first_key)
        rows = ((*key.removeprefix(USAGE_PREFIX).partition("/")[::2], cell) for key, _, cell in cells)
        for task_id, group in itertools.groupby(rows, key=lambda row: row[0]):
            attempts = [
                StoredAttempt(attempt_id, op.actor, record, op.entry.hlc.w)
                for _, attempt_id, cell in group
                if _is_attempt_id(attempt_id)
                and (op := cell.newest)
                and (record := read_record(cell, AttemptRecord))
            ]
            yield task_id, sorted(attempts, key=lambda each: (each.record.started_at, each.attempt_id))


def _is_attempt_id(text: str) -> bool:
    """A peer chooses the key, and the id becomes part of a transcript's path."""
    try:
        msgspec.convert(text, AttemptId)
    except msgspec.ValidationError, UnicodeError:
        return False
    return True
