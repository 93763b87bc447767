"""`covey work`."""

import contextlib
import math
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from covey.cli.budget_options import add_budget_options
from covey.cli.progress import Interruption, log_progress

if TYPE_CHECKING:
    from covey.worker.options import WorkerOptions
    from covey.worker.pool import WorkerPool

_MAX_MODEL_LENGTH = 64
_DEFAULT_STALL_TIMEOUT_SECONDS = 600
_PRESET_NAMES = ("claude", "codex", "gemini")
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


class Duration(click.ParamType[float]):
    """A number of seconds, or a number with a unit."""

    name = "duration"

    def __init__(self, *, allow_zero: bool = False, max_seconds: float = math.inf) -> None:
        self._allow_zero = allow_zero
        self._max_seconds = max_seconds

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d{1,2})?|\d+\.) ?([smhd]?)", str(value).strip().lower())
        if match is None:
            self.fail(f"{value!r} is not a duration, such as 90, 30m or 2h.", param, ctx)
        seconds = float(match[1]) * _UNIT_SECONDS[match[2]]
        if seconds == 0 and not self._allow_zero:
            self.fail("It must be above 0.", param, ctx)
        if seconds > self._max_seconds:
            self.fail(f"It must be at most {self._max_seconds:g} seconds.", param, ctx)
        return seconds


@click.command("work", context_settings={"allow_interspersed_args": False})
@click.option(
    "--agent",
    "agents",
    metavar="NAME[:MODEL]",
    multiple=True,
    help="Run claude, codex or gemini, with your login. Repeat it for a mixed pool.",
)
@click.option("--acp", "is_acp", is_flag=True, help="The command is an Agent Client Protocol agent.")
@click.option("--as", "name", metavar="NAME", help="The worker's seat. Default: worker.")
@click.option("--can", "capabilities", metavar="CAP", multiple=True, help="A capability that it has.")
@click.option("--model", metavar="NAME", help="The model that it uses. Default: the command's own --model.")
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 64),
    help="Run this many tasks at once. Default: 1, or 1 for each --agent.",
)
@click.option(
    "--worktree/--no-worktree",
    "use_worktrees",
    default=None,
    help="Give each task a git worktree and branch. Default: on after `covey init` or with --merge.",
)
@click.option("--check", metavar="CMD", help="A shell command that must pass. Default: from covey.toml.")
@click.option(
    "--setup", metavar="CMD", help="A shell command that prepares a worktree. Default: from covey.toml."
)
@click.option("--merge", is_flag=True, help="Merge finished tasks into the target branch as they pass.")
@click.option("--squash", is_flag=True, help="With --merge, make one commit for each task.")
@click.option(
    "--until-empty", is_flag=True, help="Stop once no more work can come from the backlog or the hub."
)
@click.option(
    "--timeout",
    "timeout_seconds",
    type=Duration(),
    metavar="SECONDS",
    help="Fail an attempt if one run of the command, or one commit, takes longer.",
)
@click.option(
    "--stall-timeout",
    "stall_timeout_seconds",
    type=Duration(allow_zero=True),
    metavar="SECONDS",
    help="Interrupt an ACP agent with no output and no running tool for this long, and fail it the second "
    "time. Default: 10m. 0 never does.",
)
@click.option(
    "--retry-delay",
    "retry_delay_seconds",
    type=Duration(allow_zero=True, max_seconds=86_400),
    default="5",
    show_default=True,
    metavar="SECONDS",
    help="The first delay after a failed attempt or a usage limit. It doubles each time.",
)
@click.option(
    "--max-failures",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    metavar="N",
    help="Stop after this many failed attempts in a row. 0 never stops.",
)
@click.option(
    "--max-tasks",
    type=click.IntRange(1),
    metavar="N",
    help="Stop after this many tasks. A retry counts again.",
)
@click.option(
    "--max-time",
    "max_seconds",
    type=Duration(),
    metavar="SECONDS",
    help="Stop after this long, such as 90, 30m or 2h. Unfinished work is kept for the next worker.",
)
@click.option(
    "--permissions",
    type=click.Choice(["default", "all"]),
    default="default",
    help="With `all`, allow everything that an ACP agent asks for, instead of asking a user.",
)
@click.option(
    "--approval-timeout",
    "approval_timeout_seconds",
    type=Duration(allow_zero=True),
    default="5m",
    show_default=True,
    metavar="SECONDS",
    help="How long an ACP agent waits for `covey task approve`, before its job takes other work.",
)
@add_budget_options("Stop the worker")
@click.option("-v", "--verbose", is_flag=True, help="Show the command's stderr as it comes.")
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
def run_workers(**options: Any) -> int:
    """Take tasks, run an agent or a command for each, and commit, check and merge its work.

    Give --agent, or a command. Without --acp, the command gets a prompt on stdin, and the task as JSON in the
    file $COVEY_TASK_FILE. What it prints is the result, and a non-zero exit fails the attempt. Ctrl-C
    releases the task, and keeps its work.
    """
    from covey.config.state_directory import StateDirectory
    from covey.worker.pool import WorkerPool

    pool = WorkerPool(StateDirectory.from_environment(), build_worker_options(**options), log_progress)
    with contextlib.closing(pool):
        return run_pool(pool)


