"""Follows the lease of the task that a job is running."""

import contextlib
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from covey.client.session import Session
from covey.errors import CoveyError
from covey.operations import table
from covey.operations.base import Operation
from covey.operations.results import Assignment, TaskView
from covey.project.project import Log

_RETRY_SECONDS = 1
_MIN_FREE_BYTES = 1024 * 1024


class LeaseMonitor:
    """`address` is the job's seat. Use it from the job's own thread."""

    def __init__(
        self, session: Session, address: str, assignment: Assignment, interrupted: threading.Event, log: Log
    ) -> None:
        self.session = session
        self.address = address
        self.assignment = assignment
        self.interrupted = interrupted
        self._log = log
        self._is_completed = False

    def should_stop(self) -> bool:
        """Return whether the worker is interrupted or the lease is lost. Work goes on while the node is down.

        The call also reattaches the seat after the node restarts. It reads no mail, which is the command's.
        """
        if self.interrupted.is_set():
            return True
        with contextlib.suppress(CoveyError, OSError):
            if self._is_completed:
                self.session.call(table.OutboxStatus())
            elif not self.is_held(task := self.session.get_task(self.assignment.task_id)):
                # A command that completes its own task may run on.
                self._is_completed = task.completed_by == self.address
                return not self._is_completed
        return False

    def is_held(self, task: TaskView) -> bool:
        if task.status != "open" or task.holder:
            return task.status == "open" and task.held_by_you
        # A lease that expired while this machine slept is about to be renewed, unless it was released.
        claims = self.call_node(table.ListClaims(include_expired=True)).claims
        return any(
            (claim.task_id, f"{claim.holder}/{claim.seat}") == (task.task_id, self.address)
            for claim in claims
            if not claim.released
        )

    def read_task(self) -> TaskView:
        """Return the task's current state, waiting for a node that cannot start at the moment."""
        return self.retry_call(lambda: self.session.get_task(self.assignment.task_id), lambda _: True)

    def call_node[Result](self, operation: Operation[Result]) -> Result:
        """Run `operation`, and repeat it for as long as the node's disk is full."""
        return self.retry_call(lambda: self.session.call(operation), is_storage_error)

    def retry_call[Result](
        self, call: Callable[[], Result], is_transient: Callable[[Exception], bool]
    ) -> Result:
        last_message = ""
        while True:
            try:
                return call()
            except (CoveyError, OSError) as error:
                if not is_transient(error):
                    raise
                if str(error) != last_message:
                    self._log(f"waits to be reported: {(last_message := str(error))}")
                if self.interrupted.wait(_RETRY_SECONDS):
                    raise


def is_storage_error(error: Exception) -> bool:
    return not isinstance(error, CoveyError) or error.code == "storage_failed"


def is_disk_full(path: str | Path) -> bool:
    return shutil.disk_usage(path).free < _MIN_FREE_BYTES
