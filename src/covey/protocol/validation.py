"""Validates the structure and bounds of ops. Local writes pass the same checks as a peer's."""

import itertools
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal

from msgspec import UNSET, UnsetType

from covey.errors import CoveyError
from covey.protocol.canonical_json import (
    MAX_EXACT_INTEGER,
    Json,
    count_utf16_units,
    encode_canonical,
    get_utf16_sort_key,
    get_wire_size,
)
from covey.protocol.hlc import MAX_COUNTER, MAX_COVEY_SKEW_MS, MAX_SKEW_MS, MINUTE_MS, HlcTimestamp
from covey.protocol.identity import NODE_ID_PATTERN, PUBLIC_KEY_PATTERN
from covey.protocol.ops import (
    CLAIM_PREFIX,
    PRESENCE_PREFIX,
    RECORD_PREFIX,
    TASK_PREFIX,
    ClaimEntry,
    Entry,
    Op,
    SetEntry,
    TaskEntry,
    ValueEntry,
)

MAX_ENTRY_SIZE = 65_536
MAX_DEPTH = 32
MAX_REMOVES = 10_000
MAX_GENERATION = 999_000_000
MIN_TTL_MS, MAX_TTL_MS = 1_000, 3_600_000
MAX_CLAIM_SKEW_MS = MINUTE_MS
MAX_INLINE_RESULT_SIZE = 16_384
MAX_NEEDS, MAX_DEPS = 8, 32
MAX_INLINE_DETAIL_LENGTH = 4_000
MAX_DETAIL_LENGTH, MAX_TASK_DEPS = 100_000, 400
"""The limits of a task, whose records hold what exceeds the limits of its v4 entry."""
MAX_REASON_LENGTH = 500
MAX_COUNTED_ATTEMPTS = 1_000

KEY_PATTERN = re.compile(r"[A-Za-z0-9._:@/-]{1,256}")
TASK_ID_PATTERN = re.compile(r"[A-Za-z0-9._:-]{1,128}")
SEAT_PATTERN = re.compile(r"[a-z0-9][a-z0-9._-]{0,47}")
RESERVED_TAGS = frozenset({"__proto__", "constructor", "prototype"})
RESERVED_KEYS = RESERVED_TAGS | {"_version"}
MANAGED_PREFIXES = (PRESENCE_PREFIX, CLAIM_PREFIX, TASK_PREFIX, RECORD_PREFIX)


class MalformedError(CoveyError):
    """An op or frame violates the wire format."""

    code = "invalid_argument"


def validate_length(name: str, text: str | UnsetType, max_length: int, min_length: int = 1) -> None:
    if text is not UNSET and not min_length <= (length := count_utf16_units(text)) <= max_length:
        raise MalformedError(f"{name} has {length:,} characters; it needs {min_length} to {max_length:,}.")


def validate_range(name: str, number: int | UnsetType, minimum: int, maximum: int) -> None:
    if number is not UNSET and not minimum <= number <= maximum:
        raise MalformedError(f"{name} is {number:,}; it must be from {minimum:,} to {maximum:,}.")


def validate_pattern(name: str, text: str | UnsetType, pattern: re.Pattern[str]) -> None:
    if text is not UNSET and not pattern.fullmatch(text):
        raise MalformedError(f"{name} does not match {pattern.pattern}.")


def validate_key(key: str) -> None:
    if key in RESERVED_KEYS:
        raise MalformedError(f'"{key}" is a reserved name. Choose another key.')
    if not KEY_PATTERN.fullmatch(key):
        raise MalformedError(
            f"{key[:80]!r} cannot be a key. Use 1 to 256 of A-Z a-z 0-9 . _ : @ / - (no spaces)."
        )


def validate_task_id(task_id: str) -> None:
    if not TASK_ID_PATTERN.fullmatch(task_id):
        raise MalformedError(
            f"{task_id[:80]!r} cannot be a task id. Use 1 to 128 of A-Z a-z 0-9 . _ : - only."
        )


def validate_op(op: Op) -> None:
    """Raise MalformedError unless `op` fits the schema. Its size, timestamp and signature are checked
    separately.
    """
    entry = op.entry
    validate_key(op.key)
    _validate_timestamp(entry.hlc)
    validate_pattern("by", entry.by, PUBLIC_KEY_PATTERN)
    validate_length("sig", entry.sig, 88, 88)
    validate_pattern("seat", op.seat, SEAT_PATTERN)
    if op.vouch is not UNSET:
        validate_pattern("vouch.by", op.vouch.by, PUBLIC_KEY_PATTERN)
        validate_pattern("vouch.peer", op.vouch.peer, PUBLIC_KEY_PATTERN)
    _validate_kind_for_key(op.key, entry)
    match entry:
        case ValueEntry():
            validate_depth([entry.value], 1)
        case SetEntry():
            _validate_set(entry)
        case ClaimEntry():
            validate_range("The lease's generation", entry.gen, 0, MAX_GENERATION)
            validate_range("ttl", entry.ttl, MIN_TTL_MS, MAX_TTL_MS)
            validate_length("note", entry.note, MAX_REASON_LENGTH, 0)
        case TaskEntry():
            validate_task(entry)


def validate_bounds(entry: Entry) -> None:
    """Raise MalformedError if no replica would ever accept the well-formed `entry`."""
    validate_range("The stamp's counter", entry.hlc.c, 0, MAX_COUNTER)
    validate_length("The stamp's node", entry.hlc.n, 16)
    # A larger integer is stored as a double, and would not be decoded as an integer.
    validate_range("A time", max(_iter_times(entry)), 0, MAX_EXACT_INTEGER)
    if (size := get_wire_size(encode_canonical(entry))) > MAX_ENTRY_SIZE:
        raise MalformedError(
            f"That entry would be {size:,} characters of JSON, and the limit is {MAX_ENTRY_SIZE:,} "
            "(about 300 go on its signature). Split it over several keys, or share a file's path."
        )


