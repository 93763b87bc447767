"""`covey swarm`."""

import math
from pathlib import Path
from typing import get_args

import click

from covey.cli.budget_options import add_budget_options
from covey.operations.hub import Mode


@click.command("swarm")
@click.argument("goal", required=False)
@click.option(
    "--mode",
    type=click.Choice(get_args(Mode), case_sensitive=False),
    help="The collaboration mode.  [default: auto]",
)
@click.option(
    "--bounty",
    type=click.FloatRange(0, 10**9),
    metavar="N",
    help="The credits to pay for an accepted answer.",
)
@click.option(
    "--file",
    "paths",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A file or directory to attach to the goal.",
)
@click.option(
    "--dry-run", is_flag=True, help="List the files that --file would send and skip, and send nothing."
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory for the agents' output files.  [default: swarm-ID]",
)
@click.option(
    "-y", "--yes", is_flag=True, help="Confirm the plan, and accept the answer unless it failed its review."
)
@click.option(
    "--merge",
    "should_merge",
    is_flag=True,
    help="Merge the accepted result of a repository run into the target branch.",
)
@add_budget_options("Pause the run", allow_zero=True)
@click.option("--json", "as_json", is_flag=True, help="Print the whole run as JSON instead of the answer.")
@click.option(
    "--resume",
    metavar="ID",
    help="Follow an earlier goal. Accepts the short ID in its output directory's name.",
)
@click.option(
    "--retry", metavar="ID", help="Resume a goal that failed or expired, and keep its finished steps."
)
@click.option("--cancel", metavar="ID", help="Cancel an earlier goal.")
@click.option("--list", "wants_list", is_flag=True, help="List your goals.")
def run_swarm(
    goal: str | None,
    mode: str | None,
    bounty: float | None,
    paths: tuple[Path, ...],
    dry_run: bool,
    out: Path | None,
    yes: bool,
    should_merge: bool,
    max_cost_usd: float | None,
    max_tokens: int | None,
    as_json: bool,
    resume: str | None,
    retry: str | None,
    cancel: str | None,
    wants_list: bool,
) -> int:
    """Have the hub's agents plan, build, review and merge GOAL, and print the answer.

    In an initialised repository, and without --file, they change the code, starting from the current commit,
    and the result is a checked branch.

    The goal keeps running after this command exits. The exit status is 3 if it still needs your decision.
    """
    if [goal, resume, retry, cancel, wants_list or None].count(None) != 4:
        raise click.UsageError("Give one of: a goal in quotes, --resume ID, --retry ID, --cancel ID, --list.")
    if goal is None and (mode or bounty is not None or paths):
        raise click.UsageError("--mode, --bounty and --file are for a new goal.")
    has_limits = (max_cost_usd, max_tokens) != (None, None)
    if has_limits and goal is None and resume is None and retry is None:
        raise click.UsageError("--max-cost and --max-tokens are for a new goal, --resume or --retry.")
    if goal is not None and 0 in (max_cost_usd, max_tokens):
        raise click.UsageError("A new goal's --max-cost and --max-tokens must be above 0.")
    if dry_run and not paths:
        raise click.UsageError("--dry-run needs --file.")
    if bounty and math.isnan(bounty):
        raise click.BadParameter("nan is not a number of credits.", param_hint="--bounty")
    if should_merge and (paths or wants_list or cancel is not None):
        raise click.UsageError("--merge cannot go with --file, --cancel or --list.")
    from covey.cli.commands.swarm.attachments import describe_selection, select_files
    from covey.cli.commands.swarm.follower import open_follower
    from covey.cli.output import sanitize_text
    from covey.hub_connector.goals import build_goal
    from covey.protocol.usage import Budget

    request = None if goal is None else build_goal(goal, mode or "auto", bounty or 0)
    if request:
        selection = select_files(paths)
        if description := sanitize_text(describe_selection(selection, is_complete=dry_run)):
            click.echo(description, err=not dry_run)
        if dry_run:
            return 0
        request.attachments, request.ignore_rules = selection.attachments, selection.ignore_rules
        request.confirm_plan = not yes
        request.budget = Budget(max_cost_usd or 0, max_tokens or 0)
    with open_follower(out, auto_confirm=yes, as_json=as_json, should_merge=should_merge) as follower:
        if wants_list:
            return follower.list_goals()
        if cancel is not None:
            return follower.cancel_goal(follower.resolve_goal_id(cancel))
        if retry is not None:
            resume = follower.retry_goal(follower.resolve_goal_id(retry))
        if resume is not None and has_limits:
            follower.change_budget(follower.resolve_goal_id(resume), max_cost_usd, max_tokens)
        return follower.follow_goal(
            follower.submit_goal(request) if request else follower.resolve_goal_id(resume or "")
        )
