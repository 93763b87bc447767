"""Tells the node when a pool has run out of work or has stopped, so that it notifies the user."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from covey.client.rpc import RpcClient
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.notifications import PoolEventKind, ReportPoolEvent
from covey.worker.publisher import AttemptStatus

if TYPE_CHECKING:
    from covey.worker.pool import WorkerPool

_PROCESS_ID = os.urandom(8).hex()
_TIMEOUT_SECONDS = 5
_FORECAST_INTERVAL_SECONDS = 5
"""A forecast reads the whole backlog."""
_STATUS_LABELS = {
    AttemptStatus.DONE: "done",
    AttemptStatus.FAILED: "failed",
    AttemptStatus.NEEDS_INPUT: "waiting for you",
}


def send_pool_event(
    state_directory: StateDirectory,
    kind: PoolEventKind,
    pool_name: str,
    summary: str,
    *,
    start_node: bool = False,
) -> None:
    """Ignore any error. A process fails only once, so its reports of that are one event."""
    event_id = _PROCESS_ID if kind == "failed" else os.urandom(8).hex()
    name = pool_name.encode(errors="replace").decode()
    with (
        contextlib.suppress(CoveyError, OSError),
        RpcClient(state_directory, working_directory=state_directory.path, start_node=start_node) as client,
    ):
        client.call(
            ReportPoolEvent(event_id=event_id, kind=kind, pool_name=name, summary=summary), _TIMEOUT_SECONDS
        )


class PoolReporter:
    """Reports each period of work once. Thread-safe."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._running_count = 0
        self._reported_counts: Counter[AttemptStatus] = Counter()
        self._reported_merge_count = 0
        self._next_forecast_at = 0.0

    @contextlib.contextmanager
    def track_attempt(self) -> Iterator[None]:
        with self._lock:
            self._running_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._running_count, self._next_forecast_at = self._running_count - 1, 0

    def report_if_idle(self, is_work_expected: Callable[[], bool]) -> None:
        """Report a pool that keeps running, once its attempts and merges have ended and no more will come."""
        pool = self._pool
        with self._lock:
            is_busy = self._running_count or (pool.merger and not pool.merger.is_idle)
            if is_busy or not self._has_results() or time.monotonic() < self._next_forecast_at:
                return
            self._next_forecast_at = time.monotonic() + _FORECAST_INTERVAL_SECONDS
            if not is_work_expected():
                self._send_event("finished", self._take_summary())

    def report_exit(self, *, has_failed: bool) -> None:
        """A user who interrupts a pool already knows that it has ended."""
        pool = self._pool
        if pool.aborted.is_set():
            return
        if has_failed:
            self._send_event("failed", "its log gives the reason")
        elif pool.budget.is_exhausted and pool.status_counts:
            self._send_event("budget", f"used {pool.budget.budget.describe_use(pool.budget.usage)}")
        elif self._has_results() or (
            pool.interrupted.is_set() and pool.status_counts != self._reported_counts
        ):
            self._send_event("finished", self._take_summary())

    def _has_results(self) -> bool:
        """A question alone has a notification of its own."""
        counts = self._pool.status_counts
        return any(
            counts[each] > self._reported_counts[each] for each in (AttemptStatus.DONE, AttemptStatus.FAILED)
        )

    def _take_summary(self) -> str:
        """Describe what has happened since the last summary."""
        pool = self._pool
        counts, self._reported_counts = pool.status_counts - self._reported_counts, pool.status_counts.copy()
        parts = [f"{counts[status]:,} {label}" for status, label in _STATUS_LABELS.items() if counts[status]]
        if pool.merger:
            parts.append(f"{pool.merger.merged_count - self._reported_merge_count:,} merged")
            self._reported_merge_count = pool.merger.merged_count
        return ", ".join([*parts, *["--max-time was reached"] * pool.interrupted.is_set()])

    def _send_event(self, kind: PoolEventKind, summary: str) -> None:
        pool = self._pool
        # A worker that an agent started is a part of that agent's task.
        if not pool.options.parent_seat:
            send_pool_event(
                pool.state_directory, kind, f"{pool.options.name} in {pool.directory.name}", summary
            )
