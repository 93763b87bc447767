"""`covey steer`: sets the user's instructions for the whole team."""

import click
import msgspec

from covey.cli.context import read_stdin_text, require_user
from covey.cli.output import print_line
from covey.client.rpc import RpcClient
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.gdocs import SetSteering


@click.command("steer")
@click.argument("words", metavar="[TEXT]", nargs=-1)
@click.option("--clear", is_flag=True, help="Clear the steering text.")
@click.option("--json", "as_json", is_flag=True, help="Print the steering as JSON.")
def steer_team(words: tuple[str, ...], clear: bool, as_json: bool) -> None:
    """Set or show the instructions for all agents.

    Without TEXT, print the current steering text. `-` reads TEXT from stdin.
    """
    if clear and words:
        raise click.UsageError("Give TEXT or --clear, not both.")
    if clear or words:
        require_user("steer the team")
    text = _read_steering_text(words) if words else "" if clear else None
    with RpcClient(StateDirectory.from_environment()) as client:
        report = client.call(SetSteering(text=text))
    if as_json:
        click.echo(msgspec.json.encode(report))
    elif clear:
        print_line(f"Withdrew the steering. {report.note}".strip())
    elif words:
        print_line("Set the steering. Attached agents get it as mail, and every briefing starts with it.")
        if report.note:
            print_line(report.note)
    else:
        print_line(f"Steering, {report.author}:\n{report.text}" if report.text else "There is no steering.")


def _read_steering_text(words: tuple[str, ...]) -> str:
    text = read_stdin_text() if words == ("-",) else " ".join(words)
    if not text.strip():
        raise CoveyError("The text is blank. To withdraw the steering, use --clear.")
    return text.replace("\r\n", "\n").strip()
