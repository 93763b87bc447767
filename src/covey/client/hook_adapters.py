"""Each client's hook input and output formats. Imports little, since it loads at every tool call."""

import os
import re

from covey.system import convert_uri_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Json = dict[str, Any]

HOOK_EVENTS = ("prompt", "edit", "tool", "stop", "idle", "wait")
OUTPUT_PREFIX = "[Covey]"
"""The prefix of every text that a hook adds to a model's context."""

_PATH_FIELDS = ("file_path", "filePath", "notebook_path", "path", "files")
_PATCH_START = "*** Begin Patch"
_PATCHED_FILE_PATTERN = r"(?m)^\s*\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+?)\s*$"


class HookAdapter:
    """Claude Code's hook protocol, of which the other clients implement variants."""

    edit_tools: tuple[str, ...] = ()
    subagent_tools: tuple[str, ...] = ()
    """Tools that run a subagent, whose own tool calls this client does not mark as such."""
    editor = ""
    has_threads = False

    def handles_event(self, hook_event: str, payload: Json) -> bool:
        return hook_event != "idle"

    def keeps_context(self, payload: Json) -> bool:
        """Return whether context that a hook adds to `payload` reaches the main conversation."""
        return not (payload.get("agent_id") or payload.get("is_interrupt"))

    def get_working_directory(self, payload: Json) -> str:
        return str(payload.get("cwd") or os.getcwd())

    def get_edited_paths(self, payload: Json) -> list[str]:
        # Some clients ignore a hook's matcher.
        if payload.get("tool_name") not in self.edit_tools:
            return []
        directory = self.get_working_directory(payload)
        return [
            os.path.join(directory, os.path.expanduser(convert_uri_path(path)))
            for path in _extract_paths(payload["tool_input"])
        ]

    def describe_wait(self, payload: Json) -> Json | None:
        """Return the arguments of `report_wait` for the `wait` hook's `payload`, or None if it is no wait."""
        if payload.get("notification_type") == "idle_prompt" or payload["hook_event_name"] == "Interrupt":
            return {"state": "idle"}
        if not (tool := payload.get("tool_name")):
            return None
        arguments = payload.get("tool_input") or {}
        if tool == "AskUserQuestion":
            return {
                "state": "question",
                "detail": " ".join(each["question"] for each in arguments["questions"]),
            }
        return _describe_permission(tool, arguments)

    def get_last_message(self, payload: Json) -> str:
        return str(payload.get("last_assistant_message") or payload.get("prompt_response") or "")

    def format_context(self, text: str, payload: Json) -> Json:
        """Return the output that adds `text` to the model's context."""
        return _format_hook_specific_output(
            payload.get("hook_event_name", "PostToolUse"), additionalContext=text
        )

    def format_continuation(self, text: str) -> Json:
        """Return the output that continues a finished turn with `text`."""
        return {"decision": "block", "reason": text}

    def format_denial(self, text: str) -> Json:
        """Return the output that denies a tool call, with `text` as the reason."""
        return _format_hook_specific_output(
            "PreToolUse", permissionDecision="deny", permissionDecisionReason=text
        )

    def format_no_op(self, hook_event: str) -> Json | None:
        """Return the output that means "no action", or None if the client expects no output."""
        return None


class ClaudeCodeAdapter(HookAdapter):
    """Hook formats of Claude Code."""

    edit_tools = ("Edit", "MultiEdit", "Write", "NotebookEdit")

    def handles_event(self, hook_event: str, payload: Json) -> bool:
        # Cursor and VS Code also run Claude Code's hooks, but discard their output.
        entry_point = os.environ.get("CLAUDE_CODE_ENTRYPOINT")
        if not entry_point or "cursor_version" in payload:
            return False
        # `claude -p` waits for background hooks, so one that waits for messages would keep it from exiting.
        is_interactive = entry_point == "cli" and os.environ.get("CLAUDE_CODE_SESSION_ATTENDED") != "0"
        return hook_event != "idle" or is_interactive


class CodexAdapter(HookAdapter):
    """Hook formats of Codex."""

    # Models also pipe patches to apply_patch in a shell.
    edit_tools = ("apply_patch", "Bash")
    has_threads = True


