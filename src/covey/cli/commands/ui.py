"""`covey ui`."""

import click

from covey.cli.context import require_user
from covey.cli.output import print_line
from covey.client.rpc import RpcClient
from covey.config import endpoint
from covey.config.state_directory import StateDirectory
from covey.operations.ui import CreateSignInLink


@click.command("ui")
@click.option("--no-browser", is_flag=True, help="Only print the sign-in link.")
def open_ui(no_browser: bool) -> None:
    """Watch, answer and review in a browser.

    It prints a link that signs one browser in, and opens it. The node serves the pages, on loopback only.
    """
    require_user("open the pages")
    with RpcClient(StateDirectory.from_environment()) as client:
        link = client.call(CreateSignInLink(environment=endpoint.encode_environment()))
    print_line(link)
    if not no_browser:
        from covey.system.browser import open_browser

        if not open_browser(link):
            click.echo("No browser was opened. Open the link in one on this machine.", err=True)
