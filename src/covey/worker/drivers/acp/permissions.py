"""Reads what an agent asks permission for. ACP leaves the command and the MCP server to each agent."""

import contextlib
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acp import schema

from covey.worker.drivers.supervision import PermissionRequest

GEMINI_AGENT_NAME = "gemini-cli"

_SYSTEM_SHELL = re.compile(r"(?:(?:/usr|/usr/local|/opt/homebrew)?/bin/)?(?:ba|z)?sh")
_GEMINI_COMMAND_DIRECTORY = re.compile(r"\[in (.*)\]", re.DOTALL)


def build_permission_request(
    call: schema.ToolCallUpdate, request_meta: Mapping[str, Any], agent_name: str, directory: Path
) -> PermissionRequest:
    """`call` merges the request with the call's earlier updates. The agent runs in `directory`."""
    title, kind = call.title or call.name or "An unnamed tool call", call.kind or "other"
    raw_input = call.raw_input if isinstance(call.raw_input, dict) else {}
    if mcp_server := _find_mcp_server(call.field_meta, request_meta, raw_input):
        return PermissionRequest(title=title, kind="other", mcp_server=mcp_server)
    paths = [location.path for location in call.locations or ()]
    paths += [item.path for item in call.content or () if isinstance(item, schema.FileEditToolCallContent)]
    paths = [os.path.join(directory, path) for path in paths]
    command = _find_command(call, raw_input, agent_name, directory) if kind == "execute" else ""
    # Codex asks for these on behalf of a command, but grants them to more than that command.
    if command and (raw_input.get("additionalPermissions") or " network access to " in title):
        grant = raw_input.get("additionalPermissions") or title
        return PermissionRequest(title=f"{command} (with {grant})", kind="other")
    return PermissionRequest(
        title=command or title, kind=kind, command=command, paths=tuple(dict.fromkeys(paths))
    )


def _find_mcp_server(
    call_meta: Mapping[str, Any] | None, request_meta: Mapping[str, Any], raw_input: Mapping[str, Any]
) -> str:
    match call_meta:
        case {"claudeCode": {"mcpServer": {"name": str(name)}}} | {
            "gemini-cli": {"mcp": {"server_name": str(name)}}
        }:
            return name
    # A model chooses the input of other tools, so only a call that Codex marks is read this way.
    if request_meta.get("is_mcp_tool_approval"):
        return str(raw_input.get("server") or raw_input.get("serverName") or "")
    return ""


def _find_command(
    call: schema.ToolCallUpdate, raw_input: Mapping[str, Any], agent_name: str, directory: Path
) -> str:
    """Return the shell command, after a `cd` if it runs outside `directory`, or "" if it is unknown."""
    command, working_directory = raw_input.get("command"), raw_input.get("cwd")
    if agent_name == GEMINI_AGENT_NAME:
        # It sends no input. The title is the command, and the content says where it runs.
        command = call.title
        match = _GEMINI_COMMAND_DIRECTORY.match(extract_text(call))
        working_directory = match and match[1]
    if isinstance(command, list):
        command = shlex.join(map(str, command))
    if not isinstance(command, str):
        return ""
    command = _unwrap_shell_command(command)
    if working_directory:
        path = os.path.realpath(os.path.join(directory, str(working_directory)))
        if path != os.path.realpath(directory):
            return f"cd {shlex.quote(path)} && {command}"
    return command


def _unwrap_shell_command(command: str) -> str:
    """Return SCRIPT for `sh -c SCRIPT`, if that is all of `command` and no outer shell would expand it."""
    with contextlib.suppress(ValueError):
        match shlex.split(command):
            case [shell, "-c" | "-lc" as option, script] if _SYSTEM_SHELL.fullmatch(shell):
                prefix = f"{shell} {option}"
                is_plain = not re.search(r'["$`\\]', script)
                if command == f"{prefix} {shlex.quote(script)}" or (
                    is_plain and command == f'{prefix} "{script}"'
                ):
                    return script
    return command


def extract_text(call: schema.ToolCallUpdate) -> str:
    """Return the text blocks in the content of `call`."""
    return "\n".join(
        item.content.text
        for item in call.content or ()
        if isinstance(item, schema.ContentToolCallContent)
        and isinstance(item.content, schema.TextContentBlock)
    )
