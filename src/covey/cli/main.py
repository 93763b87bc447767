"""The command table. A command's module is imported only when it runs, which keeps start-up short."""

import gc
import importlib
import os
import sys

import click
from msgspec.structs import replace

from covey import __version__
from covey.cli.invocation import current_invocation, describe_own_process
from covey.cli.output import format_error
from covey.errors import CoveyError

# The sections of `covey --help`. Each command maps to "module:attribute" under covey.cli.commands.
COMMAND_SECTIONS = {
    "Tasks and workers": {
        "init": "init:initialize_project",
        "task": "task.command:task_group",
        "work": "work:run_workers",
        "merge": "merge:merge_tasks",
        "swarm": "swarm.command:run_swarm",
        "demo": "demo:run_demo",
    },
    "Monitoring and steering": {
        "ui": "ui:open_ui",
        "top": "top.command:show_top",
        "report": "report:show_report",
        "agents": "agents:list_agents",
        "log": "log:show_log",
        "usage": "usage:show_usage",
        "notify": "notify:notify_group",
        "steer": "steer:steer_team",
        "doc": "gdocs:doc_group",
    },
    "Messages and shared state": {
        "say": "messages:send_message",
        "ask": "messages:ask_question",
        "inbox": "messages:show_inbox",
        "get": "state:get_value",
        "set": "state:set_value",
    },
    "The node": {
        "up": "node:bring_up_node",
        "start": "node:start_node",
        "stop": "node:stop_node",
        "status": "node:show_status",
        "service": "service.command:service_group",
        "doctor": "doctor.command:run_doctor",
        "config": "config:config_group",
        "import": "transfer:import_p2pa",
        "export": "transfer:export_state",
    },
    "Other machines": {
        "invite": "invites:create_invite",
        "join": "invites:redeem_invite",
        "pair": "peers:pair_node",
        "peers": "peers:peers_group",
        "auth": "config:set_auth_mode",
    },
    "The hub": {
        "hub": "hub.membership:hub_group",
        "sealed": "sealed.command:sealed_group",
    },
    "Client and shell integration": {
        "connect": "connect:connect_client",
        "mcp": "node:serve_mcp",
        "hook": "hook:handle_hook",
        "completion": "completion:print_completion_script",
    },
}
COMMANDS = {name: target for section in COMMAND_SECTIONS.values() for name, target in section.items()}


def load_command(name: str) -> click.Command:
    module, _, attribute = COMMANDS[name].partition(":")
    command: click.Command = getattr(importlib.import_module(f"covey.cli.commands.{module}"), attribute)
    return command


class LazyGroup(click.Group):
    """A group that imports each command in `COMMANDS` on first use."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command = load_command(cmd_name)
        # The entry point disabled GC for the imports.
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] == "help" and not ctx.resilient_parsing:
            self.main([*args[1:], "--help"], prog_name="covey")
        try:
            return super().resolve_command(ctx, args)
        # click would suggest only among the commands that are already imported.
        except click.NoSuchCommand:
            raise click.NoSuchCommand(args[0], possibilities=COMMANDS, ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands by section. Each first sentence is wrapped, where click would truncate it."""
        name_width = max(map(len, COMMANDS))
        for title, names in COMMAND_SECTIONS.items():
            rows = [
                (name.ljust(name_width), command.get_short_help_str(200))
                for name in names
                if (command := self.get_command(ctx, name))
            ]
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group("covey", cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--space", metavar="NAME", help="Use a separate node, with its own identity, peers and data.")
@click.version_option(__version__, message="covey %(version)s")
def root_group(space: str | None) -> None:
    """Coordinate the AI agents that you already run, with shared tasks, state and messages."""
    if space is not None:
        os.environ["COVEY_SPACE"] = space


def run_cli(repeated_nonce: str = "") -> None:
    """Run the command line, and convert errors to a message and an exit status.

    `repeated_nonce` is given if the command was forwarded with it, and the node then stopped.
    """
    if repeated_nonce:
        current_invocation.set(replace(describe_own_process(), nonce=repeated_nonce, is_repeat=True))
    try:
        # On Windows, click would expand globs and variables, and so could put a secret into a task's title.
        sys.exit(root_group.main(prog_name="covey", standalone_mode=False, windows_expand_args=False))
    except click.exceptions.NoArgsIsHelpError as help_request:
        click.echo(help_request.format_message())
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        sys.exit(f"covey error: {error.format_message()}")
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else error
        sys.exit(format_error(message))
    except CoveyError as error:
        sys.exit(format_error(error))
