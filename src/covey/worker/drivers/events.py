"""What a driver reports while a turn runs. Each event's tag and fields are also its form in a transcript."""

from typing import Literal

import msgspec


class MessageChunk(msgspec.Struct, frozen=True, tag="message"):
    """A piece of what the agent says. Consecutive chunks join with no separator."""

    text: str


class ThoughtChunk(msgspec.Struct, frozen=True, tag="thought"):
    """A piece of the agent's reasoning."""

    text: str


class DiagnosticOutput(msgspec.Struct, frozen=True, tag="diagnostic_output"):
    """Text that the agent wrote outside its answer."""

    text: str


class FileEdit(msgspec.Struct, frozen=True):
    """`old_text` is None for a new file."""

    path: str
    old_text: str | None = None
    new_text: str = ""


class ToolCall(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag="tool_call"):
    """The whole state of a call. It is reported once when it starts, and once when it ends."""

    call_id: str
    title: str
    status: Literal["running", "completed", "failed"]
    output: str = ""
    edits: tuple[FileEdit, ...] = ()


class UsageReported(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag="usage"):
    """What was used since the conversation's last such event, so that a sum counts nothing twice.

    `input_tokens` includes cached ones. None means that the agent did not report the value.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None


type AgentEvent = MessageChunk | ThoughtChunk | DiagnosticOutput | ToolCall | UsageReported