def run_pool(pool: WorkerPool, on_ready: Callable[[], None] = lambda: None) -> int:
    """Run `pool` until it ends or a signal arrives, and return the exit status."""
    from covey.worker.worker import run_jobs

    interruption = Interruption(pool.abort)
    run_jobs(pool, on_ready)
    has_failures = _log_summary(pool)
    return interruption.exit_status or int(has_failures)


def build_worker_options(
    name: str | None,
    capabilities: tuple[str, ...],
    model: str | None,
    command: tuple[str, ...],
    **options: Any,
) -> WorkerOptions:
    """Validate the parsed parameters of `covey work`."""
    from covey.cli.context import split_option_values
    from covey.client.session import is_under_worker
    from covey.worker.drivers.agent_clis import find_model_option
    from covey.worker.options import WorkerOptions

    _resolve_agent_options(command, model, options)
    if options["squash"] and not options["merge"]:
        raise click.UsageError("--squash needs --merge.")
    if options["merge"] and options["use_worktrees"] is False:
        raise click.UsageError("--merge cannot go with --no-worktree.")
    environment_seat = os.environ.get("COVEY_AGENT", "")
    return WorkerOptions(
        command=command,
        name=name or environment_seat or "worker",
        capabilities=tuple(split_option_values(capabilities) or ()),
        model=model or (find_model_option(command)[-_MAX_MODEL_LENGTH:] if command else ""),
        parent_seat=environment_seat if is_under_worker() else "",
        **options,
    )


def _resolve_agent_options(command: tuple[str, ...], model: str | None, options: dict[str, Any]) -> None:
    """Validate the choice of agents, and set the defaults in `options` that depend on it."""
    agents = options["agents"]
    if agents and (command or options["is_acp"]):
        raise click.UsageError("--agent cannot go with a command or --acp.")
    if not (agents or command):
        raise click.UsageError(f"Give --agent {'|'.join(_PRESET_NAMES)}, or a command after `--`.")
    for agent in agents:
        if agent.partition(":")[0] not in _PRESET_NAMES:
            raise click.UsageError(
                f"--agent {agent!r} is not one of {', '.join(_PRESET_NAMES)}. "
                "For another ACP agent, use `--acp -- COMMAND`."
            )
    if model and len(set(agents)) > 1:
        raise click.UsageError("--model cannot go with several agents. Use --agent NAME:MODEL for each.")
    options["jobs"] = options["jobs"] or len(agents) or 1
    if options["jobs"] < len(agents):
        raise click.UsageError(
            f"--jobs {options['jobs']} is less than the {len(agents)} agents that share it."
        )
    if options["permissions"] == "all" and not (agents or options["is_acp"]):
        raise click.UsageError("--permissions needs --agent or --acp. Give a plain command its own options.")
    if options["stall_timeout_seconds"] is None:
        options["stall_timeout_seconds"] = _DEFAULT_STALL_TIMEOUT_SECONDS
    elif not (agents or options["is_acp"]):
        raise click.UsageError("--stall-timeout needs --agent or --acp. For a plain command, use --timeout.")


def _log_summary(pool: WorkerPool) -> bool:
    """Log the totals, and return whether a task failed for good or cannot be merged."""
    from covey.worker.publisher import AttemptStatus

    counts, merger = pool.status_counts, pool.merger
    summary = f"{counts[AttemptStatus.DONE]:,} done, {counts[AttemptStatus.FAILED]:,} failed."
    if retry_count := counts[AttemptStatus.WILL_RETRY]:
        summary += f" Failed attempts that left another try: {retry_count:,}."
    if question_count := counts[AttemptStatus.NEEDS_INPUT]:
        summary += f" Questions asked: {question_count:,}; `covey task list` shows those that wait."
    if (usage := pool.budget.usage).total_tokens is not None or usage.cost_usd is not None:
        summary += f" Used: {usage.describe()}."
    if merger is None:
        has_commits = pool.project is not None and pool.has_completed_backlog_task
        log_progress(summary + " `covey merge` merges their commits." * has_commits)
        return counts[AttemptStatus.FAILED] > 0
    report = merger.last_report
    log_progress(f"{summary} Merged into {report.target}: {merger.merged_count:,}.")
    for task_id, task in report.unmerged.items():
        log_progress(f"not merged: {task_id}: {task.reason}")
    if merger.last_error:
        log_progress(f"not merged: {merger.last_error}")
    return counts[AttemptStatus.FAILED] > 0 or report.has_failures or bool(merger.last_error)
