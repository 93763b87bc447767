"""Totals the attempts that a node knows of by day, agent, run and task."""

import datetime
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from covey.client.session import Session
from covey.operations.results import AttemptView, View
from covey.operations.usage import ListAttempts
from covey.protocol.hlc import format_iso
from covey.protocol.usage import Usage, sum_usage


class UsageGroup(View, kw_only=True):
    """The attempts that share `name`, which is a date, an agent's name or an id."""

    name: str
    attempt_count: int
    usage: Usage


class UsageReport(View, kw_only=True):
    """Days are oldest first. The other groups are ordered by cost, and then by tokens, highest first."""

    total: Usage
    days: list[UsageGroup]
    agents: list[UsageGroup]
    runs: list[UsageGroup]
    tasks: list[UsageGroup]
    attempts: list[AttemptView]


def iter_attempts(session: Session) -> Iterator[AttemptView]:
    cursor: str | None = ""
    while cursor is not None:
        page = session.call(ListAttempts(cursor=cursor))
        yield from page.attempts
        cursor = page.cursor


def iter_attempts_since(session: Session, start_time: float) -> Iterator[AttemptView]:
    """Yield the attempts that reported usage after the Unix time `start_time`, without their earlier days."""
    first_day, first_time = str(datetime.date.fromtimestamp(start_time)), format_iso(int(start_time * 1000))
    for attempt in iter_attempts(session):
        if attempt.updated_at >= first_time:
            # The worker's date may be behind this machine's.
            cutoff_day = min(first_day, max(attempt.days))
            yield replace(
                attempt, days={day: each for day, each in attempt.days.items() if day >= cutoff_day}
            )


def build_usage_report(all_attempts: Iterable[AttemptView], first_day: str = "") -> UsageReport:
    """Total what was used from the ISO date `first_day` on."""
    attempts = []
    for attempt in all_attempts:
        if days := {day: usage for day, usage in attempt.days.items() if day >= first_day}:
            attempts.append(replace(attempt, days=days, usage=sum_usage(days.values())))

    def group_attempts(get_name: Callable[[AttemptView], str]) -> list[UsageGroup]:
        groups = _build_groups((name, each.usage) for each in attempts if (name := get_name(each)))
        return sorted(groups, key=lambda each: (-(each.usage.cost_usd or 0), -(each.usage.total_tokens or 0)))

    return UsageReport(
        total=sum_usage(attempt.usage for attempt in attempts),
        days=_build_groups(item for attempt in attempts for item in attempt.days.items()),
        agents=group_attempts(lambda attempt: attempt.agent),
        runs=group_attempts(lambda attempt: attempt.run_id),
        tasks=group_attempts(lambda attempt: attempt.task_id),
        attempts=sorted(attempts, key=lambda attempt: attempt.started_at),
    )


def _build_groups(items: Iterable[tuple[str, Usage]]) -> list[UsageGroup]:
    parts_by_name = defaultdict(list)
    for name, usage in items:
        parts_by_name[name].append(usage)
    return [
        UsageGroup(name=name, attempt_count=len(parts), usage=sum_usage(parts))
        for name, parts in sorted(parts_by_name.items())
    ]
