"""The operation behind `covey report`."""

from typing import Annotated

from msgspec import Meta

from covey.operations.base import Operation
from covey.operations.results import View
from covey.operations.work import AttentionItem, Listing, WorkItem, WorkState
from covey.protocol.usage import Usage


class Report(Listing, kw_only=True):
    """Each task or run is in one list at most. `counts` has each list's length before it was limited."""

    needs_you: list[AttentionItem]
    """Of any age, except for failures."""
    failed: list[WorkItem]
    """Those of the period that were not retried, and older ones that still need a user."""
    unmerged: list[WorkItem]
    """Of any age."""
    merged: list[WorkItem]
    done: list[WorkItem]
    """Finished in the period, with nothing to merge."""
    counts: dict[str, int]
    open_counts: dict[WorkState, int]
    run_usage: dict[str, Usage]
    """By id, the hub's total for each run that began in the period. It covers all its workers."""


class GetReport(Operation[Report], kw_only=True):
    """Summarize the work from the Unix time `since_ms` on, with at most `limit` items in each list."""

    operation_name = "get_report"
    repeatable = True
    since_ms: Annotated[int, Meta(ge=0)]
    limit: Annotated[int, Meta(ge=0, le=10_000)] = 1000


class PeriodSummary(View, kw_only=True):
    """What `covey report --json` prints."""

    since: int
    now: int
    needs_you: list[AttentionItem]
    failed: list[WorkItem]
    unmerged: list[WorkItem]
    merged: list[WorkItem]
    done: list[WorkItem]
    counts: dict[str, int]
    open_counts: dict[WorkState, int]
    usage: Usage
    usage_by_agent: dict[str, Usage]
