"""Adds and removes Covey's MCP server and hooks in a client's config."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.integrations.clients import ClientSpec, ConfigPaths, HookSpec
from covey.integrations.config_file import ClientConfigFile
from covey.integrations.jsonc import KeyPath
from covey.system.app_paths import quote_command

SERVER_NAME = "covey"


def get_covey_command() -> list[str]:
    """Return the command with an absolute path, since clients start servers with their own PATH."""
    script = shutil.which("covey", path=sysconfig.get_path("scripts"))
    return [script] if script else [sys.executable, "-P", "-m", "covey"]


def is_default_directory(state_directory: StateDirectory) -> bool:
    return state_directory.path == StateDirectory(os.path.join("~", ".covey")).path


def open_config_files(
    client: ClientSpec, project: Path | None
) -> tuple[ClientConfigFile, ClientConfigFile | None]:
    """Return the servers file and hooks file of `client`, which may be one object.

    Open those of `project`, or the user's if it is None.
    """
    if project is None:
        paths = client.get_user_paths()
    elif project_paths := client.project_paths:
        paths = ConfigPaths(
            project / project_paths.servers, project_paths.hooks and project / project_paths.hooks
        )
    else:
        raise CoveyError(f"{client.title} has no settings for a project. Leave out --project.")
    servers = ClientConfigFile(paths.servers)
    if paths.hooks is None:
        return servers, None
    return servers, servers if paths.hooks == paths.servers else ClientConfigFile(paths.hooks)


def add_server(file: ClientConfigFile, client: ClientSpec, state_directory: StateDirectory) -> None:
    """Add or update the server entry in `file`. Keep the user's additions, such as `--as NAME` or a tool
    policy.
    """
    path = client.servers_key, SERVER_NAME
    old_entry, old_env, old_arguments = (
        file.get_table(*path),
        file.get_table(*path, "env"),
        file.get_list(*path, "args"),
    )
    if old_entry and "command" not in old_entry:
        raise CoveyError(
            f'{file.path} has a server "{SERVER_NAME}" that is no command. Rename or remove it first.'
        )
    command, *arguments = get_covey_command()
    user_arguments = old_arguments[old_arguments.index("mcp") + 1 :] if "mcp" in old_arguments else []
    entry: dict[str, object] = {"command": command, "args": [*arguments, "mcp", *user_arguments]}
    for key, value in client.server_options.items():
        entry[key] = (
            list(dict.fromkeys([*file.get_list(*path, key), *value])) if isinstance(value, list) else value
        )
    if not old_entry:
        # Write a new entry in one edit, since each edit parses the whole file again.
        file.set_value(path, entry)
    for key, value in entry.items():
        file.set_value((*path, key), value)
    # The directory already includes the space, so an inherited COVEY_SPACE must not be applied again.
    directory_env = {"COVEY_CONFIG_DIR": state_directory.path, "COVEY_SPACE": ""}
    for name, text in {
        **client.server_env,
        **({} if is_default_directory(state_directory) else directory_env),
    }.items():
        file.set_value((*path, "env", name), text)
    for name in directory_env.keys() & old_env.keys() if is_default_directory(state_directory) else ():
        file.remove_value((*path, "env", name))


def remove_server(file: ClientConfigFile, client: ClientSpec) -> None:
    if SERVER_NAME in file.get_table(client.servers_key):
        file.remove_value((client.servers_key, SERVER_NAME))


def add_hooks(file: ClientConfigFile, client: ClientSpec, state_directory: StateDirectory) -> None:
    if client.hook_file_version and "version" not in file.get_table():
        file.set_value(("version",), client.hook_file_version)
    for hook in client.hooks:
        argv = [*get_covey_command(), "hook", client.name, hook.hook_event]
        argv += [] if is_default_directory(state_directory) else ["--folder", state_directory.path]
        command = quote_command(argv, prefers_bash=client.prefers_bash)
        if hook_path := next(_find_installed_hooks(file, client, hook), None):
            # Update in place: Codex ties its trust in a hook to the hook's position.
            file.set_value((*hook_path, "command"), command)
            continue
        matcher = {"matcher": client.build_edit_matcher()} if hook.hook_event == "edit" else {}
        handler = {"type": "command", "command": command, "timeout": client.hook_timeout, **hook.options}
        entry = {**matcher, "hooks": [handler]} if client.groups_hooks else {**matcher, **handler}
        file.set_value(("hooks", hook.client_event, len(file.get_list("hooks", hook.client_event))), entry)


def remove_hooks(file: ClientConfigFile, client: ClientSpec) -> None:
    for hook in client.hooks:
        while hook_path := next(_find_installed_hooks(file, client, hook), None):
            is_alone_in_group = client.groups_hooks and len(file.get_list(*hook_path[:-1])) == 1
            file.remove_value(hook_path[:-2] if is_alone_in_group else hook_path)
    if file.edited_text != file.original_text and file.get_table() == {"version": client.hook_file_version}:
        file.remove_value(("version",))


def _find_installed_hooks(file: ClientConfigFile, client: ClientSpec, hook: HookSpec) -> Iterator[KeyPath]:
    """Yield each key path of `hook` in `file`, whichever Covey executable and state directory it names."""
    command_pattern = re.compile(
        rf"""covey(\.exe)?['"]? '?hook'? '?{client.name}'? '?{hook.hook_event}\b""", re.IGNORECASE
    )
    for index, entry in enumerate(file.get_list("hooks", hook.client_event)):
        handlers: dict[KeyPath, object] = {("hooks", hook.client_event, index): entry}
        if client.groups_hooks:
            group = "hooks", hook.client_event, index, "hooks"
            handlers = {
                (*group, handler_index): handler
                for handler_index, handler in enumerate(file.get_list(*group))
            }
        for path, handler in handlers.items():
            if isinstance(handler, dict) and command_pattern.search(str(handler.get("command"))):
                yield path
