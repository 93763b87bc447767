"""Totals one attempt's usage, reports it to the node, and decides when a limit stops the agent."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from msgspec.structs import replace

from covey.errors import CoveyError
from covey.operations.usage import BudgetStatus, RecordUsage, UsageRecorded
from covey.project.project import Log
from covey.protocol.usage import (
    MAX_AGENT_NAME_LENGTH,
    UNREPORTED,
    AttemptRecord,
    BudgetState,
    Reservation,
    Usage,
    sum_usage,
)
from covey.system.process_runner import POLL_SECONDS, StopCondition
from covey.worker.agents import PoolAgent
from covey.worker.drivers.events import UsageReported
from covey.worker.lease import LeaseMonitor
from covey.worker.outcome import AttemptResult, Outcome
from covey.worker.usage.worker_budget import WorkerBudget

_REFRESH_SECONDS = 1
"""How often a running agent's budget is read again. Other attempts and the user may change it."""
_STOP_DELAY_SECONDS = 1
"""An agent reports usage just before its answer. Stopping it at once would discard what was paid for."""


class UsageMeter:
    """`add_usage` may be called from any thread, and the other methods only from the job's."""

    def __init__(
        self, lease: LeaseMonitor, worker_budget: WorkerBudget, attempt_id: str, agent: PoolAgent, log: Log
    ) -> None:
        self._lease = lease
        self._task_id = lease.assignment.task_id
        self._is_hub_task = bool(lease.assignment.role)
        self._worker_budget = worker_budget
        self._attempt_id = attempt_id
        self._agent_name = agent.name
        self._may_report_cost = agent.reports_cost is not False
        self._log = log
        self._started_at_ms = time.time_ns() // 1_000_000
        self._lock = threading.Lock()
        self._usage_by_day: dict[str, Usage] = {}
        self._turn_usage = Usage()
        self._ended_turn_flags: list[Usage] = []
        self._is_turn_running = False
        self._stored_operation: RecordUsage | None = None
        self._reservation: Reservation = "none"
        self._run_allowance: float | None = None
        self._has_status = False
        self._refreshed_at = -math.inf
        self._status = BudgetStatus()
        self._logged_state: BudgetState = "within"
        self._exhausted_at: float | None = None

    def add_usage(self, event: UsageReported) -> None:
        input_tokens, output_tokens = map(_discard_invalid, (event.input_tokens, event.output_tokens))
        # Summing caps a value that is too large for the record.
        usage = sum_usage([Usage(input_tokens, output_tokens, _discard_invalid(event.cost_usd))])
        day = time.strftime("%Y-%m-%d")
        with self._lock:
            self._usage_by_day[day] = sum_usage([self._usage_by_day.get(day, Usage()), usage])
            self._turn_usage = sum_usage([self._turn_usage, usage])
        self._worker_budget.add_usage(usage)

    def begin_turn(self) -> None:
        with self._lock:
            self._turn_usage, self._is_turn_running, self._exhausted_at = Usage(), True, None
        self.report_usage()

    def end_turn(self, *, was_cut_short: bool, is_ai_agent: bool) -> None:
        """Record whether the turn left usage unreported, as one that `was_cut_short` may have."""
        with self._lock:
            usage, self._is_turn_running = self._turn_usage, False
        self._reservation = "none"
        flags = Usage(
            has_unreported_tokens=was_cut_short or usage.total_tokens is None,
            has_unreported_cost=was_cut_short or usage.cost_usd is None,
        )
        self._ended_turn_flags.append(flags)
        self._worker_budget.add_usage(flags)
        has_limit = self._worker_budget.budget or self._status.budget
        if (
            usage.cost_usd is None
            and not was_cut_short
            and (has_limit or (is_ai_agent and usage.total_tokens))
        ):
            self._worker_budget.warn_of_unreported(
                self._agent_name, has_tokens=usage.total_tokens is not None
            )
        self.report_usage()

    def report_usage(self) -> None:
        """Store the totals if they changed, and read the budget. After an error, the next call repeats it."""
        operation = self._build_operation()
        is_budget_relevant = self._status.budget or self._usage_by_day or self._reservation == "request"
        is_refresh_due = is_budget_relevant and time.monotonic() - self._refreshed_at > _REFRESH_SECONDS
        if operation != self._stored_operation or is_refresh_due:
            with contextlib.suppress(CoveyError, OSError):
                self._apply_reply(operation, self._lease.session.call(operation))

    def finish(self) -> None:
        """Store the final totals, waiting for the node if its disk is full."""
        # The agent never ran.
        if not self._ended_turn_flags:
            self._ended_turn_flags.append(Usage(0, 0, 0))
        if (operation := self._build_operation()) != self._stored_operation:
            with contextlib.suppress(CoveyError, OSError):
                self._apply_reply(operation, self._lease.call_node(operation))

    def should_stop(self) -> bool:
        self.report_usage()
        if not (self.find_exhausted_budget() or self.find_spent_allowance(self._run_allowance)):
            self._exhausted_at = None
            return False
        self._exhausted_at = self._exhausted_at or time.monotonic()
        return time.monotonic() - self._exhausted_at >= _STOP_DELAY_SECONDS

    def find_exhausted_budget(self) -> AttemptResult | None:
        """Return how the attempt must end instead of using more, or None if it is within its limits."""
        budget, usage = self._status.budget, self._sum_shared_usage()
        if budget.get_state(usage) == "exhausted":
            if self._is_hub_task:
                return AttemptResult(Outcome.INTERRUPTED, f"its run has used {budget.describe_use(usage)}")
            return AttemptResult(Outcome.OVER_BUDGET, budget.build_question(usage, self._task_id))
        if self._worker_budget.is_exhausted:
            return AttemptResult(Outcome.INTERRUPTED, "the worker has reached its limit")
        return None

    @contextlib.contextmanager
    def reserve_cost(self, should_stop: StopCondition) -> Iterator[float | None]:
        """Yield the dollars that the next turn may use, or None if no limit on cost applies."""
        with self._worker_budget.reserve_cost(should_stop) as allowance:
            self.report_usage()
            share = None
            if self._is_hub_task and self._may_report_cost:
                share = self._run_allowance = self._reserve_run_cost(should_stop)
            if share is None and (max_cost_usd := self._status.budget.max_cost_usd):
                share = max_cost_usd - (self._sum_shared_usage().cost_usd or 0)
            try:
                yield min((each for each in (allowance, share) if each is not None), default=None)
            finally:
                self._reservation = "none"
                self.report_usage()

    def find_spent_allowance(self, allowance: float | None) -> AttemptResult | None:
        """Return how the attempt must end if the last turn stopped because it had used `allowance`."""
        if allowance is None or (self._turn_usage.cost_usd or 0) < allowance:
            return None
        return AttemptResult(Outcome.INTERRUPTED, "its turn used its share of the limit on cost")

    def _reserve_run_cost(self, should_stop: StopCondition) -> float | None:
        """Return the dollars that the hub reserves for the next turn, or None if the run has no cost limit.

        Wait while other turns hold all that remains, or the hub is unreachable. Return 0 if stopped.
        """
        if self._has_status and not self._status.budget.max_cost_usd:
            return None
        self._reservation, self._has_status, has_logged_wait = "request", False, False
        while not (should_stop() or self.find_exhausted_budget()):
            self.report_usage()
            if self._has_status and self._status.allowance_usd != 0:
                self._reservation = "keep"
                return self._status.allowance_usd
            if not (has_logged_wait or self.find_exhausted_budget()):
                has_logged_wait = True
                self._log(
                    "waiting: other steps have reserved the rest of its run's cost limit"
                    if self._has_status
                    else "waiting for the hub, which enforces its run's cost limit"
                )
            self._lease.interrupted.wait(POLL_SECONDS)
        return 0

    def _sum_shared_usage(self) -> Usage:
        with self._lock:
            return sum_usage([self._status.other_usage, *self._usage_by_day.values()])

    def _build_operation(self) -> RecordUsage:
        with self._lock:
            # The record of a running turn must be true even if the worker is killed before the next.
            is_unfinished = self._is_turn_running or not self._ended_turn_flags
            flags = UNREPORTED if is_unfinished else sum_usage(self._ended_turn_flags)
            start_day = time.strftime("%Y-%m-%d", time.localtime(self._started_at_ms / 1000))
            days = {day: sum_usage([usage, flags]) for day, usage in self._usage_by_day.items()}
        record = AttemptRecord(
            started_at=self._started_at_ms,
            agent=self._agent_name[:MAX_AGENT_NAME_LENGTH],
            days=days or {start_day: flags},
        )
        if self._is_hub_task:
            record = replace(record, run_id=self._task_id.partition("-")[0])
        return RecordUsage(
            task_id=self._task_id, attempt_id=self._attempt_id, record=record, reservation=self._reservation
        )

    def _apply_reply(self, operation: RecordUsage, reply: UsageRecorded) -> None:
        self._stored_operation, self._refreshed_at = operation, time.monotonic()
        self._has_status |= reply.status is not None
        self._status = reply.status or self._status
        budget, usage = self._status.budget, self._sum_shared_usage()
        previous_state, self._logged_state = self._logged_state, budget.get_state(usage)
        if (previous_state, self._logged_state) == ("within", "warning"):
            subject = "its run" if self._is_hub_task else "this task"
            self._log(f"warning: {subject} has used {budget.describe_use(usage)}")


def _discard_invalid[Number: (int, float)](value: Number | None) -> Number | None:
    """The values come from another program. A negative one or NaN would lower the totals."""
    return value if value is not None and value >= 0 else None