class GeminiAdapter(HookAdapter):
    """Hook formats of Gemini CLI."""

    edit_tools = ("write_file", "replace")
    subagent_tools = ("invoke_agent",)
    _MAX_RESULT_LENGTH = 16_000

    def keeps_context(self, payload: Json) -> bool:
        # Gemini appends the context to the tool result, which it replaces after an error and truncates if
        # long.
        result = payload.get("tool_response") or {}
        return not result.get("error") and len(str(result.get("llmContent"))) < self._MAX_RESULT_LENGTH

    def describe_wait(self, payload: Json) -> Json | None:
        if payload.get("notification_type") != "ToolPermission":
            return None
        details = payload["details"]
        if details["type"] == "ask_user":
            return {"state": "question"}
        tool = {"exec": "the shell", "edit": "its edit tool"}.get(details["type"]) or details.get("toolName")
        return _describe_permission(tool or "a tool", details)

    def format_continuation(self, text: str) -> Json:
        return {"decision": "deny", "reason": text}

    def format_denial(self, text: str) -> Json:
        return {"decision": "deny", "reason": text}


class CursorAdapter(HookAdapter):
    """Hook formats of Cursor."""

    edit_tools = ("Write", "Delete")
    subagent_tools = ("Task",)
    editor = "cursor"
    _MAX_FOLLOW_UPS = 5

    def handles_event(self, hook_event: str, payload: Json) -> bool:
        if hook_event == "stop":
            return (
                payload.get("status") == "completed" and payload.get("loop_count", 0) < self._MAX_FOLLOW_UPS
            )
        return hook_event in ("edit", "tool")

    def get_working_directory(self, payload: Json) -> str:
        directory = payload.get("cwd") or next(iter(payload.get("workspace_roots", ())), os.getcwd())
        return convert_uri_path(str(directory))

    def format_context(self, text: str, payload: Json) -> Json:
        return {"additional_context": text}

    def format_continuation(self, text: str) -> Json:
        return {"followup_message": text}

    def format_denial(self, text: str) -> Json:
        return {"permission": "deny", "user_message": text, "agent_message": text}

    def format_no_op(self, hook_event: str) -> Json | None:
        return {"permission": "allow"} if hook_event == "edit" else {}


class VsCodeAdapter(HookAdapter):
    """Hook formats of VS Code."""

    edit_tools = (
        "apply_patch",
        "createFile",
        "create_file",
        "editFiles",
        "edit_notebook_file",
        "insert_edit_into_file",
        "multi_replace_string_in_file",
        "replace_string_in_file",
    )
    subagent_tools = ("runSubagent",)
    editor = "visual studio code"

    def handles_event(self, hook_event: str, payload: Json) -> bool:
        return hook_event in ("edit", "tool", "stop")

    def format_continuation(self, text: str) -> Json:
        return _format_hook_specific_output("Stop", decision="block", reason=text)


HOOK_ADAPTERS = {
    "claude-code": ClaudeCodeAdapter(),
    "codex": CodexAdapter(),
    "gemini": GeminiAdapter(),
    "cursor": CursorAdapter(),
    "vscode": VsCodeAdapter(),
}


def _format_hook_specific_output(event_name: str, **fields: str) -> Json:
    return {"hookSpecificOutput": {"hookEventName": event_name, **fields}}


def _describe_permission(tool: str, arguments: Json) -> Json:
    paths = ", ".join(map(str, _extract_paths(arguments)))
    command = "" if paths else str(arguments.get("command") or "")
    return {"state": "permission", "tool": tool, "detail": command or paths, "is_command": bool(command)}


def _extract_paths(arguments: Json) -> Iterator[str]:
    for field in _PATH_FIELDS:
        if paths := arguments.get(field):
            yield from paths if isinstance(paths, list) else [paths]
    for replacement in arguments.get("replacements", ()):
        yield from _extract_paths(replacement)
    if _PATCH_START in (patch := str(arguments.get("command") or arguments.get("input"))):
        yield from re.findall(_PATCHED_FILE_PATTERN, patch)
