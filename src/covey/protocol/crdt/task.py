"""Tasks. Each field joins by a maximum or a bounded union, so replicas converge in any merge order."""

import functools
import re
from collections.abc import Iterable
from typing import cast, get_args

import msgspec
from msgspec import UNSET, UnsetType

from covey.protocol.canonical_json import encode_canonical, get_utf16_sort_key
from covey.protocol.crdt.completion import Completion, list_completions, parse_completion
from covey.protocol.crdt.merge_result import REDUNDANT, MergeResult, can_replace
from covey.protocol.deletion import is_deletion_stub
from covey.protocol.ops import Op, TaskEntry, TaskStatus, encode_unsigned_entry
from covey.protocol.validation import MAX_DEPS, MAX_NEEDS

MAX_ATTEMPTS = 3
DEFAULT_PRIORITY = 5

_STATUS_ORDER = get_args(TaskStatus)
_DESCRIPTOR_FIELDS = ("title", "detail", "priority", "createdBy", "createdAt", "result", "lastError")


def make_task_id(title: str, suffix: str) -> str:
    slug = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")[:48].rstrip("-")
    return f"{slug or 'task'}-{suffix}"


def sort_unique(items: Iterable[str]) -> list[str]:
    return sorted(set(items), key=get_utf16_sort_key)


def join_tasks(first: TaskEntry, second: TaskEntry) -> TaskEntry:
    if first.hlc == second.hlc:
        descriptor = max(first, second, key=_get_descriptor_sort_key)
    else:
        descriptor = first if first.hlc.rank > second.hlc.rank else second
    return msgspec.structs.replace(
        descriptor,
        status=max(first.status, second.status, key=_STATUS_ORDER.index),
        attempts=max(first.attempts, second.attempts),
        needs=_union_bounded(first.needs, second.needs, MAX_NEEDS),
        deps=_union_bounded(first.deps, second.deps, MAX_DEPS),
        by=UNSET,
        sig=UNSET,
    )


class TaskCell:
    """Holds the retained ops of one task, and their join."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.entry: TaskEntry | None = None

    @property
    def newest(self) -> Op | None:
        return _find_newest(self.ops)

    @property
    def creation(self) -> Op | None:
        return _find_newest(_prefer_first_party(list(filter(is_creation, self.ops))))

    @property
    def completions(self) -> list[Completion]:
        """Every distinct completion, with the standing one first."""
        return list_completions(self.ops)

    @property
    def cancellations(self) -> list[Op]:
        """The ops that cancelled the task, oldest first, whatever its status is now."""
        ops = [op for op in self.ops if _is_cancellation(cast(TaskEntry, op.entry))]
        return sorted(ops, key=lambda op: (op.entry.hlc.rank, op.id))

    def restore_ops(self, ops: list[Op]) -> None:
        self.ops = list(ops)
        entries = [cast(TaskEntry, op.entry) for op in ops]
        self.entry = functools.reduce(join_tasks, entries) if entries else None
        if len(entries) > 1 and encode_canonical(self.entry) == encode_unsigned_entry(
            newest := cast(Op, self.newest).entry
        ):
            self.entry = cast(TaskEntry, newest)

    def merge_op(self, op: Op) -> MergeResult:
        incoming = cast(TaskEntry, op.entry)
        if self.entry is None:
            self.entry, self.ops = incoming, [op]
            return MergeResult("applied", True)
        if any(_dominates(stored, op) for stored in self.ops):
            return REDUNDANT
        dropped = [stored for stored in self.ops if _dominates(op, stored)]
        self.ops = [
            *(stored for stored in self.ops if not any(stored is dropped_op for dropped_op in dropped)),
            op,
        ]
        joined = join_tasks(self.entry, incoming)
        if (text := encode_canonical(joined)) == encode_unsigned_entry(self.entry):
            return MergeResult("ignored", True, dropped)
        self.entry = incoming if text == encode_unsigned_entry(incoming) else joined
        return MergeResult("applied", True, dropped)


def _dominates(new: Op, old: Op) -> bool:
    new_entry, old_entry = cast(TaskEntry, new.entry), cast(TaskEntry, old.entry)
    if not can_replace(new, old) or new_entry.hlc.rank < old_entry.hlc.rank:
        return False
    if is_creation(old):
        return new_entry.hlc == old_entry.hlc and encode_unsigned_entry(new_entry) == encode_unsigned_entry(
            old_entry
        )
    if (role := _get_role(old)) and role != _get_role(new):
        return False
    return encode_canonical(join_tasks(new_entry, old_entry)) == encode_unsigned_entry(new_entry)


def is_creation(op: Op) -> bool:
    entry = cast(TaskEntry, op.entry)
    return entry.status == "open" and entry.attempts == 0 and entry.hlc.n == entry.created_by


def _get_role(op: Op) -> tuple[object, ...]:
    """Return what `op` records that the join does not. Only an op with the same role may dominate it."""
    entry = cast(TaskEntry, op.entry)
    if completion := parse_completion(op):
        return "completion", completion.stamp, completion.encoded_result, completion.is_restatement
    if _is_cancellation(entry):
        return "cancellation", entry.hlc
    return ("deletion",) if is_deletion_stub(entry) else ()


def _is_cancellation(entry: TaskEntry) -> bool:
    return entry.status == "cancelled" and not is_deletion_stub(entry)


def _prefer_first_party(ops: list[Op]) -> list[Op]:
    return [op for op in ops if op.is_first_party] or ops


def _find_newest(ops: list[Op]) -> Op | None:
    if len(ops) < 2:
        return ops[0] if ops else None
    max_rank = max(op.entry.hlc.rank for op in ops)
    tied = [op for op in ops if op.entry.hlc.rank == max_rank]
    if len(tied) == 1:
        return tied[0]
    return max(tied, key=lambda op: (_get_descriptor_sort_key(cast(TaskEntry, op.entry)), op.is_first_party))


def _get_descriptor_sort_key(entry: TaskEntry) -> str:
    fields = msgspec.to_builtins(entry)
    return get_utf16_sort_key(
        encode_canonical({name: fields[name] for name in _DESCRIPTOR_FIELDS if name in fields}).decode()
    )


def _union_bounded(
    first: list[str] | UnsetType, second: list[str] | UnsetType, max_count: int
) -> list[str] | UnsetType:
    return first if first == second else sort_unique([*(first or []), *(second or [])])[:max_count]
