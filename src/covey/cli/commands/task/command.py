"""`covey task`: reads and edits the backlog."""

import click
from msgspec import UNSET

from covey.cli.budget_options import add_budget_options
from covey.cli.commands.agents import complete_agent
from covey.cli.commands.task.add import add_task
from covey.cli.commands.task.delete import delete_tasks
from covey.cli.commands.task.delivery import answer_task, approve_task, retry_task, show_diff
from covey.cli.commands.task.listing import list_tasks, print_run_steps
from covey.cli.commands.task.log import show_transcript
from covey.cli.commands.task.lookup import fetch_task
from covey.cli.commands.task.options import PRIORITY_RANGE, complete_any_task, complete_open_task
from covey.cli.commands.task.render import (
    print_change,
    print_task_details,
)
from covey.cli.commands.task.review import review_task
from covey.cli.context import (
    pass_session,
    read_text_argument,
    split_option_values,
)
from covey.cli.output import print_data, print_json
from covey.client.rpc import RpcReply
from covey.client.session import Session
from covey.errors import CoveyError
from covey.operations.results import TaskChanged
from covey.operations.table import FailTask, UpdateTask
from covey.operations.usage import ListAttempts
from covey.protocol.canonical_json import to_text
from covey.protocol.usage import sum_usage


@click.group("task")
def task_group() -> None:
    """Add, read and change tasks."""


task_group.add_command(add_task)
task_group.add_command(list_tasks)
for delivery_command in (show_diff, review_task, retry_task, answer_task, approve_task):
    task_group.add_command(delivery_command)
task_group.add_command(delete_tasks)
task_group.add_command(show_transcript)


@task_group.command("show")
@click.argument("task_id", metavar="ID", shell_complete=complete_any_task)
@click.option("--result", "only_result", is_flag=True, help="Print only its result, whole.")
@pass_session
def show_task(session: Session, task_id: str, only_result: bool, as_json: bool) -> None:
    """Show one task, or a hub's run or step, in full, with its result."""
    task = fetch_task(session, task_id)
    if only_result:
        if task.more or not (task.status == "done" or task.decision == "acceptance"):
            raise CoveyError(task.more or f'"{task_id}" is {task.status}, so it has no result.')
        result = None if task.result is UNSET else task.result
        if as_json:
            print_json(result)
        elif result is not None:
            print_data(to_text(result))
        return
    if attempts := session.call(ListAttempts(task_id=task.task_id)).attempts:
        task.attempt_history = tuple(attempts)
        task.usage = task.usage or sum_usage(attempt.usage for attempt in attempts)
    if as_json:
        print_json(task)
    else:
        from covey.operations.work import ListTeam

        print_task_details(task, {each.node_id: each.name for each in session.call(ListTeam()).machines})
        if task.role == "run":
            print_run_steps(session, task)


@task_group.command("edit")
@click.argument("task_id", metavar="ID", shell_complete=complete_open_task)
@click.option("--title", help="A new title.")
@click.option("-d", "--detail", help="A new detail. `-` reads it from stdin.")
@click.option("-p", "--priority", type=PRIORITY_RANGE, metavar="N", help="9 goes first.")
@click.option(
    "--after",
    "--deps",
    multiple=True,
    metavar="ID",
    shell_complete=complete_any_task,
    help='The tasks to finish first, in place of those it has. "" for none.',
)
@click.option(
    "--for", "assignee", metavar="AGENT", shell_complete=complete_agent, help='Move it. "" frees it.'
)
@click.option("--pause/--resume", "paused", default=None, help="Keep it from being handed out, or stop that.")
@click.option("--progress", help="A note for whoever continues it.")
@add_budget_options("Stop the task", allow_zero=True)
@pass_session
def edit_task(
    session: Session,
    task_id: str,
    title: str | None,
    detail: str | None,
    priority: int | None,
    after: tuple[str, ...],
    assignee: str | None,
    paused: bool | None,
    progress: str | None,
    max_cost_usd: float | None,
    max_tokens: int | None,
    as_json: bool,
) -> None:
    """Change an open task. Its holder is told.

    A hub's run or step gets --detail as an instruction. A run also takes --max-cost and --max-tokens.
    """
    operation = UpdateTask(
        task_id=task_id,
        title=title,
        detail=detail and read_text_argument(detail),
        priority=priority,
        deps=(split_option_values(after) or []) if after else None,
        assignee=assignee,
        paused=paused,
        progress=progress,
        max_cost_usd=max_cost_usd,
        max_tokens=max_tokens,
    )
    if operation == UpdateTask(task_id=task_id):
        raise click.UsageError("Nothing to change. `covey task edit --help` lists the options.")
    print_change(session.send_request(operation), as_json)


@task_group.command("cancel")
@click.argument("task_ids", nargs=-1, required=True, metavar="ID...", shell_complete=complete_open_task)
@click.option("--reason", default="no longer wanted", help="Why, for its holder and the record.")
@pass_session
def cancel_tasks(session: Session, task_ids: tuple[str, ...], reason: str, as_json: bool) -> None:
    """Withdraw tasks or a hub's runs, even from the agents that hold them. With --json, one task a line.

    One that has failed stays failed, and no longer needs you.
    """
    # Check every id first, so that one invalid id cancels nothing.
    tasks = [fetch_task(session, task_id) for task_id in task_ids]
    for task_id, task in zip(task_ids, tasks, strict=True):
        if task.status == "done":
            raise CoveyError(f'"{task_id}" is already done. Nothing was cancelled.')
        if task.role not in ("", "run") and not task.held_by_you:
            message = f'"{task_id}" is a step, and a hub cancels only whole runs. Nothing was cancelled.'
            raise CoveyError(message, code="not_a_run", hint="`covey task list` shows its run.")
    for task in tasks:
        if task.status == "failed":
            from covey.operations.work import DismissFailure

            dismissal = session.send_request(DismissFailure(task_id=task.task_id))
            reply = RpcReply(TaskChanged(task=task), dismissal.text, [])
        else:
            reply = session.send_request(FailTask(task_id=task.task_id, reason=reason, outcome="cancelled"))
        print_change(reply, as_json)
