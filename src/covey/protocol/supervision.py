"""The replicated records of the instructions that a task received, and of its permission requests."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from covey.protocol.canonical_json import compute_short_hash
from covey.protocol.ops import RECORD_PREFIX

DISMISSAL_PREFIX = RECORD_PREFIX + "dismissed/"
MAX_INSTRUCTION_LENGTH = 16_000
MAX_PERMISSION_LENGTH = 12_000
_MAX_QUESTION_LENGTH = 300

InstructionTiming = Literal["during_turn", "next_turn"]
"""When a worker's running agent receives an instruction. Both are before its task completes."""
PermissionChoice = Literal["allow", "always", "deny"]


class _Record(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    pass


class TaskInstruction(_Record, frozen=True):
    """An instruction for one task. `owner` is the owner of a hub's run, and `lead` the agent leading it."""

    instruction_id: str
    author: Literal["user", "owner", "lead"]
    text: str


class PermissionRecord(_Record, frozen=True):
    """A tool call for which an agent needs a user's permission."""

    request_id: str
    digest: str
    """Identifies the exact call, whereas `description` is redacted."""
    description: Annotated[str, Meta(min_length=1, max_length=MAX_PERMISSION_LENGTH)]
    is_closed: bool = False
    """Its decision was used, or the request was withdrawn."""

    @property
    def question(self) -> str:
        text = " ".join(self.description.split())
        return f"Permission to {text[:_MAX_QUESTION_LENGTH]}{'…' * (len(text) > _MAX_QUESTION_LENGTH)}"


class PermissionDecision(_Record, frozen=True):
    """A user's decision. It is a separate record, so that a worker's write cannot overwrite it."""

    request_id: str
    choice: PermissionChoice


def get_dismissal_key(attention_key: str) -> str:
    """Return the key of the record which says that a user has dismissed the failure `attention_key`."""
    return DISMISSAL_PREFIX + compute_short_hash(attention_key.encode())
