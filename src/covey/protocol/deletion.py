"""The deletion of a task: its replicated record, and the textless entries that replace the task's."""

from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta

from covey.protocol.canonical_json import compute_short_hash, encode_canonical
from covey.protocol.ops import RECORD_PREFIX, ClaimEntry, Entry, TaskEntry
from covey.protocol.validation import MAX_GENERATION

DELETION_PREFIX = RECORD_PREFIX + "deleted/"
"""A task is deleted once any op exists under this prefix and its id. Nothing undoes that."""
DELETED_TITLE = "(deleted)"
DELETED_REASON = "This task was deleted."


class DeletionRecord(msgspec.Struct, frozen=True):
    """The value of a deletion's key."""

    status: Literal["cancelled", "failed", "done"] = "cancelled"
    checksums: Annotated[tuple[str, ...], Meta(max_length=256)] = ()
    """Of each creation that was deleted. They tell it from a different task that was given the same id.

    Empty if a node deleted a hub's run without having its task.
    """


class KeptWork(msgspec.Struct, frozen=True, rename="camel"):
    """Work of a deleted task that is still in `directory`. `reason` is a clause that says why."""

    task_id: str
    directory: str
    reason: str

    def describe(self) -> str:
        return f"Work of {self.task_id} is kept in {self.directory}: {self.reason}."


class UnreachableWork(msgspec.Struct, frozen=True, rename="camel"):
    """A repository in which git still stores deleted commits that no ref has. `command` removes them."""

    directory: str
    command: str

    def describe(self) -> str:
        return (
            f"Git still stores the deleted commits in {self.directory}, unreachable, until they expire. "
            f"This removes them now, and any unreachable work of your own too: {self.command}"
        )


class Erasure(msgspec.Struct):
    """What remains on one machine of the work of deleted tasks."""

    kept: list[KeptWork] = []
    unreachable: list[UnreachableWork] = []
    is_complete: bool = True
    """False if a worktree was in use or git failed, so that another erasure may remove more."""


def compute_creation_checksum(entry: TaskEntry) -> str:
    """Return 16 bits of a hash of the description in `entry`, which are too few to confirm a guess at it."""
    return compute_short_hash(encode_canonical([entry.title, entry.detail or ""]))[:4]


def is_deletion_stub(entry: Entry) -> bool:
    """Return whether `entry` is the final task entry or claim of a deleted task."""
    if isinstance(entry, ClaimEntry):
        return entry.gen == MAX_GENERATION and bool(entry.released) and not entry.note
    return (
        isinstance(entry, TaskEntry)
        and (entry.title, entry.last_error) == (DELETED_TITLE, DELETED_REASON)
        and entry.status != "open"
        and not entry.detail
        and (entry.result is UNSET or entry.result is None)
    )
