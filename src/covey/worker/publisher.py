"""The last stage of an attempt: reports its outcome to the node, without losing a finished result."""

import contextlib
import enum
import time

from covey.client.session import truncate_start
from covey.concurrency.backoff import compute_backoff
from covey.config.redaction import Redactor
from covey.config.unreported import save_unreported_result
from covey.errors import CoveyError
from covey.operations import table
from covey.operations.delivery import RecordAttempt, SuspendTask
from covey.operations.results import TaskView
from covey.project.project import Log
from covey.protocol.delivery import MAX_QUESTION_LENGTH, GitState
from covey.protocol.run_names import find_run_name
from covey.protocol.validation import MAX_REASON_LENGTH
from covey.worker.lease import LeaseMonitor, is_disk_full, is_storage_error
from covey.worker.outcome import EFFECTS, MAX_BACKOFF_SECONDS, AttemptResult, Outcome


class AttemptStatus(enum.Enum):
    """The state in which an attempt left its task."""

    DONE = enum.auto()
    WILL_RETRY = enum.auto()
    FAILED = enum.auto()
    NEEDS_INPUT = enum.auto()
    RELEASED = enum.auto()


class Publisher:
    """Every text passes through `redactor` here, before it leaves the worker."""

    def __init__(self, lease: LeaseMonitor, redactor: Redactor, retry_delay_seconds: float, log: Log) -> None:
        self._lease = lease
        self._session = lease.session
        self._assignment = lease.assignment
        self._task_id = lease.assignment.task_id
        self._redactor = redactor
        self._retry_delay_seconds = retry_delay_seconds
        self._log = log
        self._started_at = time.monotonic()

    def publish(
        self, result: AttemptResult, git: GitState | None, finished_answer: str | None
    ) -> AttemptStatus:
        """Apply the effect of `result`. `finished_answer` is the last answer that claimed to be done."""
        try:
            task = self._lease.read_task()
            if (
                git
                and git.base
                and not self._assignment.role
                and result.outcome != Outcome.DONE
                and self._lease.is_held(task)
            ):
                self._lease.call_node(RecordAttempt(task_id=self._task_id, git=git))
            if task.completed_by == self._lease.address:
                return self._finish_completed_task(git)
            if not self._lease.is_held(task):
                return self._report_lost_lease(task, git, finished_answer)
            return self._apply_effect(result, git, finished_answer)
        except CoveyError, OSError:
            self.save_output(finished_answer)
            raise

    def save_output(self, output: str | bytes | None) -> None:
        """Keep output that the node did not take. On a full disk, wait for space."""
        if output:
            directory, label = self._session.state_directory, self._task_id.replace(":", "-")
            path = self._lease.retry_call(
                lambda: save_unreported_result(directory, label, output),
                lambda _: is_disk_full(directory.path),
            )
            self._log(f"its output is kept in {path}")

    def log_kept_directory(self) -> None:
        """Print the path of a finished hub task's directory, if the node kept it for undelivered files."""
        if self._assignment.folder:
            with contextlib.suppress(CoveyError):
                if (task := self._session.get_task(self._task_id)).folder and not task.held_by_you:
                    self._log(f"files that were not delivered are kept in {task.folder}")

    def _apply_effect(self, result: AttemptResult, git: GitState | None, answer: str | None) -> AttemptStatus:
        effect = EFFECTS[result.outcome].task
        if effect == "complete":
            return self._complete_task(result.text, git)
        self.save_output(answer)
        if effect == "suspend":
            return self._suspend_task(result.text, is_over_budget=result.outcome == Outcome.OVER_BUDGET)
        if effect == "release":
            return self._release_task(self.format_reason(result))
        return self._fail_task(self.format_reason(result))

    def format_reason(self, result: AttemptResult) -> str:
        text, detail = (self._redactor.redact_text(each.strip()) for each in (result.text, result.detail))
        if not detail:
            return truncate_start(text, MAX_REASON_LENGTH)
        return f"{text}: {truncate_start(detail, max(100, MAX_REASON_LENGTH - len(text) - 2))}"

    def _finish_completed_task(self, git: GitState | None) -> AttemptStatus:
        if git and git.base and not self._assignment.role:
            self._lease.call_node(RecordAttempt(task_id=self._task_id, git=git))
        self._log(f"completed by the command itself{_describe_commit(git)}")
        return AttemptStatus.DONE

    def _report_lost_lease(self, task: TaskView, git: GitState | None, answer: str | None) -> AttemptStatus:
        was_failed = task.status != "cancelled" and task.attempts > self._assignment.attempts
        if answer is not None and not was_failed and (task.holder or task.status != "open"):
            # The node keeps it as a late result.
            return self._complete_task(answer, git, is_late=True)
        self.save_output(answer)
        if was_failed:
            self._log(f"failed: {task.last_error}")
            return _get_failure_status(task)
        self._log(f"stopped: it is {'no longer leased to us' if task.status == 'open' else task.status}")
        return AttemptStatus.RELEASED

    def _complete_task(self, answer: str, git: GitState | None, *, is_late: bool = False) -> AttemptStatus:
        operation = table.CompleteTask(
            task_id=self._task_id,
            result=self._redactor.redact_text(answer),
            generation=self._assignment.lease.generation,
            git=git,
        )
        try:
            reply = self._lease.retry_call(lambda: self._session.send_request(operation), is_storage_error)
        except CoveyError as error:
            if is_storage_error(error):
                raise
            return self._handle_rejected_result(error, answer)
        if is_late or reply.result.task.status != "done":
            self._log(f"finished too late: {reply.text}")
            return AttemptStatus.RELEASED
        self._log(f"done in {time.monotonic() - self._started_at:.1f} s{_describe_commit(git)}")
        return AttemptStatus.DONE

    def _handle_rejected_result(self, error: CoveyError, answer: str) -> AttemptStatus:
        task, is_hub_task = self._lease.read_task(), bool(self._assignment.role)
        if error.details.get("conflicts"):
            # The node offers it again, with the other step's changes in its directory.
            self._log(error.message)
            return AttemptStatus.RELEASED
        if is_hub_task and task.attempts > self._assignment.attempts:
            # The hub offers it again, with the reason.
            self._log(error.message)
            return _get_failure_status(task)
        if self._lease.is_held(task):
            self.save_output(answer)
            return self._fail_task(
                self.format_reason(AttemptResult(Outcome.FAILED, "The result was refused", str(error)))
            )
        # The node keeps a result that a hub did not take.
        if not is_hub_task:
            self.save_output(answer)
        self._log(f"stopped: {error}")
        return AttemptStatus.RELEASED

    def _suspend_task(self, question: str, *, is_over_budget: bool) -> AttemptStatus:
        question = self._redactor.redact_text(question.strip()) or "The agent needs input, but asked nothing."
        question = truncate_start(question, MAX_QUESTION_LENGTH)
        try:
            operation = SuspendTask(task_id=self._task_id, question=question, is_over_budget=is_over_budget)
            task = self._lease.call_node(operation).task
        except CoveyError as error:
            self._log(f"stopped: {error}")
            return AttemptStatus.RELEASED
        if not self._assignment.role:
            hint = "" if is_over_budget else f"\nAnswer with: covey task answer {self._task_id} TEXT"
        elif task.question:
            hint = f"\nThe goal's owner answers in: covey swarm --resume {find_run_name(self._task_id)}"
        else:
            self._log(f"failed, since only a goal's step can wait for an answer: {question}")
            return _get_failure_status(task)
        self._log(f"needs input: {question}{hint}")
        return AttemptStatus.NEEDS_INPUT

    def _fail_task(self, reason: str) -> AttemptStatus:
        delay = compute_backoff(
            self._assignment.attempts + 1,
            self._retry_delay_seconds,
            max(MAX_BACKOFF_SECONDS, self._retry_delay_seconds),
        )
        operation = table.FailTask(
            task_id=self._task_id,
            reason=reason or "The command declared a failure, and gave no reason",
            generation=self._assignment.lease.generation,
            retry_delay_seconds=delay,
        )
        try:
            task = self._lease.retry_call(lambda: self._session.fail_task(operation), is_storage_error).task
        except CoveyError as error:
            self._log(f"stopped: {error}")
            return AttemptStatus.RELEASED
        if task.status == "failed":
            hint = "" if self._assignment.role else f"\nRun it again with: covey task retry {self._task_id}"
            self._log(f"failed for good: {operation.reason}{hint}")
        else:
            wait = f", to be retried in {delay:g} s" if task.retry_at else ""
            self._log(f"failed attempt {task.attempts}{wait}: {operation.reason}")
        return _get_failure_status(task)

    def _release_task(self, reason: str) -> AttemptStatus:
        # The lease may have been lost meanwhile.
        with contextlib.suppress(CoveyError):
            self._session.release_task(self._task_id, reason)
        self._log(f"handed back: {reason}" if reason else "handed back")
        return AttemptStatus.RELEASED


def _get_failure_status(task: TaskView) -> AttemptStatus:
    return AttemptStatus.FAILED if task.status == "failed" else AttemptStatus.WILL_RETRY


def _describe_commit(git: GitState | None) -> str:
    if git is None:
        return ""
    check = "" if git.check is None else f", check {'passed' if git.check.passed else 'failed'}"
    if git.no_change:
        return f", with no change{check}"
    return f", on {git.branch}" * bool(git.branch) + ", with uncommitted changes" * git.dirty + check
