"""`covey report`."""

import datetime
import itertools
from typing import NamedTuple

import click

from covey.cli.attention import KIND_LABELS, format_age, summarize_item, warn_of_hub_problem
from covey.cli.context import pass_session
from covey.cli.output import print_json, print_line
from covey.cli.since import parse_since_option
from covey.cli.table import print_fitted_table
from covey.client.session import Session
from covey.client.usage_report import build_usage_report, iter_attempts_since
from covey.operations.report import GetReport, PeriodSummary
from covey.operations.work import WorkItem
from covey.protocol.usage import Usage, sum_usage
from covey.system.streams import get_terminal_size

_MAX_ITEMS = 1000
_FIXED_LINE_COUNT = 7
"""The title, the closing lines, the blank line before those, and the shell's prompts."""
_MAX_AGENTS = 3


class _Section(NamedTuple):
    title: str
    color: str | None
    total: int
    rows: list[list[str]]
    text_columns: tuple[int, ...]
    hint: str = ""


@click.command("report")
@click.option(
    "--since",
    "start_time",
    default="24h",
    show_default=True,
    metavar="TIME",
    callback=parse_since_option,
    help="As in 8h, yesterday, friday, 18:00 or 2027-01-08.",
)
@pass_session
def show_report(session: Session, start_time: float, as_json: bool) -> None:
    """Show on one screen what needs you, what failed, what is unmerged or merged, and the cost."""
    size = None if as_json else get_terminal_size()
    summary = _fetch_summary(session, start_time, min(size.lines, _MAX_ITEMS) if size else _MAX_ITEMS)
    if as_json:
        print_json(summary)
        return
    start = datetime.datetime.fromtimestamp(start_time).astimezone()
    click.secho(f"Since {start:%a %Y-%m-%d %H:%M}", bold=True)
    sections = [section for section in _build_sections(summary) if section.total]
    line_count = size.lines - _FIXED_LINE_COUNT - 2 * len(sections) if size else len(sections) * _MAX_ITEMS
    for section, row_count in zip(sections, _allocate_rows(sections, line_count), strict=True):
        heading = click.style(f"{section.title}: {section.total:,}", fg=section.color, bold=True)
        remarks = [f"first {row_count:,} shown" * (row_count < section.total), section.hint]
        remark = "; ".join(filter(None, remarks))
        click.echo(f"\n{heading}{remark and click.style(f'  ({remark})', dim=True)}")
        print_fitted_table(section.rows[:row_count], section.text_columns, "  ")
    print_line("" if sections else "\nNothing has finished, and nothing needs you.\n")
    open_text = ", ".join(f"{count:,} {state}" for state, count in summary.open_counts.items() if count)
    print_fitted_table([["Open", open_text or "nothing"], ["Cost", _format_cost(summary)]], (1,))


def _fetch_summary(session: Session, start_time: float, limit: int) -> PeriodSummary:
    report = session.call(GetReport(since_ms=round(start_time * 1000), limit=limit))
    warn_of_hub_problem(report.hub)
    usage = build_usage_report(iter_attempts_since(session, start_time))
    other_usage = (attempt.usage for attempt in usage.attempts if attempt.run_id not in report.run_usage)
    return PeriodSummary(
        since=round(start_time * 1000),
        now=report.now,
        needs_you=report.needs_you,
        failed=report.failed,
        unmerged=report.unmerged,
        merged=report.merged,
        done=report.done,
        counts=report.counts,
        open_counts=report.open_counts,
        usage=sum_usage([*other_usage, *report.run_usage.values()]),
        usage_by_agent={group.name: group.usage for group in usage.agents},
    )


def _build_sections(summary: PeriodSummary) -> list[_Section]:
    def build_rows(items: list[WorkItem], *, with_note: bool = True) -> list[list[str]]:
        return [[item.name, item.title, item.note * with_note, _format_item_cost(item)] for item in items]

    counts = summary.counts
    waiting_rows = [
        [item.name, KIND_LABELS[item.kind], format_age(summary.now - item.since), summarize_item(item)]
        for item in summary.needs_you
    ]
    return [
        _Section("Needs you", "yellow", counts["needsYou"], waiting_rows, (3,), "covey task show ID"),
        _Section(
            "Failed", "red", counts["failed"], build_rows(summary.failed), (1, 2), "covey task retry ID"
        ),
        _Section("Unmerged", None, counts["unmerged"], build_rows(summary.unmerged), (1, 2), "covey merge"),
        _Section("Merged", "green", counts["merged"], build_rows(summary.merged, with_note=False), (1,)),
        _Section("Done", None, counts["done"], build_rows(summary.done), (1, 2)),
    ]


def _allocate_rows(sections: list[_Section], line_count: int) -> list[int]:
    """Give each section one row, and share the rest round-robin, with a double share for the first two."""
    row_counts = [1] * len(sections)
    turns = itertools.cycle([*range(len(sections))[:2], *range(len(sections))])
    while sum(row_counts) < min(line_count, sum(len(section.rows) for section in sections)):
        index = next(turns)
        row_counts[index] += row_counts[index] < len(sections[index].rows)
    return row_counts


def _format_item_cost(item: WorkItem) -> str:
    return item.usage.format_cost() if item.usage and item.usage.cost_usd is not None else ""


def _format_cost(summary: PeriodSummary) -> str:
    if summary.usage == Usage():
        return "no worker has run"
    usage, agents = summary.usage, list(summary.usage_by_agent.items())
    shares = ", ".join(f"{name} {each.format_cost()}" for name, each in agents[:_MAX_AGENTS])
    tokens = "" if usage.total_tokens is None else f", {usage.format_tokens(usage.total_tokens)} tokens"
    return f"{usage.format_cost()}{tokens}" + f" ({shares})" * (len(agents) > 1)