def get_earliest_accept_time(entry: Entry, *, is_from_covey: bool = False) -> int:
    """Return the earliest local time at which `entry` is not too far in the future.

    An entry that one Covey node has merged is accepted by the others whatever their clocks say, since their
    replicas would otherwise differ until that time.
    """
    latest_time = max(entry.hlc.w, entry.created_at if isinstance(entry, TaskEntry) else 0)
    if is_from_covey:
        return latest_time - MAX_COVEY_SKEW_MS
    return latest_time - (MAX_CLAIM_SKEW_MS if isinstance(entry, ClaimEntry) else MAX_SKEW_MS)


def validate_values(values: list[Json]) -> None:
    """Raise MalformedError if any of the local `values` would not survive a JSON round trip."""
    for level in _iter_levels(values, 1):
        for value in level:
            if (
                type(value) in (int, float)
                and not abs(value) <= MAX_EXACT_INTEGER
                and not _round_trips(value)
            ):
                raise MalformedError(
                    f"{value!r:.40} cannot be kept exactly as a JSON number. Send it as a string."
                )


def validate_depth(values: list[Json], level: int) -> None:
    for _ in _iter_levels(values, level):
        pass


def _iter_levels(values: list[Json], level: int) -> Iterator[list[Json]]:
    while values:
        if level > MAX_DEPTH:
            raise MalformedError(
                f"The value is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it."
            )
        yield values
        containers = [value for value in values if isinstance(value, dict | list)]
        values = [
            inner
            for container in containers
            for inner in (container.values() if isinstance(container, dict) else container)
        ]
        level += 1


def _round_trips(number: int | float) -> bool:
    text = encode_canonical(number).decode()
    return text != "null" and (isinstance(number, float) or Decimal(text) == number)


def validate_task(entry: TaskEntry) -> None:
    validate_length("title", entry.title, 200)
    validate_length("detail", entry.detail, MAX_INLINE_DETAIL_LENGTH, 0)
    validate_range("priority", entry.priority, 0, 9)
    validate_range("attempts", entry.attempts, 0, MAX_COUNTED_ATTEMPTS)
    validate_length("createdBy", entry.created_by, 16)
    validate_length("reason", entry.last_error, MAX_REASON_LENGTH, 0)
    if entry.created_at < 0:
        raise MalformedError("createdAt is negative.")
    for need in _require_ascending("needs", entry.needs or [], MAX_NEEDS):
        validate_length("A need", need, 64)
    for dep in _require_ascending("deps", entry.deps or [], MAX_DEPS):
        validate_task_id(dep)
    if entry.result is not UNSET:
        validate_depth([entry.result], 1)
        validate_range(
            "The result's size", get_wire_size(encode_canonical(entry.result)), 0, MAX_INLINE_RESULT_SIZE
        )


def validate_deps(deps: list[str]) -> None:
    """Raise MalformedError unless the sorted `deps` fit in a task's record."""
    for dep in _require_ascending("deps", deps, MAX_TASK_DEPS):
        validate_task_id(dep)


def _require_ascending(name: str, items: list[str], maximum: int) -> Iterable[str]:
    if len(items) > maximum:
        raise MalformedError(f"{name} has {len(items)} items; the limit is {maximum}.")
    if any(get_utf16_sort_key(a) >= get_utf16_sort_key(b) for a, b in itertools.pairwise(items)):
        raise MalformedError(f"{name} is not in strictly ascending order.")
    return items


def _iter_times(entry: Entry) -> Iterator[int]:
    yield entry.hlc.w
    if isinstance(entry, TaskEntry):
        yield entry.created_at
    elif isinstance(entry, SetEntry) and entry.floor is not UNSET:
        yield from (entry.floor.w, entry.floor.c)


def _validate_timestamp(stamp: HlcTimestamp) -> None:
    if stamp.w < 0 or stamp.c < 0:
        raise MalformedError("A stamp is negative.")
    validate_length("The stamp's node", stamp.n, 64)


def _validate_kind_for_key(key: str, entry: Entry) -> None:
    prefix, slash, name = key.partition("/")
    if prefix + slash == PRESENCE_PREFIX:
        is_valid = (
            isinstance(entry, ValueEntry) and name == entry.hlc.n and bool(NODE_ID_PATTERN.fullmatch(name))
        )
    elif prefix + slash == CLAIM_PREFIX:
        is_valid = isinstance(entry, ClaimEntry) and bool(TASK_ID_PATTERN.fullmatch(name))
    elif prefix + slash == TASK_PREFIX:
        is_valid = isinstance(entry, TaskEntry) and bool(TASK_ID_PATTERN.fullmatch(name))
    else:
        is_valid = isinstance(entry, ValueEntry | SetEntry)
    if not is_valid:
        raise MalformedError(f"{key} cannot hold that kind of entry.")


def _validate_set(entry: SetEntry) -> None:
    validate_range("The number of removals", len(entry.removes), 0, MAX_REMOVES)
    for tag in itertools.chain(entry.adds, entry.removes):
        validate_length("A tag", tag, 256)
        if tag in RESERVED_TAGS:
            raise MalformedError(f'"{tag}" cannot be a tag.')
    if entry.floor is not UNSET:
        _validate_timestamp(entry.floor)
    validate_depth(list(entry.adds.values()), 2)
