"""Checks that each installed client would start Covey. Never executes a command from a config file."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from covey.cli.commands.doctor.models import Finding
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.integrations import installer
from covey.integrations.clients import CLIENTS, ClientSpec
from covey.integrations.config_file import ClientConfigFile

_EXECUTABLE_NAMES = {"claude-code": "claude", "vscode": "code"}


def check_clients(state_directory: StateDirectory, project: Path) -> Iterator[Finding]:
    findings = [
        finding for client in CLIENTS.values() for finding in _check_client(client, state_directory, project)
    ]
    fix = f"`covey connect CLIENT` sets up one of {', '.join(CLIENTS)}."
    yield from findings or [Finding("note", "clients", "None that Covey knows was found here.", (fix,))]


def _check_client(client: ClientSpec, state_directory: StateDirectory, project: Path) -> Iterator[Finding]:
    is_listed, user_paths = False, client.get_user_paths()
    scopes: dict[Path, Path | None] = {user_paths.servers: None}
    # In the home directory, the user's file and the project's can be the same.
    if client.project_paths:
        scopes.setdefault(project / client.project_paths.servers, project)
    for path, scope in scopes.items():
        if not os.path.exists(path):
            continue
        connect_command = f"`covey connect {client.name}{' --project' if scope else ''}`"
        try:
            servers, hooks = installer.open_config_files(client, scope)
            entry = servers.get_table(client.servers_key, installer.SERVER_NAME)
            # The default location for `claude mcp add`.
            entry = entry or servers.get_table(
                "projects", str(project), client.servers_key, installer.SERVER_NAME
            )
            if not entry:
                continue
            server_finding = _check_server_entry(client, entry, servers, state_directory, connect_command)
            yield (
                server_finding
                or _check_hooks(client, hooks, state_directory, connect_command)
                or Finding("ok", client.title, f"set up in {servers.path}")
            )
        except (CoveyError, OSError) as error:
            message = error.message if isinstance(error, CoveyError) else str(error)
            yield Finding("problem", client.title, message, (f"Correct it, then run {connect_command}.",))
        is_listed = True
    if not is_listed and (
        user_paths.servers.exists() or shutil.which(_EXECUTABLE_NAMES.get(client.name, client.name))
    ):
        yield Finding(
            "note", client.title, "Its settings lack Covey.", (f"Run `covey connect {client.name}`.",)
        )


def _check_server_entry(
    client: ClientSpec,
    entry: Mapping[str, Any],
    file: ClientConfigFile,
    state_directory: StateDirectory,
    connect_command: str,
) -> Finding | None:
    if entry.get("enabled") is False or entry.get("disabled") is True:
        return Finding(
            "note", client.title, f"Covey is switched off in {file.path}.", ("Switch it on there.",)
        )
    if "command" not in entry:
        # The client connects over HTTP.
        return None
    if reason := _check_executable(str(entry["command"])):
        return Finding(
            "problem", client.title, f"{file.path} starts {reason}.", (f"Run {connect_command} again.",)
        )
    if not isinstance(arguments := entry.get("args"), list) or "mcp" not in arguments:
        return Finding(
            "problem", client.title, f"{file.path} does not run `covey mcp`.", (f"Run {connect_command}.",)
        )
    env = env if isinstance(env := entry.get("env"), dict) else {}
    root = str(env.get("COVEY_CONFIG_DIR") or "~/.covey")
    configured_directory = StateDirectory(
        os.path.join(root, "spaces", str(env["COVEY_SPACE"]).lower()) if env.get("COVEY_SPACE") else root
    )
    if configured_directory.path != state_directory.path:
        message = f"Its agents join the node in {configured_directory.path}, not this one."
        return Finding("note", client.title, message, (f"To move them here, run {connect_command}.",))
    return None


def _check_executable(command: str) -> str | None:
    """Return why `command` cannot be executed, or None if it can."""
    if "${" in command:
        # The client expands this variable.
        return None
    if (program := shutil.which(command)) is None:
        return f"{command}, which {'cannot be run' if os.path.exists(command) else 'does not exist'}"
    with open(program, "rb") as script:
        first_line = script.readline(1000)
    interpreter = os.fsdecode(first_line[2:].split()[0]) if first_line.startswith(b"#!/") else program
    return None if os.path.exists(interpreter) else f"{command}, whose Python at {interpreter} has gone"


def _check_hooks(
    client: ClientSpec, file: ClientConfigFile | None, state_directory: StateDirectory, connect_command: str
) -> Finding | None:
    if file is None:
        return None
    # Edit in memory only, to detect what would change.
    installer.add_hooks(file, client, state_directory)
    if not file.changes:
        return None
    message = (
        f"It has the tools, but hooks in {file.path} are missing or name another copy of Covey. "
        "Without them, mail waits until the agent next calls a Covey tool."
    )
    return Finding("note", client.title, message, (f"Run {connect_command}.",))
