"""`covey task add`: adds one task, or imports a task file."""

import os
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from covey.cli.budget_options import add_budget_options
from covey.cli.commands.agents import complete_agent
from covey.cli.commands.task.options import PRIORITY_RANGE, complete_any_task
from covey.cli.commands.task.render import format_task_note, print_change
from covey.cli.context import (
    pass_session,
    read_text_argument,
    split_option_values,
)
from covey.cli.invocation import get_invocation, require_local_process
from covey.cli.output import print_json, print_line, print_table, print_warning, sanitize_text
from covey.client.session import Session
from covey.operations.table import CreateTask

if TYPE_CHECKING:
    from covey.taskfile.models import TaskFile

FORMAT_NAMES = ["markdown", "csv", "jsonl", "speckit", "kiro", "openspec", "taskmaster", "beads", "backlog"]
FORMAT_NAMES += ["github", "jira", "linear"]
"""The keys of `taskfile.parser.FORMATS`, which is too slow to import for every `covey task` command."""


@click.command("add")
@click.argument("words", nargs=-1, metavar="[TITLE]")
@click.option("-d", "--detail", help="What to do, in up to 100,000 characters. `-` reads it from stdin.")
@click.option("--id", "task_id", help="Default: made from the title.")
@click.option(
    "--after",
    "--deps",
    multiple=True,
    metavar="ID",
    shell_complete=complete_any_task,
    help="A task to finish first.",
)
@click.option("--needs", multiple=True, metavar="CAP", help="A capability that its agent must have.")
@click.option("-p", "--priority", type=PRIORITY_RANGE, metavar="N", help="9 goes first. Default: 5.")
@click.option(
    "--reserve", multiple=True, metavar="PATH", help="A file, directory or glob to reserve for its holder."
)
@click.option(
    "--for", "assignee", metavar="AGENT", shell_complete=complete_agent, help="Only for this agent."
)
@click.option(
    "--replaces", metavar="ID", shell_complete=complete_any_task, help="A task that this redoes or splits."
)
@click.option("--anywhere", is_flag=True, help="Offer it outside this git repository too.")
@add_budget_options("Stop the task")
@click.option(
    "-f",
    "--file",
    "path",
    type=click.Path(exists=True, allow_dash=True),
    help="Add every task in a checklist, a table or another tool's plan or export. `-` is stdin.",
)
@click.option(
    "--format",
    "file_format",
    type=click.Choice(FORMAT_NAMES),
    metavar="NAME",
    help=f"The file's format, if its content and name do not identify it: {', '.join(FORMAT_NAMES)}.",
)
@click.option(
    "--plain", is_flag=True, help="Read the file as Covey's own format, even if it looks like a tool's."
)
@click.option("--tag", metavar="NAME", help="The Task Master tag to read. Default: the current one.")
@click.option(
    "--again", is_flag=True, help="Add the file's rows that have no id even if they were finished before."
)
@click.option("--dry-run", is_flag=True, help="Check the file and show its tasks, but add none.")
@pass_session
def add_task(
    session: Session,
    words: tuple[str, ...],
    detail: str | None,
    task_id: str | None,
    after: tuple[str, ...],
    needs: tuple[str, ...],
    priority: int | None,
    reserve: tuple[str, ...],
    assignee: str | None,
    replaces: str | None,
    anywhere: bool,
    max_cost_usd: float | None,
    max_tokens: int | None,
    path: str | None,
    file_format: str | None,
    plain: bool,
    tag: str | None,
    again: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Add a task, or a file of them. With --file, the other options apply to each of its tasks."""
    if path and (words or task_id or detail or replaces):
        raise click.UsageError("--file cannot go with a title, --id, --detail or --replaces.")
    if not path and (dry_run or again or file_format or plain or tag or not "".join(words).strip()):
        raise click.UsageError(
            "--format, --plain, --tag, --again and --dry-run need --file."
            if words
            else "Give a title, or --file."
        )
    operation = CreateTask(
        title=" ".join(words),
        detail=detail and read_text_argument(detail),
        task_id=task_id,
        deps=split_option_values(after),
        needs=split_option_values(needs),
        priority=priority,
        files=list(reserve) or None,
        assignee=assignee or "",
        replaces=replaces,
        anywhere=anywhere,
        max_cost_usd=max_cost_usd,
        max_tokens=max_tokens,
    )
    if path:
        require_local_process()
        task_file = _read_task_file(path, file_format, tag or "", is_plain=plain)
        _import_task_file(session, task_file, operation, again=again, dry_run=dry_run, as_json=as_json)
    else:
        print_change(session.create_task(operation, get_invocation().nonce), as_json)


def _read_task_file(path: str, file_format: str | None, tag: str, *, is_plain: bool) -> TaskFile:
    from covey.taskfile.parser import FORMATS, parse_task_directory, parse_task_file

    try:
        if path != "-" and os.path.isdir(path):
            task_file = parse_task_directory(path)
        else:
            with click.open_file(path, "rb") as source:
                task_file = parse_task_file(source, path, file_format, tag=tag, is_plain=is_plain)
    except OSError as error:
        raise click.FileError(error.filename or path, error.strerror) from None
    label = FORMATS[task_file.format].label
    if tag and task_file.format != "taskmaster":
        raise click.UsageError(f"--tag needs a Task Master file, and {task_file.name} was read as {label}.")
    click.echo(sanitize_text(f"Read {task_file.name} as {label}."), err=True)
    return task_file


def _import_task_file(
    session: Session, task_file: TaskFile, defaults: CreateTask, *, again: bool, dry_run: bool, as_json: bool
) -> None:
    from covey.taskfile.importer import apply_import, plan_import

    plan = plan_import(session, task_file, defaults, again=again)
    for warning in plan.warnings:
        print_warning(warning)
    if not dry_run:
        apply_import(session, plan)
    if as_json:
        print_json(plan.build_previews())
        return
    if plan.additions:
        print_table(
            [
                [task.task_id, task.title, format_task_note(replace(task, blocked_by=task.deps))]
                for task in plan.build_previews()
            ]
        )
    counts = [f"{'Would add' if dry_run else 'Added'} {len(plan.additions):,}"]
    counts += [f"{plan.existing_count:,} already in the backlog"] * bool(plan.existing_count)
    counts += [f"{len(plan.updates):,} of those now waiting for a new task"] * bool(plan.updates)
    counts += [f"{plan.finished_count:,} finished before"] * bool(plan.finished_count)
    counts += [f"{plan.marked_done_count:,} marked as done in the file"] * bool(plan.marked_done_count)
    print_line("; ".join(counts) + ".")
