"""Decides which of an agent's permission requests need no user."""

import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import msgspec

from covey.protocol.canonical_json import encode_compact
from covey.worker.drivers.allowed_commands import is_literal_chain
from covey.worker.drivers.supervision import PermissionRequest

COVEY_SERVER_NAME = "covey"

_FILE_KINDS = ("read", "search", "edit", "delete", "move")
_READ_KINDS = ("read", "search")
_GUARDED_NAMES = (".git", ".claude", ".codex", ".gemini", ".cursor", ".mcp.json")
"""With an edit to one of these, an agent could run a command or grant itself a permission."""
_SHELL_WRAPPER = re.compile(r"(?:/(?:usr/)?bin/)?(?:ba|z)?sh -l?c ('(?:[^']|'\"'\"')*'|\"[^\"$`\\!]*\")")
_DIRECTORY_CHANGE = re.compile(r"""cd ([\w./][\w./@+-]*|'[^']+'|"[^"$`\\!]+") && (.+)""", re.DOTALL)


class Scope(msgspec.Struct, frozen=True, kw_only=True):
    """What an attempt may touch unasked."""

    directory: Path
    """The agent's working directory."""
    roots: tuple[Path, ...]
    """The directories that it may edit. The first contains `directory`."""
    project_commands: tuple[str, ...]
    state_directory: Path


def is_allowed(request: PermissionRequest, scope: Scope) -> bool:
    """Return whether `request` is one of Covey's tools, a project command, or touches only the worktree."""
    if request.mcp_server:
        return request.mcp_server == COVEY_SERVER_NAME and not request.command
    is_read = request.kind in _READ_KINDS
    if not all(_is_inside(path, scope, is_read=is_read) for path in request.paths):
        return False
    if request.command:
        return _is_project_command(_unwrap_command(request.command, scope), scope.project_commands)
    return request.kind in _FILE_KINDS and bool(request.paths)


def describe_request(request: PermissionRequest, scope: Scope) -> str:
    """Return the phrase that completes "Permission to ...". It is the same in every worktree."""
    paths = ", ".join(_describe_path(path, scope) for path in request.paths)
    if request.command:
        text = f"run `{_unwrap_command(request.command, scope)}`" + f" (paths: {paths})" * bool(paths)
    elif request.mcp_server:
        text = f"call {request.title} of the MCP server {request.mcp_server}"
    elif request.kind in _FILE_KINDS and paths:
        text = f"{request.kind} {paths}"
    else:
        text = f"use a tool of kind {request.kind}: {request.title}" + f" (paths: {paths})" * bool(paths)
    return re.sub(rf"{re.escape(str(scope.roots[0]))}(?![\w.-])", "$WORKTREE", text)


def compute_request_digest(request: PermissionRequest, scope: Scope) -> str:
    # A literal $WORKTREE in a command means something else than the placeholder in its description.
    identity = [describe_request(request, scope), request.command.count("$WORKTREE")]
    return hashlib.sha256(encode_compact(identity)).hexdigest()


def _unwrap_command(command: str, scope: Scope) -> str:
    """Remove what agents add around a command without changing its effect."""
    command = command.strip(" \n")
    if match := _SHELL_WRAPPER.fullmatch(command):
        command = shlex.split(match[1])[0]
    if (match := _DIRECTORY_CHANGE.fullmatch(command)) and _list_resolved_paths(
        match[1].strip(match[1][0]) if match[1][0] in "'\"" else match[1], scope
    ) == {scope.directory.resolve()}:
        command = match[2]
    return command.removesuffix(" 2>&1")


def _is_project_command(command: str, project_commands: Sequence[str]) -> bool:
    """Return whether `command` is one of `project_commands`, or only joins their steps with `&&`."""
    allowed = {each.strip() for each in project_commands}
    steps = {step.strip() for each in allowed if is_literal_chain(each) for step in each.split("&&")}
    return command in allowed or all(step.strip(" ") in steps for step in command.split("&&"))


def _is_inside(path: str, scope: Scope, *, is_read: bool) -> bool:
    state_directory = scope.state_directory.resolve()

    def is_inside_root(target: Path, root: Path) -> bool:
        if not target.is_relative_to(root):
            return False
        # Worktrees are in the state directory. A worker without one may run in a directory that contains it.
        if target.is_relative_to(state_directory) and not root.is_relative_to(state_directory):
            return False
        names = (name.casefold().partition(":")[0].rstrip(". ") for name in target.relative_to(root).parts)
        return is_read or not any(name in _GUARDED_NAMES for name in names)

    targets = _list_resolved_paths(path, scope)
    return bool(targets) and all(
        any(is_inside_root(target, root.resolve()) for root in scope.roots) for target in targets
    )


def _list_resolved_paths(path: str, scope: Scope) -> set[Path]:
    """Return the files that `path` may name, or none if that is unknown.

    A program may remove `..` before it follows symbolic links, whereas the system does so afterwards.
    """
    if not path or path.startswith("~") or "~" in Path(path).parts or "://" in path:
        return set()
    joined = os.path.join(scope.directory, path)
    try:
        return {Path(each).resolve() for each in (joined, os.path.normpath(joined))}
    except OSError, ValueError:
        return set()


def _describe_path(path: str, scope: Scope) -> str:
    return " or ".join(sorted(map(str, _list_resolved_paths(path, scope)))) or path
