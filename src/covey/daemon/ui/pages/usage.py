"""Tokens and cost over time, by agent and by task."""

import datetime
import heapq
from collections import defaultdict

from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.routing import Page, register_page, use_template
from covey.daemon.ui.usage_chart import build_chart
from covey.daemon.ui.usage_index import UsageIndex, add_usage
from covey.operations.work import ListWork
from covey.protocol.usage import Usage, format_dollars, sum_usage

_DAY_COUNTS = {"7": 7, "30": 30, "90": 90}
_MAX_SERIES, _MAX_TASK_ROWS = 6, 10


@register_page("/usage")
async def show_usage(context: PageContext) -> Page:
    await (index := context.usage_index).refresh()
    day_count, today = _DAY_COUNTS.get(context.params.get("days", ""), 30), datetime.date.today()
    days = [str(today - datetime.timedelta(age)) for age in reversed(range(day_count))]
    # A peer in another time zone may already be in tomorrow.
    if any(day == str(tomorrow := today + datetime.timedelta(1)) for day, _ in index.totals):
        days.append(str(tomorrow))
    buckets = {key: usage for key, usage in index.totals.items() if days[0] <= key[0] <= days[-1]}
    total = sum_usage(buckets.values())
    is_cost = total.cost_usd is not None and context.params.get("metric") != "tokens"
    by_agent: dict[str, Usage] = {}
    by_day: dict[str, Usage] = {}
    for (day, agent), usage in sorted(buckets.items()):
        add_usage(by_agent, agent, usage)
        add_usage(by_day, day, usage)
    agents = sorted(by_agent, key=lambda agent: -_get_amount(by_agent[agent], is_cost))
    # The agents after the last series share its colour.
    series = {agent: min(rank, _MAX_SERIES - 1) for rank, agent in enumerate(agents)}
    values_by_day = {day: [0.0] * _MAX_SERIES for day in days}
    for (day, agent), usage in buckets.items():
        if day in values_by_day:
            values_by_day[day][series[agent]] += _get_amount(usage, is_cost)
    top_tasks = _find_top_tasks(index, days, is_cost)
    items = (await context.call(ListWork(task_ids=list(top_tasks), limit=1000))).items
    return use_template(
        "usage",
        day_count=day_count,
        is_cost=is_cost,
        total=total,
        today=by_day.get(str(today)),
        by_agent=by_agent,
        by_day=by_day,
        series=series,
        top_tasks=top_tasks,
        titles={item.task_id: item.title for item in items},
        chart=build_chart(values_by_day),
        format_tick=format_dollars if is_cost else _format_token_tick,
        format_day=_format_day,
    )


def _get_amount(usage: Usage, is_cost: bool) -> float:
    return (usage.cost_usd or 0) if is_cost else (usage.input_tokens or 0) + (usage.output_tokens or 0)


def _find_top_tasks(index: UsageIndex, days: list[str], is_cost: bool) -> dict[str, Usage]:
    daily_totals = [index.task_totals[day] for day in days if day in index.task_totals]
    amounts = defaultdict[str, float](float)
    for totals in daily_totals:
        for task_id, usage in totals.items():
            amounts[task_id] += _get_amount(usage, is_cost)
    return {
        task_id: sum_usage(totals[task_id] for totals in daily_totals if task_id in totals)
        for task_id in heapq.nlargest(_MAX_TASK_ROWS, amounts, key=amounts.__getitem__)
        if amounts[task_id]
    }


def _format_token_tick(count: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if count >= pair[0]), (1, ""))
    return f"{count / size:g}{suffix}"


def _format_day(day: str) -> str:
    try:
        date = datetime.date.fromisoformat(day)
    # A peer's record may name a day that does not exist.
    except ValueError:
        return day
    return f"{date:%b} {date.day}"
