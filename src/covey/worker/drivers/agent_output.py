"""Reads the final message from the JSON output formats of Claude Code, Codex and Gemini CLI."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

_EVENT_START = re.compile(r'\{"type":(?! ?"error")')


def extract_answer(stdout: str) -> str:
    """Return the final message of an agent that was told to print JSON, and otherwise `stdout`."""
    answer: str | None = None
    for event in _iter_events(stdout):
        match event:
            case {"type": "result", "structured_output": dict(value) | list(value)}:
                answer = json.dumps(value, ensure_ascii=False)
            case (
                {"type": "result", "result": str(text)}
                | {"response": str(text), "stats": _}
                | {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}
            ):
                answer = text
            case {"type": "message", "role": "assistant", "content": str(text), "delta": True}:
                answer = (answer or "") + text
            case (
                {"type": "tool_result", "tool_id": _}
                | {"type": "thread.started", "thread_id": _}
                | ({"type": "init", "session_id": _} | {"subtype": "init", "session_id": _})
            ):
                answer = ""
    return stdout if answer is None else answer


def extract_error(stdout: str) -> str | None:
    """Return the message of the error with which an agent's JSON output ends, if it does."""
    match next(reversed(list(_iter_events(stdout))), None):
        case {"type": "result", "is_error": True, "result": str(message), **details}:
            status = details.get("api_error_status")
            return f"{message} (status {status})" if status else message
        case {"type": "result" | "turn.failed", "error": {"message": str(message)}}:
            return message
        case {"type": "result", "is_error": True, "errors": list(messages)}:
            return "\n".join(map(str, messages))
    return None


def remove_events(stdout: str) -> str:
    """Return `stdout` without the lines of a JSON stream, even one that is cut off. Errors remain."""
    return "\n".join(line for line in stdout.split("\n") if not _EVENT_START.match(line))


def _iter_events(stdout: str) -> Iterator[Any]:
    """Yield the values of one JSON document, or of JSON lines. Other lines are skipped."""
    with contextlib.suppress(ValueError, RecursionError):
        document = json.loads(stdout)
        yield from document if isinstance(document, list) else [document]
        return
    # Not splitlines(): a JSON string may contain U+2028.
    lines = stdout.rstrip().split("\n")
    # A text answer may quote such lines, but then ends with its outcome.
    for line in lines if lines[-1].startswith("{") else ():
        with contextlib.suppress(ValueError, RecursionError):
            yield json.loads(line)
