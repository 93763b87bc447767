"""Turns the stdout of Claude Code, Codex or Gemini CLI into events, line by line as it arrives."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from covey.worker.drivers.events import (
    AgentEvent,
    DiagnosticOutput,
    FileEdit,
    MessageChunk,
    ThoughtChunk,
    ToolCall,
)
from covey.worker.drivers.native_usage import NativeUsage

_TITLE_ARGUMENTS = ("command", "file_path", "pattern", "path", "dir_path", "url", "query", "description")
_EVENT_KEYS = ("type", "stats", "session_id")
_MAX_DOCUMENT_LENGTH = 16 * 1024 * 1024


class NativeStream:
    """Output that is not JSON is reported as the agent's message. Not thread-safe."""

    def __init__(self, usage: NativeUsage, on_event: Callable[[AgentEvent], None]) -> None:
        self._usage = usage
        self._on_event = on_event
        self._line_parts: list[str] = []
        self._document_lines: list[str] = []
        """The lines so far of an indented JSON object, as in the `json` format of Gemini CLI."""
        self._document_length = 0
        self._running_calls: dict[str, ToolCall] = {}
        self._has_messages = False

    def feed_text(self, text: str) -> None:
        # Not splitlines(): a JSON string may contain U+2028.
        *line_ends, rest = text.split("\n")
        for line_end in line_ends:
            line, self._line_parts = "".join([*self._line_parts, line_end]), []
            self._read_line(line)
        self._line_parts.append(rest)

    def close(self) -> None:
        """Report what remains, once the process has ended."""
        if any(self._line_parts):
            self.feed_text("\n")
        if self._document_lines:
            self._read_text("\n".join(self._document_lines))
        if final_usage := self._usage.finish():
            self._on_event(final_usage)

    def _read_line(self, line: str) -> None:
        if not self._document_lines and line.rstrip() != "{":
            self._read_text(line)
            return
        self._document_lines.append(line)
        self._document_length += len(line)
        if line.rstrip() == "}" or self._document_length > _MAX_DOCUMENT_LENGTH:
            text, self._document_lines, self._document_length = "\n".join(self._document_lines), [], 0
            self._read_text(text)

    def _read_text(self, text: str) -> None:
        if not (records := _parse_records(text)):
            self._on_event(MessageChunk(f"{text}\n"))
        for record in records:
            for event in self._iter_events(record):
                self._has_messages |= isinstance(event, MessageChunk)
                self._on_event(event)
            if usage := self._usage.read_record(record):
                self._on_event(usage)

    def _iter_events(self, record: dict[str, Any]) -> Iterator[AgentEvent]:
        match record:
            # Claude Code.
            case {"type": "assistant" | "user" as role, "message": {"content": list(blocks)}}:
                for block in blocks:
                    yield from self._iter_claude_events(block, is_assistant=role == "assistant")
            case {"type": "system", "subtype": "api_retry"}:
                reason = f"{record.get('error')} (status {record.get('error_status')})"
                yield DiagnosticOutput(f"Retrying after {reason}\n")
            case {"type": "result", "result": str(text)} | {"response": str(text)} if not self._has_messages:
                yield MessageChunk(f"{text}\n")
            # Codex.
            case {"type": "item.started" | "item.completed" as kind, "item": dict(item)}:
                yield from _iter_codex_events(item, is_completed=kind == "item.completed")
            # Gemini CLI.
            case {"type": "message", "role": "assistant", "content": str(text)}:
                yield MessageChunk(text)
            case {"type": "tool_use", "tool_id": str(call_id), "tool_name": str(name)}:
                yield self._start_call(call_id, name, record.get("parameters"))
            case {"type": "tool_result", "tool_id": str(call_id)}:
                output = _join_text(record.get("output") or record.get("error"))
                yield self._end_call(call_id, output, has_failed=record.get("status") == "error")
            case {"type": "error", "message": str(text)} | {"error": {"message": str(text)}}:
                yield DiagnosticOutput(f"{text}\n")

    def _iter_claude_events(self, block: Any, *, is_assistant: bool) -> Iterator[AgentEvent]:
        match block:
            case {"type": "text", "text": str(text)} if is_assistant:
                yield MessageChunk(f"{text}\n")
            case {"type": "thinking", "thinking": str(text)} if text:
                yield ThoughtChunk(f"{text}\n")
            case {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                yield self._start_call(call_id, name, block.get("input"))
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                output = _join_text(block.get("content"))
                yield self._end_call(call_id, output, has_failed=bool(block.get("is_error")))

    def _start_call(self, call_id: str, name: str, arguments: Any) -> ToolCall:
        call = ToolCall(
            call_id=call_id,
            title=_build_title(name, arguments),
            status="running",
            edits=_list_edits(arguments),
        )
        self._running_calls[call_id] = call
        return call

    def _end_call(self, call_id: str, output: str, *, has_failed: bool) -> ToolCall:
        call = self._running_calls.pop(call_id, ToolCall(call_id=call_id, title=call_id, status="running"))
        return replace(call, status="failed" if has_failed else "completed", output=output)


def _parse_records(text: str) -> list[dict[str, Any]]:
    """Return the records in `text`, or none if it is prose, or JSON that the agent gave as its answer."""
    if text.startswith(("{", "[{")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text)
            records = value if isinstance(value, list) else [value]
            if all(isinstance(each, dict) and each.keys() & _EVENT_KEYS for each in records):
                return records
    return []


def _iter_codex_events(item: dict[str, Any], *, is_completed: bool) -> Iterator[AgentEvent]:
    title = output = ""
    match item:
        case {"type": "agent_message", "text": str(text)} if is_completed:
            yield MessageChunk(f"{text}\n")
        case {"type": "reasoning", "text": str(text)} if is_completed:
            yield ThoughtChunk(f"{text}\n")
        case {"type": "error", "message": str(text)} if is_completed:
            yield DiagnosticOutput(f"{text}\n")
        case {"type": "command_execution", "command": str(title)}:
            output = _join_text(item.get("aggregated_output"))
        # Codex gives the paths of an edit, but not its text.
        case {"type": "file_change", "changes": list(changes)}:
            title = ", ".join(
                f"{each.get('kind')} {each.get('path')}" for each in changes if isinstance(each, dict)
            )
        case {"type": "mcp_tool_call"}:
            title = _build_title(f"{item.get('server')}.{item.get('tool')}", item.get("arguments"))
            output = _join_text(item.get("result") or item.get("error"))
        case {"type": str(kind)} if kind not in ("agent_message", "reasoning", "error"):
            title = _build_title(kind, {name: item[name] for name in item if name not in ("id", "type")})
    if title:
        call = ToolCall(call_id=str(item.get("id")), title=title, status="running", output=output)
        has_failed = item.get("status") in ("failed", "declined")
        yield replace(call, status="failed" if has_failed else "completed") if is_completed else call


def _build_title(name: str, arguments: Any) -> str:
    if not (arguments and isinstance(arguments, dict)):
        return name
    values = (value for key in _TITLE_ARGUMENTS if isinstance(value := arguments.get(key), str))
    return f"{name} {next(values, None) or json.dumps(arguments, ensure_ascii=False)}"


def _list_edits(arguments: Any) -> tuple[FileEdit, ...]:
    """The edit tools of Claude Code and Gemini CLI have the same argument names."""
    match arguments:
        case {"file_path": str(path), "old_string": str(old_text), "new_string": str(new_text)}:
            return (FileEdit(path, old_text, new_text),)
        case {"file_path": str(path), "content": str(new_text)}:
            return (FileEdit(path, None, new_text),)
    return ()


def _join_text(content: Any) -> str:
    """Return the text of a tool's result, which may be a list of content blocks or an error object."""
    match content:
        case str(text) | {"text": str(text)} | {"message": str(text)}:
            return text
        case list(blocks) | {"content": list(blocks)}:
            return "\n".join(filter(None, map(_join_text, blocks)))
    return ""
