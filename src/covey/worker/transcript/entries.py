"""The format of a transcript: one line of JSON for its `Header`, and then one for each `Entry`."""

import msgspec

from covey.worker.drivers.events import AgentEvent


class Header(msgspec.Struct, frozen=True):
    """An offset counts bytes from the first entry that was ever written, so it survives compaction."""

    writer_pid: int
    first_offset: int = 0
    """The offset of the entry that follows the header. It is above 0 once older entries were dropped."""
    version: int = 1


class PromptSent(msgspec.Struct, frozen=True, tag="prompt"):
    """A turn starts."""

    quoted_task_ids: tuple[str, ...]
    """The other tasks whose text the prompt may contain. Deleting one of them erases the prompt."""
    text: str


class CheckFinished(msgspec.Struct, frozen=True, tag="check"):
    """`log` is the useful part of the output of a failed check."""

    command: str
    passed: bool
    seconds: float
    log: str = ""


class Note(msgspec.Struct, frozen=True, tag="note"):
    """A line of the worker's own log."""

    text: str


class AttemptEnded(msgspec.Struct, frozen=True, tag="end"):
    """The last entry, unless the worker was killed."""

    outcome: str


type TranscriptEvent = AgentEvent | PromptSent | CheckFinished | Note | AttemptEnded


class Entry(msgspec.Struct, frozen=True):
    """`at` is a Unix time in milliseconds."""

    at: int
    event: TranscriptEvent
