"""`covey usage`."""

import datetime
from collections.abc import Sequence

import click

from covey.cli.context import pass_session
from covey.cli.output import print_json, print_line, print_table
from covey.cli.since import parse_since_option
from covey.client.session import Session
from covey.client.usage_report import (
    UsageGroup,
    UsageReport,
    build_usage_report,
    iter_attempts,
    iter_attempts_since,
)
from covey.operations.results import AttemptView
from covey.protocol.run_names import format_task_id
from covey.protocol.usage import Usage

_USAGE_HEADINGS = ["INPUT", "OUTPUT", "COST"]
_MAX_SUMMARY_ROWS = 10


@click.command("usage")
@click.option(
    "--by",
    "grouping",
    type=click.Choice(["day", "agent", "run", "task", "attempt"]),
    help="Show only this table, with all its rows.",
)
@click.option(
    "--days",
    "day_count",
    type=click.IntRange(1, 36_500),
    metavar="N",
    help="Count only the last N days. 1 is today. Default: all.",
)
@click.option(
    "--since",
    "start_time",
    metavar="TIME",
    callback=parse_since_option,
    help="Count only the attempts that ran since then, as in 8h or yesterday.",
)
@pass_session
def show_usage(
    session: Session, grouping: str | None, day_count: int | None, start_time: float | None, as_json: bool
) -> None:
    """Show the tokens and cost that workers' agents reported, on this machine and its peers."""
    first_day = str(datetime.date.today() - datetime.timedelta(day_count - 1)) if day_count else ""
    attempts = iter_attempts(session) if start_time is None else iter_attempts_since(session, start_time)
    report = build_usage_report(attempts, first_day)
    if as_json:
        print_json(getattr(report, f"{grouping}s") if grouping else report)
    elif not report.attempts:
        period = f" since {first_day}" if first_day else " in that period" * (start_time is not None)
        print_line(f"No worker has started an attempt{period}.")
    else:
        _print_report(report, grouping)


def print_attempts(attempts: Sequence[AttemptView], *, show_task_id: bool, indent: str = "") -> None:
    rows = [["TASK", "ATTEMPT", "STARTED", "AGENT", "MACHINE", *_USAGE_HEADINGS]]
    for attempt in attempts:
        start = format_local_time(attempt.started_at)
        cells = [format_task_id(attempt.task_id), str(attempt.number), start, attempt.agent, attempt.machine]
        rows.append(cells + _format_usage(attempt.usage))
    print_table(rows if show_task_id else [row[1:] for row in rows], indent)


def format_local_time(iso_time: str) -> str:
    try:
        return datetime.datetime.fromisoformat(iso_time).astimezone().strftime("%Y-%m-%d %H:%M")
    # A peer's clock may give a time that this system cannot convert.
    except OSError, OverflowError, ValueError:
        return iso_time


def _print_report(report: UsageReport, grouping: str | None) -> None:
    tables = {"day": report.days, "agent": report.agents, "run": report.runs, "task": report.tasks}
    if grouping == "attempt":
        print_attempts(report.attempts, show_task_id=True)
        print_line()
    for name, groups in tables.items():
        if groups and grouping in (None, name):
            _print_groups(name, groups, len(groups) if grouping else _MAX_SUMMARY_ROWS)
    total = report.total
    print_line(f"Total: {total.describe()}.")
    if (total.has_unreported_tokens and total.total_tokens is not None) or (
        total.has_unreported_cost and total.cost_usd is not None
    ):
        print_line("+ marks a lower bound: an agent is still running, was stopped, or does not report that.")


def _print_groups(name: str, groups: list[UsageGroup], max_rows: int) -> None:
    shown = groups[-max_rows:] if name == "day" else groups[:max_rows]
    rows = [
        [format_task_id(group.name), f"{group.attempt_count:,}", *_format_usage(group.usage)]
        for group in shown
    ]
    print_table([[name.upper(), "ATTEMPTS", *_USAGE_HEADINGS], *rows])
    if len(shown) < len(groups):
        print_line(f"and {len(groups) - len(shown):,} more: covey usage --by {name}")
    print_line()


def _format_usage(usage: Usage) -> list[str]:
    return [
        usage.format_tokens(usage.input_tokens),
        usage.format_tokens(usage.output_tokens),
        usage.format_cost(),
    ]
