"""`covey merge`."""

import contextlib
import os
from typing import TYPE_CHECKING

import click

from covey.cli.commands.task.options import complete_any_task
from covey.cli.context import pass_session
from covey.cli.output import print_json, print_line
from covey.cli.progress import Interruption, log_progress
from covey.client.session import Session
from covey.errors import CoveyError

if TYPE_CHECKING:
    from covey.merge_queue.report import MergeReport


@click.command("merge")
@click.argument("task_ids", nargs=-1, metavar="[TASK...]", shell_complete=complete_any_task)
@click.option("--check", metavar="CMD", help="A shell command that must pass. Default: from covey.toml.")
@click.option(
    "--setup", metavar="CMD", help="A shell command that prepares a worktree. Default: from covey.toml."
)
@click.option("--squash", is_flag=True, help="Make one commit for each task.")
@click.option(
    "--pr", "pull_request", is_flag=True, help="Push the result and open a pull request with gh instead."
)
@click.option(
    "--dry-run", is_flag=True, help="Show the order and the conflicts, but check and change nothing."
)
@pass_session
def merge_tasks(
    session: Session,
    task_ids: tuple[str, ...],
    check: str | None,
    setup: str | None,
    squash: bool,
    pull_request: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Check finished tasks together, and merge them into the target branch.

    Without TASK, it takes every finished task of this repository. A conflict or a failed check becomes a fix
    task for `covey work`.
    """
    from covey.git.command import OperationStopped
    from covey.git.repository import Repository
    from covey.merge_queue.queue import MergeOptions, MergeQueue
    from covey.project.project import Project, load_config
    from covey.system.process_runner import ProcessRunner

    if not dry_run:
        _import_runs(session, task_ids)
    state_directory = session.state_directory
    options = MergeOptions(task_ids=task_ids, squash=squash, pull_request=pull_request, dry_run=dry_run)
    with contextlib.closing(ProcessRunner()) as runner:
        repository = Repository(os.getcwd(), runner)
        config = load_config(repository, state_directory, log_progress, check=check, setup=setup)
        project = Project(repository, config, state_directory, log_progress)
        interruption = Interruption()
        try:
            report = MergeQueue(project, session, options, log_progress, interruption.has_occurred).run()
        except OperationStopped:
            log_progress("interrupted; run it again to continue")
            return interruption.exit_status
    if as_json:
        print_json(report)
    else:
        _print_report(report, is_dry_run=dry_run)
    has_failed = report.has_failures or not report.unmerged.keys().isdisjoint(task_ids)
    return int(has_failed and not dry_run)


def _import_runs(session: Session, task_ids: tuple[str, ...]) -> None:
    """Add the task of each named run that was accepted while no `covey swarm` was following it."""
    from covey.protocol.run_names import is_run_name

    for task_id in filter(is_run_name, task_ids):
        try:
            session.get_task(task_id)
        except CoveyError as error:
            if error.code != "task_not_found":
                raise
            from covey.cli.commands.swarm.follower import open_follower

            with open_follower(None, auto_confirm=False, as_json=False, should_merge=True) as follower:
                follower.import_accepted_run(follower.resolve_goal_id(task_id))


def _print_report(report: MergeReport, *, is_dry_run: bool) -> None:
    task_list = ", ".join(report.merged)
    if not report.merged:
        print_line(f"Nothing {'can be merged' if report.unmerged else 'to merge'} into {report.target}.")
    elif is_dry_run:
        print_line(f"Would check and merge into {report.target}, in this order: {task_list}.")
    elif report.pull_request:
        print_line(f"Checked {task_list}, and opened {report.pull_request}")
    else:
        print_line(f"Merged into {report.target}, now at {report.head[:12]}: {task_list}.")
    for task_id, task in report.unmerged.items():
        print_line(f"Not merged: {task_id}: {task.reason}.")
    if report.target_failure:
        print_line(
            f"\n{report.target} fails the check by itself, so no task is blamed:\n{report.target_failure}"
        )
    if any(task.fix_task_id for task in report.unmerged.values()):
        print_line("`covey work --merge` runs the fix tasks and merges them.")
