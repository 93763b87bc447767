"""Runs an attempt's turns, and records them in its transcript and its usage."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from covey.project.project import Log
from covey.protocol.delivery import CheckReport
from covey.worker.drivers.base import Driver, Turn, TurnResult
from covey.worker.drivers.events import AgentEvent, UsageReported
from covey.worker.lease import LeaseMonitor
from covey.worker.outcome import AttemptResult, Outcome
from covey.worker.transcript.entries import AttemptEnded, CheckFinished, Note, PromptSent
from covey.worker.transcript.writer import TranscriptWriter
from covey.worker.usage.meter import UsageMeter

if TYPE_CHECKING:
    from covey.operations.delivery import WorkContext
    from covey.worker.agents import PoolAgent
    from covey.worker.pool import WorkerPool

_CUT_SHORT_OUTCOMES = (Outcome.INTERRUPTED, Outcome.FAILED)


class AttemptRecorder:
    """Creating one starts the transcript, and tells the node of the attempt."""

    def __init__(self, pool: WorkerPool, lease: LeaseMonitor, agent: PoolAgent, log: Log) -> None:
        self._assignment = lease.assignment
        self._log = log
        attempt_id, quota = secrets.token_hex(8), pool.transcript_quota
        path = quota.store.get_path(lease.assignment.task_id, attempt_id)
        # In this order, so that every attempt that the node lists has its file.
        self._transcript = TranscriptWriter(path, quota, pool.redactor)
        self._meter = UsageMeter(lease, pool.budget, attempt_id, agent, self.log)
        self._meter.report_usage()

    def log(self, text: str) -> None:
        """Write `text` to both the transcript and the worker's log."""
        self._transcript.write_event(Note(text))
        self._log(text)

    def run_turn(
        self, driver: Driver, turn: Turn, context: WorkContext, on_event: Callable[[AgentEvent], None]
    ) -> TurnResult:
        """Run `turn` within the budgets. A turn that ends by itself keeps its answer, whatever it cost."""

        def record_event(event: AgentEvent) -> None:
            if isinstance(event, UsageReported):
                self._meter.add_usage(event)
            self._transcript.write_event(event)
            on_event(event)

        with self._meter.reserve_cost(turn.should_stop) as allowance:
            if stop := self._meter.find_exhausted_budget():
                return TurnResult(failure=stop)
            if allowance == 0:
                return TurnResult(failure=AttemptResult(Outcome.INTERRUPTED))
            self._transcript.write_event(PromptSent(tuple(self._list_quoted_ids(context)), turn.prompt))
            limited_turn = replace(
                turn,
                should_stop=lambda: turn.should_stop() or self._meter.should_stop(),
                max_cost_usd=allowance,
            )
            self._meter.begin_turn()
            was_cut_short = True
            try:
                result = driver.run_turn(limited_turn, record_event)
                was_cut_short = bool(result.failure and result.failure.outcome in _CUT_SHORT_OUTCOMES)
            finally:
                self._transcript.end_turn()
                self._meter.end_turn(was_cut_short=was_cut_short, is_ai_agent=driver.is_ai_agent)
        stop = self._meter.find_exhausted_budget() or self._meter.find_spent_allowance(allowance)
        return replace(result, failure=stop) if was_cut_short and stop else result

    def record_check(self, report: CheckReport | None) -> None:
        if report:
            self._transcript.write_event(
                CheckFinished(report.command, report.passed, report.seconds, report.log)
            )

    @contextlib.contextmanager
    def finish_attempt(self, outcome: Outcome) -> Iterator[None]:
        """Enclose the publishing of `outcome`. Usage is stored first, so that the next attempt sees it."""
        self._meter.finish()
        try:
            yield
        finally:
            self._transcript.write_event(AttemptEnded(outcome.value))

    def _list_quoted_ids(self, context: WorkContext) -> Iterator[str]:
        assignment = self._assignment
        handovers = [*assignment.dependencies, *filter(None, [assignment.replaces])]
        yield from (handover.task_id for handover in handovers)
        yield from (task.task_id for task in (*context.dependents, *context.concurrent))
