"""The operations that record and list the tokens and cost of attempts. Not MCP tools."""

from covey.operations.base import Operation
from covey.operations.results import AttemptView, Result
from covey.protocol.usage import AttemptId, AttemptRecord, Budget, Reservation, Usage


class BudgetStatus(Result, kw_only=True):
    """The limit of an attempt's task, or of its run for a hub's task."""

    budget: Budget = Budget()
    other_usage: Usage = Usage()
    """What the other attempts have used of it."""
    allowance_usd: float | None = None
    """The cost that the hub reserved for this attempt's next turn, if that was requested."""


class UsageRecorded(Result, kw_only=True):
    """`status` is None if the task is a hub's, and the hub has not answered."""

    status: BudgetStatus | None = None


class Attempts(Result, kw_only=True):
    """Attempts in the order of their task ids, and then oldest first. No task spans two pages."""

    attempts: list[AttemptView]


class RecordUsage(Operation[UsageRecorded], kw_only=True):
    """Store the running totals of the caller's attempt, and return the state of its budget."""

    operation_name = "record_usage"
    repeatable = True
    task_id: str
    attempt_id: AttemptId
    record: AttemptRecord
    reservation: Reservation = "none"


class ListAttempts(Operation[Attempts], kw_only=True):
    """List the attempts of `task_id`, or a page of those of all tasks."""

    operation_name = "list_attempts"
    repeatable = True
    task_id: str = ""
    cursor: str = ""
