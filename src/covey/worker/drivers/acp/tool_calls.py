"""Assembles the partial updates of an agent's tool calls into whole events."""

import re
from collections.abc import Callable
from typing import Literal

import msgspec
from acp import schema

from covey.worker.drivers.acp.permissions import extract_text
from covey.worker.drivers.events import FileEdit, ToolCall

_MAX_STREAMED_OUTPUT_LENGTH = 64 * 1024
_CODE_BLOCK = re.compile(r"(`{3,})\w*\n(.*?)\n?\1\n?", re.DOTALL)


class _OpenCall(msgspec.Struct):
    state: schema.ToolCallUpdate
    was_reported: bool = False
    streamed_output: str = ""
    edits: tuple[FileEdit, ...] = ()


class ToolCallTracker:
    """Reports each call once when its input is known, and once when it ends."""

    def __init__(self, on_call: Callable[[ToolCall], None]) -> None:
        self._on_call = on_call
        self._open_calls: dict[str, _OpenCall] = {}

    @property
    def has_running_call(self) -> bool:
        return bool(self._open_calls)

    def apply_update(self, update: schema.ToolCall | schema.ToolCallUpdate) -> schema.ToolCallUpdate:
        """Return the call's whole state after `update`."""
        call_id = update.tool_call_id
        call = self._open_calls.get(call_id) or _OpenCall(schema.ToolCallUpdate(tool_call_id=call_id))
        changes = {
            name: value
            for name in schema.ToolCallUpdate.model_fields
            if (value := getattr(update, name, None)) is not None
        }
        call.state = state = call.state.model_copy(update=changes)
        # An agent may replace a diff by a line of text when the edit is done.
        call.edits = _list_edits(state) or call.edits
        match update.field_meta:
            case {"terminal_output_delta": {"data": str(text)}} | {"terminal_output": {"data": str(text)}}:
                call.streamed_output = (call.streamed_output + text)[-_MAX_STREAMED_OUTPUT_LENGTH:]
        if state.title is None:
            # A late update of a call that has ended.
            return state
        if state.status in ("completed", "failed"):
            self._open_calls.pop(call_id, None)
            self._report_call(call, state.status)
            return state
        self._open_calls[call_id] = call
        # Claude Code announces a call, under a generic title, while the model is still writing its input.
        if not call.was_reported and (state.raw_input != {} or state.status == "in_progress"):
            call.was_reported = True
            self._report_call(call, "running")
        return state

    def fail_open_calls(self) -> None:
        while self._open_calls:
            self._report_call(self._open_calls.popitem()[1], "failed")

    def _report_call(self, call: _OpenCall, status: Literal["running", "completed", "failed"]) -> None:
        state, output = call.state, ""
        if status != "running":
            output = call.streamed_output or _read_content(state) or _read_raw_output(state.raw_output)
        self._on_call(
            ToolCall(
                call_id=state.tool_call_id,
                title=state.title or "",
                status=status,
                output=output,
                edits=call.edits,
            )
        )


def _list_edits(call: schema.ToolCallUpdate) -> tuple[FileEdit, ...]:
    return tuple(
        FileEdit(item.path, item.old_text, item.new_text)
        for item in call.content or ()
        if isinstance(item, schema.FileEditToolCallContent)
    )


def _read_content(call: schema.ToolCallUpdate) -> str:
    """Content is Markdown, so an agent puts a tool's output in a code block."""
    text = extract_text(call)
    match = _CODE_BLOCK.fullmatch(text)
    return match[2] if match and match[1] not in match[2] else text


def _read_raw_output(raw_output: object) -> str:
    match raw_output:
        case None:
            return ""
        case str(text) | {"formatted_output": str(text)}:
            return text
    return msgspec.json.encode(raw_output).decode()
