"""Operations that pass instructions and permissions between a user and a worker's agent. Not MCP tools."""

from typing import Annotated, Literal

from msgspec import Meta

from covey.operations.base import Operation
from covey.operations.results import Result, View
from covey.protocol.canonical_json import compute_short_hash, encode_compact
from covey.protocol.supervision import (
    MAX_PERMISSION_LENGTH,
    InstructionTiming,
    PermissionChoice,
    TaskInstruction,
)

UpdateKind = Literal["steering", "edit", "instruction", "message"]


class TaskUpdate(View, kw_only=True):
    """A part of a task's input that the agent does not have. A `message` is from another agent."""

    kind: UpdateKind
    update_id: str
    text: str = ""
    needs_turn: bool = False
    """The task must not complete before the agent has received it."""
    title: str = ""
    revision: int = 0
    instruction: TaskInstruction | None = None


class TaskUpdates(Result, kw_only=True):
    updates: list[TaskUpdate] = []


class PermissionState(Result, kw_only=True):
    """`task_id` is the task that a user approves. For a hub's step, the node creates one."""

    task_id: str = ""
    question: str = ""
    description: str = ""
    choice: PermissionChoice | None = None


class SyncInstructions(Operation[TaskUpdates], kw_only=True):
    """Report what the agent of the caller's task has received, and return what it has not.

    The seat advertises `timing` until a call without it, or a call with `is_final` that returns nothing which
    needs a turn. With `reads_mail`, users' messages to the seat become instructions of the task.
    """

    operation_name = "sync_instructions"
    repeatable = True
    task_id: str
    known_ids: list[str]
    revision: int = 1
    timing: InstructionTiming | None = None
    reads_mail: bool = False
    is_final: bool = False


class RequestPermission(Operation[PermissionState], kw_only=True):
    """Return the state of the open request for this call, creating the request if there is none.

    With `close`, end the request instead, so that its decision is not used again.
    """

    operation_name = "request_permission"
    repeatable = True
    task_id: str
    digest: str
    description: Annotated[str, Meta(min_length=1, max_length=MAX_PERMISSION_LENGTH)]
    close: bool = False


class DecidePermission(Operation[PermissionState], kw_only=True):
    """Decide the request that a task waits on. The result has no choice if it waits on none."""

    operation_name = "decide_permission"
    task_id: str
    choice: PermissionChoice


def compute_update_id(kind: UpdateKind, *values: str) -> str:
    return f"{kind}:{compute_short_hash(encode_compact(values))}"
