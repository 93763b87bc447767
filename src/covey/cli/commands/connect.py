"""`covey connect`: configures an MCP client to use the node."""

import json
import shlex
from pathlib import Path

import click

from covey.cli.output import print_line
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.integrations import installer
from covey.integrations.clients import CLIENT_ALIASES, CLIENTS, ClientSpec
from covey.integrations.config_file import ClientConfigFile


@click.command("connect", epilog=f"CLIENT is one of: {', '.join(CLIENTS)}.")
@click.argument(
    "client", required=False, shell_complete=lambda _c, _p, typed: [n for n in CLIENTS if n.startswith(typed)]
)
@click.option(
    "--project", is_flag=True, help="Edit this directory's settings instead of the user-level ones."
)
@click.option("--dry-run", is_flag=True, help="Show the changes without writing them.")
@click.option("--remove", is_flag=True, help="Remove Covey's entries from the settings.")
def connect_client(client: str | None, project: bool, dry_run: bool, remove: bool) -> None:
    """Add Covey's tools and hooks to a client.

    With no CLIENT, print the block that adds the tools to any MCP client's settings.
    """
    state_directory = StateDirectory.from_environment()
    if client is None:
        if project or dry_run or remove:
            raise CoveyError(f"Name the client: {', '.join(CLIENTS)}.")
        click.echo(
            json.dumps({"mcpServers": {installer.SERVER_NAME: build_server_entry(state_directory)}}, indent=2)
        )
        return
    client_spec = _lookup_client(client)
    changed = _edit_config_files(client_spec, state_directory, Path.cwd() if project else None, remove)
    for file in changed:
        if dry_run:
            print_line("\n  ".join([f"In {file.path}:", *file.changes]))
        else:
            file.save_changes()
            print_line(f"{'Wrote' if file.edited_text else 'Deleted'} {file.path}")
    if not changed:
        scope = "this directory's" if project else "your"
        print_line(f"Covey is {'not' if remove else 'already'} in {scope} settings for {client_spec.title}.")
    elif dry_run:
        print_line("Nothing was changed.")
    elif not remove:
        print_line(f"Connected {client_spec.title}. {client_spec.next_step}")
        if project:
            print_line("These settings name this machine's copy of Covey, so keep them out of commits.")


def build_server_entry(state_directory: StateDirectory) -> dict[str, object]:
    command, *arguments = installer.get_covey_command()
    return {
        "command": command,
        "args": [*arguments, "mcp"],
        "env": {"COVEY_CONFIG_DIR": state_directory.path},
    }


def format_attach_instructions(state_directory: StateDirectory) -> str:
    env = (
        ""
        if installer.is_default_directory(state_directory)
        else f"COVEY_CONFIG_DIR={shlex.quote(state_directory.path)} "
    )
    return (
        "Connect your agents, then open as many sessions as you like:\n"
        f"  {env}covey connect CLIENT\n"
        f"CLIENT is one of {', '.join(CLIENTS)}.\n"
        "For any other, add the block that `covey connect` prints to its MCP settings.\n\n"
        "To work with another machine, run `covey invite`."
    )


def _lookup_client(raw_name: str) -> ClientSpec:
    name = "-".join(raw_name.lower().replace("_", " ").split())
    if client_spec := CLIENTS.get(CLIENT_ALIASES.get(name, name)):
        return client_spec
    raise CoveyError(
        f"Covey cannot set up {raw_name!r} itself. It knows {', '.join(CLIENTS)}. "
        "For any other client, add the block that `covey connect` prints to its MCP settings."
    )


def _edit_config_files(
    client_spec: ClientSpec, state_directory: StateDirectory, project: Path | None, remove: bool
) -> list[ClientConfigFile]:
    servers, hooks = installer.open_config_files(client_spec, project)
    if remove:
        installer.remove_server(servers, client_spec)
    else:
        installer.add_server(servers, client_spec, state_directory)
    if hooks and remove:
        installer.remove_hooks(hooks, client_spec)
    elif hooks:
        installer.add_hooks(hooks, client_spec, state_directory)
    changed = [
        file for file in dict.fromkeys([servers, hooks]) if file and file.edited_text != file.original_text
    ]
    for file in changed:
        file.check_writable()
    return changed
