"""Runs the merge queue beside a worker's jobs, for `covey work --merge`."""

import threading
import time

from covey.client.session import Session
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.git.command import OperationStopped
from covey.merge_queue.queue import MERGE_SEAT, MergeOptions, MergeQueue, list_candidates
from covey.merge_queue.removed_work import record_removed_work
from covey.merge_queue.report import MergeReport
from covey.operations.admin import GetStatus
from covey.project.project import Log, Project
from covey.system.process_runner import POLL_SECONDS, StopCondition

_POLL_SECONDS = 2
"""How soon the queue notices an approval, a user's commit, or a task that another agent completed."""
_ERROR_RETRY_SECONDS = 10


class BackgroundMerger:
    """A thread that runs the queue whenever its inputs have changed. `aborted` stops a run in progress."""

    def __init__(
        self,
        project: Project,
        state_directory: StateDirectory,
        options: MergeOptions,
        log: Log,
        aborted: threading.Event,
    ) -> None:
        self.merged_count = 0
        self.last_report = MergeReport(target=project.config.target)
        self.last_error = ""
        self._project = project
        self._options = options
        self._log = log
        self._aborted = aborted
        self._session = Session(state_directory, MERGE_SEAT, is_worker=True)
        self._condition = threading.Condition()
        self._requested_count = self._served_count = 0
        self._is_closing = False
        self._last_inputs: object = None
        self._failed_at = 0.0
        self._thread = threading.Thread(target=self._serve_requests, daemon=True)

    @property
    def is_idle(self) -> bool:
        """Whether every requested run has ended."""
        return self._served_count >= self._requested_count

    def start(self) -> None:
        self._thread.start()
        self.request_run()

    def request_run(self) -> int:
        with self._condition:
            self._requested_count += 1
            self._condition.notify_all()
            return self._requested_count

    def wait_until_idle(self, should_stop: StopCondition) -> None:
        """Wait until the queue has decided on every task that is complete now."""
        request_number = self.request_run()
        while self._thread.is_alive():
            with self._condition:
                if self._condition.wait_for(lambda: self._served_count >= request_number, POLL_SECONDS):
                    return
            if should_stop():
                raise OperationStopped("The wait for the merge queue was stopped.")

    def close(self) -> None:
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
        while self._thread.is_alive():
            self._thread.join(POLL_SECONDS)
        self._session.close()

    def _serve_requests(self) -> None:
        while not self._aborted.is_set():
            with self._condition:
                self._condition.wait_for(
                    lambda: self._is_closing or self._requested_count > self._served_count, _POLL_SECONDS
                )
                request_number = self._requested_count
                is_requested = request_number > self._served_count
                if self._is_closing and not is_requested:
                    return
            try:
                if is_requested or self._is_poll_due():
                    self._run_queue()
            except OperationStopped:
                return
            # Even a defect must be reported, and fail the worker, rather than end this thread silently.
            except Exception as error:
                if str(error) != self.last_error:
                    self._log(f"cannot merge now: {error}")
                self.last_error, self._failed_at, self._last_inputs = str(error), time.monotonic(), None
            with self._condition:
                self._served_count = request_number
                self._condition.notify_all()

    def _is_poll_due(self) -> bool:
        if self.last_error and time.monotonic() - self._failed_at < _ERROR_RETRY_SECONDS:
            return False
        # Polling must not restart a node that the user has stopped.
        try:
            self._session.connect(start_node=False)
            self._session.send_request_once(GetStatus())
        except CoveyError, OSError:
            return False
        return True

    def _run_queue(self) -> None:
        project = self._project
        # The queue does this too, but runs only if there is something to merge.
        if self._last_inputs is None:
            record_removed_work(project, self._session, self._log)
        listing = list_candidates(project, self._session)
        has_work = bool(listing.candidates or listing.finished_ids or listing.remote_merges)
        inputs = has_work and (listing, project.get_target_head(), project.approvals.read_approval().commits)
        if inputs == self._last_inputs:
            return
        queue = MergeQueue(project, self._session, self._options, self._log, self._aborted.is_set)
        try:
            report = queue.run() if has_work else queue.report
        finally:
            self.merged_count += len(queue.report.merged)
        if report.target_failure and not self.last_report.target_failure:
            self._log(
                f"{report.target} fails the check by itself, so nothing is merged:\n{report.target_failure}"
            )
        self.last_report, self.last_error, self._last_inputs = report, "", inputs
