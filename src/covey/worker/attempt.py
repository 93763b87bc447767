"""One attempt at one task: prepare, run, commit, check and publish."""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from covey.errors import CoveyError
from covey.git.bundle import BundleError
from covey.git.command import OperationStopped
from covey.git.committing import HookTimeoutError
from covey.git.task_refs import is_attempt_running, lock_attempt, mark_final_commit
from covey.merge_queue.removed_work import record_removed_work
from covey.operations.delivery import GetWorkContext, WorkContext
from covey.project.check import CommandRunner, report_progress
from covey.project.commit_message import extract_summary, list_message_candidates
from covey.project.config import ProjectConfig
from covey.project.project import Log
from covey.protocol.canonical_json import encode_compact
from covey.protocol.delivery import CheckReport, GitState
from covey.protocol.embedded_json import extract_json
from covey.system.process_runner import POLL_SECONDS
from covey.worker.agents import PoolAgent
from covey.worker.conversations import Conversation
from covey.worker.drivers.base import Turn, TurnResult
from covey.worker.drivers.events import AgentEvent, DiagnosticOutput
from covey.worker.handover import HandoverRecorder
from covey.worker.lease import LeaseMonitor, is_disk_full
from covey.worker.outcome import MAX_FIX_ROUNDS, AttemptResult, Outcome, parse_declared_outcome
from covey.worker.pool import WorkerPool
from covey.worker.prompt import build_prompt
from covey.worker.publisher import AttemptStatus, Publisher
from covey.worker.recorder import AttemptRecorder
from covey.worker.step_patch import write_step_patch
from covey.worker.step_workspace import StepWorkspace
from covey.worker.supervisor import AttemptSupervisor
from covey.worker.task_file import Feedback, FeedbackKind, TaskFile
from covey.worker.workspace import DirectoryWorkspace, Workspace, remove_input_files, write_input_files
from covey.worker.worktree_workspace import BranchInUseError, WorktreeWorkspace

_RESULT_TRANSFER_TIMEOUT_SECONDS = 30
_FAILURE_REASONS: dict[FeedbackKind, str] = {
    "check": "The check failed",
    "hook": "A git hook refused the commit",
    "commit_message": "A git hook refused the commit message",
    "stray_work": "Work was left outside the task's branch",
    "conflict": "Conflict markers remain in",
    "undecided_conflict": "No side was chosen for the conflicts in",
    "secret": "The work contains a secret",
    "unsendable": "The commit cannot be sent to the hub",
    "uncommittable": "Work cannot be committed in a submodule or nested repository",
}


