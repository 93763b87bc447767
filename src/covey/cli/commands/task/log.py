"""`covey task log`."""

import click

from covey.cli.commands.task.options import complete_any_task
from covey.cli.context import pass_session
from covey.client.session import Session


@click.command("log")
@click.argument("task_id", metavar="ID", shell_complete=complete_any_task)
@click.option(
    "-f", "--follow", is_flag=True, help="Keep printing, through later attempts, until the task ends."
)
@click.option(
    "--attempt",
    "attempt_number",
    type=click.IntRange(1),
    metavar="N",
    help="Which attempt. Default: the latest.",
)
@click.option("-a", "--all", "show_all", is_flag=True, help="Print a long transcript from its start.")
@pass_session
def show_transcript(
    session: Session, task_id: str, follow: bool, attempt_number: int | None, show_all: bool, as_json: bool
) -> None:
    """Show an attempt's prompts, messages, tool calls, edits and checks. With --json, one entry a line."""
    from covey.cli.commands.task.transcript_follower import TranscriptFollower
    from covey.cli.commands.task.transcript_printer import JsonPrinter, TextPrinter

    follower = TranscriptFollower(
        session, task_id, JsonPrinter() if as_json else TextPrinter(), show_all=show_all or as_json
    )
    if follow:
        follower.follow_attempts(attempt_number)
    else:
        follower.print_attempt(attempt_number)
