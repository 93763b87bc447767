"""`covey hook`. Its usual argument forms bypass this module: see `covey.__main__`."""

import click

from covey.client.hook_adapters import HOOK_ADAPTERS, HOOK_EVENTS
from covey.client.hook_runner import run_hook


@click.command("hook")
@click.argument("client", type=click.Choice(list(HOOK_ADAPTERS)))
@click.argument("moment", type=click.Choice(HOOK_EVENTS))
@click.option("--folder", metavar="PATH", help="The node's state directory, if not the default.")
def handle_hook(client: str, moment: str, folder: str | None) -> None:
    """Handle a client's hook event from stdin. `covey connect` installs this command."""
    run_hook(client, moment, folder)