class Attempt:
    """`job_index` numbers the worker's jobs from 1."""

    def __init__(
        self, pool: WorkerPool, agent: PoolAgent, lease: LeaseMonitor, job_index: int, log: Log
    ) -> None:
        self._pool = pool
        self._agent = agent
        self._conversation = Conversation()
        self._handover = HandoverRecorder()
        self._lease = lease
        self._assignment = lease.assignment
        self._job_index = job_index
        self._recorder = AttemptRecorder(pool, lease, agent, log)
        self._log, self._log_unrecorded = self._recorder.log, log
        self._publisher = Publisher(lease, pool.redactor, pool.options.retry_delay_seconds, self._log)
        self._workspace: Workspace | None = None
        self._finished_answer: str | None = None
        self._check: CheckReport | None = None
        self._summary = ""
        self._rewritten_commits: set[str] = set()

    def run(self) -> tuple[AttemptResult, AttemptStatus]:
        """Return how the attempt ended, with `text` as a redacted reason, and the state of its task."""
        self._log(f"started: {self._assignment.title}")
        project, task_id, address = self._pool.project, self._assignment.task_id, self._lease.address
        with contextlib.ExitStack() as attempt_lock:
            with contextlib.ExitStack() as worktree_lock:
                try:
                    if project:
                        attempt_lock.enter_context(lock_attempt(project.repository, task_id, address))
                    result = self._run_stages(worktree_lock)
                except (CoveyError, OSError) as error:
                    result = _classify_error(error)
                finally:
                    git = self._workspace.finish() if self._workspace else None
            if self._lease.interrupted.is_set() and result.outcome == Outcome.FAILED:
                # A service manager signals the command as well as the worker.
                result = AttemptResult(Outcome.INTERRUPTED)
            self._pool.pause_agent(self._agent, result)
            if self._workspace and self._workspace.should_submit_failure(result):
                result = AttemptResult(Outcome.DONE, self._publisher.format_reason(result))
            if project and git and result.outcome == Outcome.DONE:
                try:
                    write_step_patch(project.repository, self._assignment, git)
                except (CoveyError, OSError) as error:
                    result = _classify_error(error)
            result = self._pool.limit_free_attempts(task_id, result)
            self._prepare_next_attempt(result)
            if git is None and self._check:
                git = GitState(commit="", check=self._check)
            with self._recorder.finish_attempt(result.outcome):
                status = self._publisher.publish(result, git, self._finished_answer)
                self._publisher.log_kept_directory()
            if self._workspace and status is AttemptStatus.DONE:
                self._workspace.release_task()
        return msgspec.structs.replace(result, text=self._publisher.format_reason(result), detail=""), status

    def _prepare_next_attempt(self, result: AttemptResult) -> None:
        if result.outcome == Outcome.RATE_LIMITED:
            self._handover.publish_note(self._lease, self._agent.name, self._pool.redactor)
        elif result.outcome in (Outcome.FAILED, Outcome.CHECK_FAILED):
            # The conversation may be the cause, as when its context is full.
            self._conversation.discard()

    def _run_stages(self, cleanup: contextlib.ExitStack) -> AttemptResult:
        if result := self._wait_for_dependencies():
            return result
        if self._pool.project and self._assignment.dependencies and not self._assignment.role:
            self._rewritten_commits = record_removed_work(self._pool.project, self._lease.session, self._log)
        context = self._lease.call_node(GetWorkContext(task_id=self._assignment.task_id))
        if context.pending_fixes:
            return AttemptResult(Outcome.INTERRUPTED, f"it now waits for {', '.join(context.pending_fixes)}")
        if not {each.task_id for each in self._assignment.dependencies}.issuperset(context.finished_fixes):
            return AttemptResult(Outcome.INTERRUPTED, "a dependency was fixed meanwhile, so it starts again")
        task = self._build_task_file(context)
        self._conversation = self._pool.conversations.open_conversation(
            self._assignment, context.created_at_ms, self._agent.name
        )
        self._workspace = workspace = self._open_workspace(cleanup, context)
        supervisor = AttemptSupervisor(
            self._pool, self._lease, task, workspace, self._log, is_ai_agent=self._agent.driver.is_ai_agent
        )
        cleanup.callback(supervisor.close)
        supervisor.start()
        workspace.prepare(task)
        was_reminded = False
        while True:
            supervisor.begin_turn()
            turn = self._run_turn(workspace, task, context, supervisor)
            stray_work = workspace.end_turn()
            if not turn.failure:
                turn = TurnResult(workspace.apply_conflict_choices(task, turn.answer))
            result = self._interpret_turn(task, turn)
            state = self._lease.read_task()
            if state.completed_by == self._lease.address:
                return self._commit_completed_task(workspace, task)
            if result and result.outcome == Outcome.DONE:
                self._finished_answer = result.text
            if not self._lease.is_held(state):
                return AttemptResult(Outcome.INTERRUPTED)
            if supervisor.unanswered_question:
                return AttemptResult(Outcome.NEEDS_INPUT, supervisor.unanswered_question)
            if not (turn.failure or stray_work) and supervisor.request_further_turn(turn.answer):
                continue
            if result is None:
                if was_reminded:
                    question = turn.answer.strip() or "The agent ended twice without an answer."
                    return AttemptResult(Outcome.NEEDS_INPUT, question)
                self._log("declared no outcome, and is asked again")
                task.feedback, was_reminded = Feedback("no_outcome", turn.answer), True
            elif result.outcome != Outcome.DONE:
                return result
            elif state.blocked_by:
                return AttemptResult(Outcome.INTERRUPTED, f"it now waits for {', '.join(state.blocked_by)}")
            elif (feedback := stray_work or self._commit_and_check(workspace, task, turn.answer)) is None:
                if not supervisor.request_further_turn(turn.answer, is_final=True):
                    return result
            elif task.round == MAX_FIX_ROUNDS:
                return AttemptResult(Outcome.CHECK_FAILED, _FAILURE_REASONS[feedback.kind], feedback.text)
            else:
                task.feedback, task.round, task.previous_answer = feedback, task.round + 1, result.text
                self._log(f"fix round {task.round} of {MAX_FIX_ROUNDS}. {_summarize_feedback(feedback)}")

    def _wait_for_dependencies(self) -> AttemptResult | None:
        """Wait until each dependency's result and commit are final, and its merge has been decided."""
        pool, session = self._pool, self._lease.session
        parent_address = f"{self._lease.address.partition('/')[0]}/{pool.options.parent_seat}"
        deadline = time.monotonic() + _RESULT_TRANSFER_TIMEOUT_SECONDS
        for dependency in self._assignment.dependencies:
            # A large result arrives from another node in parts.
            while dependency.more:
                if time.monotonic() > deadline:
                    return AttemptResult(
                        Outcome.FAILED,
                        f"The result of {dependency.task_id} could not be read. {dependency.more}",
                    )
                self._sleep()
                latest = session.get_task(dependency.task_id)
                dependency.result, dependency.more = latest.result, latest.more
            # The parent's command is waiting for this worker, so its attempt cannot end first.
            if pool.project and dependency.completed_by != parent_address and not self._assignment.role:
                attempt = pool.project.repository, dependency.task_id, dependency.completed_by
                if is_attempt_running(*attempt):
                    self._log(f"waits for the work of {dependency.task_id} to be committed")
                    while is_attempt_running(*attempt):
                        self._sleep()
                latest = session.get_task(dependency.task_id)
                dependency.commit, dependency.dirty, dependency.merge = (
                    latest.commit,
                    latest.dirty,
                    latest.merge,
                )
        # If the queue gives a dependency a fix task, starting now would only repeat that task's work.
        if pool.merger and any(each.merge == "unmerged" for each in self._assignment.dependencies):
            pool.merger.wait_until_idle(self._lease.should_stop)
        return None

    def _sleep(self) -> None:
        self._lease.interrupted.wait(POLL_SECONDS)
        if self._lease.should_stop():
            raise OperationStopped("The wait was stopped.")

    def _build_task_file(self, context: WorkContext) -> TaskFile:
        task = TaskFile.from_assignment(self._assignment)
        task.steering = context.steering
        for handover, dependency in zip(self._assignment.dependencies, task.dependencies, strict=True):
            record = handover.merge_record
            if record and record.check and not record.check.passed:
                task.feedback = Feedback("check", record.check.log)
            # The commit of a squashed task may have been pruned.
            dependency.commit_missing &= handover.merge != "merged" or self._pool.project is None
        return task

    def _open_workspace(self, cleanup: contextlib.ExitStack, context: WorkContext) -> Workspace:
        pool, should_stop = self._pool, self._lease.should_stop
        step = self._assignment.repository
        if step and not pool.clone_profile.is_initialised:
            raise CoveyError(
                "A step of a repository run needs worktrees in a clone that has had `covey init`."
            )
        # Any other task of a hub brings its own files, and is not a change to the repository.
        is_outside_project = bool(self._assignment.role) and not (step or pool.options.use_worktrees)
        if pool.project is None or is_outside_project:
            config = ProjectConfig(check=pool.options.check or "") if is_outside_project else pool.config
            commands = CommandRunner(pool.runner, pool.redactor, self._log, should_stop)
            environment = pool.environment | {"COVEY_JOB_INDEX": str(self._job_index)}
            return DirectoryWorkspace(pool.directory, environment, config, commands)
        create_workspace: Callable[..., WorktreeWorkspace] = WorktreeWorkspace
        if step:
            bundle_directory = Path(self._assignment.bundle_directory)
            create_workspace = functools.partial(StepWorkspace, step, bundle_directory, pool.clone_profile)
        return create_workspace(
            pool.project,
            cleanup.enter_context(pool.project.worktrees.acquire_task_worktree(self._conversation.directory)),
            self._log,
            should_stop,
            job_index=self._job_index,
            context=context,
            rewritten_commits=self._rewritten_commits,
            hook_timeout_seconds=pool.options.timeout_seconds,
        )

    def _run_turn(
        self, workspace: Workspace, task: TaskFile, context: WorkContext, supervisor: AttemptSupervisor
    ) -> TurnResult:
        pool, seat = self._pool, self._lease.session.seat
        task_path = pool.temporary_directory / f"{seat}.json"
        # The system may have cleared old temporary files.
        task_path.parent.mkdir(mode=0o700, exist_ok=True)
        task_path.write_bytes(encode_compact(task))
        environment = workspace.begin_turn() | pool.build_agent_environment(seat, task.task_id, task_path)
        # The agent's own client sets it for the directory that it runs in.
        environment.pop("CLAUDE_PROJECT_DIR", None)
        prompt = build_prompt(
            task, context, is_ai_agent=self._agent.driver.is_ai_agent, is_merging=workspace.is_merging
        )
        turn = Turn(
            prompt=prompt.text,
            directory=workspace.directory,
            checkout_directory=pool.directory,
            extra_directories=tuple(
                path
                for path in (workspace.root, Path(task.folder or workspace.directory))
                if not path.is_relative_to(workspace.directory)
            ),
            environment=environment | {"PWD": str(workspace.directory)},
            project_commands=tuple(filter(None, [pool.config.check, pool.config.setup])),
            check_command=pool.config.check,
            timeout_seconds=pool.options.timeout_seconds,
            should_stop=report_progress("the agent", self._log, self._lease.should_stop),
            conversation=self._conversation,
            supervisor=supervisor,
        )
        try:
            write_input_files(workspace.directory, prompt.input_files)
            return self._recorder.run_turn(self._agent.driver, turn, context, self._show_event)
        finally:
            remove_input_files(workspace.directory, prompt.input_files)

    def _interpret_turn(self, task: TaskFile, turn: TurnResult) -> AttemptResult | None:
        """Return the outcome that `turn` claims, or None if an AI agent declared none."""
        if turn.failure:
            self._publisher.save_output(turn.undecodable_output)
            return turn.failure
        if declared := parse_declared_outcome(turn.answer):
            return declared
        if not self._agent.driver.is_ai_agent or (task.result_schema is not None and _has_json(turn.answer)):
            return AttemptResult(Outcome.DONE, turn.answer)
        return None

    def _commit_and_check(self, workspace: Workspace, task: TaskFile, answer: str) -> Feedback | None:
        # A script's output is data, unless it follows the protocol for agents or was asked for a message.
        declared = parse_declared_outcome(answer)
        has_summary = declared or (task.feedback and task.feedback.kind == "commit_message")
        summary = (
            extract_summary(declared.text if declared else answer) if has_summary and not task.folder else ""
        )
        self._summary = self._pool.redactor.redact_text(summary) or self._summary or task.title
        messages = list_message_candidates(
            self._pool.config.commit_message, task.task_id, task.title, self._summary
        )
        if feedback := self._lease.retry_call(
            lambda: workspace.commit_work(task, messages), lambda _: is_disk_full(workspace.directory)
        ):
            return feedback
        self._check = workspace.run_check(task)
        self._recorder.record_check(self._check)
        return Feedback("check", self._check.log) if self._check and not self._check.passed else None

    def _commit_completed_task(self, workspace: Workspace, task: TaskFile) -> AttemptResult:
        """The command's own completion stands. The merge queue will decide on the commit made here."""
        self._finished_answer = None
        if feedback := self._commit_and_check(workspace, task, ""):
            self._log(_summarize_feedback(feedback))
        project = self._pool.project
        if project and task.branch and (feedback is None or feedback.kind == "check"):
            mark_final_commit(
                project.repository, task.task_id, self._lease.address, f"refs/heads/{task.branch}"
            )
        return AttemptResult(Outcome.DONE)

    def _show_event(self, event: AgentEvent) -> None:
        self._handover.record_event(event)
        if self._pool.options.verbose and isinstance(event, DiagnosticOutput):
            for line in event.text.splitlines():
                self._log_unrecorded(f"| {line}")


def _classify_error(error: CoveyError | OSError) -> AttemptResult:
    match error:
        case OperationStopped():
            return AttemptResult(Outcome.INTERRUPTED)
        case HookTimeoutError() | BundleError():
            return AttemptResult(Outcome.FAILED, str(error))
        case BranchInUseError():
            return AttemptResult(
                Outcome.NEEDS_INPUT, f"{error} Switch that checkout to another branch, then answer."
            )
    return AttemptResult(Outcome.ENVIRONMENT_ERROR, str(error))


def _has_json(answer: str) -> bool:
    """Return whether `answer` holds JSON. The hub validates it against the schema."""
    with contextlib.suppress(ValueError):
        return extract_json(answer) is not None
    return False


def _summarize_feedback(feedback: Feedback) -> str:
    return "\n".join([f"{_FAILURE_REASONS[feedback.kind]}:", *feedback.text.splitlines()[-4:]])
