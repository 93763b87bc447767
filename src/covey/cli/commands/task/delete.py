"""`covey task delete`: erases tasks on every node."""

import sys

import click

from covey.cli.commands.task.lookup import fetch_task
from covey.cli.commands.task.options import complete_any_task
from covey.cli.context import pass_session, strip_model_notes
from covey.cli.output import print_json, print_line, print_warning, sanitize_text
from covey.client.session import Session


@click.command("delete")
@click.argument("task_ids", nargs=-1, required=True, metavar="ID...", shell_complete=complete_any_task)
@click.option("-y", "--yes", is_flag=True, help="Do not ask at a terminal.")
@pass_session
def delete_tasks(session: Session, task_ids: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Erase the text, results and unmerged commits of tasks on every node. This cannot be undone.

    A hub's run that has ended also loses its bundles and other files on the hub.
    """
    from covey.operations.deletion import DeleteTasks

    if not yes and sys.stdin.isatty() and sys.stderr.isatty():
        for task in [fetch_task(session, task_id) for task_id in task_ids]:
            click.echo(sanitize_text(f"{task.task_id}  {' '.join(task.title.split())}"), err=True)
        pronoun = "it" if len(task_ids) == 1 else "these"
        click.confirm(f"Erase {pronoun} on every node? This cannot be undone.", abort=True, err=True)
    result = session.send_request(DeleteTasks(task_ids=list(task_ids))).result
    if as_json:
        print_json(strip_model_notes(result))
    else:
        print_line(f"Deleted {', '.join(result.deleted)}. Other nodes erase their copies as they sync.")
        for name in result.hub_runs:
            print_line(f"The hub has deleted the files of {name}. It keeps the goal, plan and answers.")
        for name in result.pending_hub_runs:
            print_line(f"The hub cannot be reached. It deletes the files of {name} when it can be.")
        for kept in result.kept:
            print_line(kept.describe())
        for unreachable in result.unreachable:
            print_line(unreachable.describe())
    if result.copies:
        print_warning(
            f"Other tasks repeat its text. To erase them: covey task delete {' '.join(result.copies)}"
        )
    if result.stranded:
        print_warning(f"That strands {', '.join(result.stranded)}.")
