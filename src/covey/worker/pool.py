"""What all the jobs of one `covey work` share: its project, its agents, its limits and its totals."""

import contextlib
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from covey.config.node_settings import NodeSettings
from covey.config.redaction import Redactor
from covey.config.settings import load_settings
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.git.repository import Repository
from covey.operations.results import Assignment
from covey.project.check import CommandRunner, require_program
from covey.project.config import ProjectConfig
from covey.project.project import Log, Project, find_config_file, load_config
from covey.protocol.usage import Budget
from covey.system.files import create_agent_directory, remove_tree
from covey.system.process_runner import ProcessRunner
from covey.worker.agents import PoolAgent, create_agents
from covey.worker.clone_profile import CloneProfile
from covey.worker.conversations import ConversationStore
from covey.worker.drivers.base import Turn
from covey.worker.options import WorkerOptions
from covey.worker.outcome import EFFECTS, MAX_FREE_RATE_LIMITS, AttemptResult, Outcome
from covey.worker.publisher import AttemptStatus
from covey.worker.transcript.store import TranscriptQuota, TranscriptStore
from covey.worker.usage.worker_budget import WorkerBudget

if TYPE_CHECKING:
    from covey.worker.merger import BackgroundMerger


class WorkerPool:
    """Creating one validates the options and the project, and installs adapters. Thread-safe."""

    def __init__(self, state_directory: StateDirectory, options: WorkerOptions, log: Log) -> None:
        self.state_directory = state_directory
        self.options = options
        self.log = log
        self.directory = Path.cwd()
        self.environment = dict(os.environ)
        self.interrupted = threading.Event()
        """Running commands are to be stopped, and their tasks released."""
        self.aborted = threading.Event()
        """A signal arrived, so the merge queue stops too."""
        self.fatal_error: BaseException | None = None
        """Why no more tasks are taken. Running commands may finish."""
        self.status_counts: Counter[AttemptStatus] = Counter()
        self.has_completed_backlog_task = False
        self.conversations = ConversationStore(Path(state_directory.get_path("conversations")))
        budget = Budget(options.max_cost_usd or 0, options.max_tokens or 0)
        self.budget = WorkerBudget(budget, options.jobs, log)
        max_megabytes = load_settings(state_directory, NodeSettings).max_transcripts_mb
        self.transcript_quota = TranscriptQuota(TranscriptStore(state_directory), max_megabytes)
        self._lock = threading.Lock()
        self._reserved_task_count = self._finished_task_count = 0
        self._rate_limit_counts: Counter[str] = Counter()
        with contextlib.ExitStack() as cleanup:
            self.runner = cleanup.enter_context(contextlib.closing(ProcessRunner()))
            self.config, self.project = self._load_project()
            self.redactor = self.project.redactor if self.project else Redactor(os.environ, [".env"])
            self.clone_profile = CloneProfile(self.project, state_directory)
            self.merger = self._create_merger()
            self.agents = create_agents(options, state_directory, self.runner, log)
            self.temporary_directory = create_agent_directory("covey-work-")
            cleanup.callback(remove_tree, self.temporary_directory)
            self._cleanup = cleanup.pop_all()
        for agent in self.agents:
            self.budget.announce_agent(agent.name, reports_cost=agent.reports_cost)

    @property
    def is_stopping(self) -> bool:
        return self.interrupted.is_set() or self.fatal_error is not None or self.budget.is_exhausted

    @property
    def has_reached_task_limit(self) -> bool:
        return self.options.max_tasks is not None and self._finished_task_count >= self.options.max_tasks

    def verify_agents(self) -> None:
        """Raise CoveyError if an agent cannot start, uses another protocol version or has no login."""
        turn = Turn(
            prompt="",
            directory=self.directory,
            checkout_directory=self.directory,
            extra_directories=(),
            environment=self.environment,
            project_commands=tuple(filter(None, [self.config.check, self.config.setup])),
            check_command=self.config.check,
            timeout_seconds=None,
            should_stop=self.interrupted.is_set,
        )
        drivers = {agent.name: agent.driver for agent in self.agents}
        with ThreadPoolExecutor(len(drivers)) as executor:
            failures = executor.map(lambda driver: driver.verify_agent(turn), drivers.values())
        for name, failure in zip(drivers, failures, strict=True):
            if failure and failure.outcome in (Outcome.FAILED, Outcome.ENVIRONMENT_ERROR):
                reason = ": ".join(filter(None, [failure.text, failure.detail.strip()[-1000:]]))
                message = f"{name} cannot take tasks. {self.redactor.redact_text(reason)}"
                raise CoveyError(message, code="environment_error")

    def get_job_agent(self, job_index: int) -> PoolAgent:
        """Assign the agents to the jobs in turn. `job_index` counts from 1."""
        return self.agents[(job_index - 1) % len(self.agents)]

    def choose_agent(self, job_agent: PoolAgent, task: Assignment) -> PoolAgent:
        """Prefer the agent that asked the question, or wrote the work, with which `task` continues."""
        # A hub chose the seat for the model that it announced.
        if task.role or not (task.answers or task.replaces or task.fixes):
            return job_agent
        name = self.conversations.find_agent_name(task)
        return next((agent for agent in self.agents if agent.name == name and agent.is_available), job_agent)

    def run_directory_setup(self) -> None:
        """Without worktrees, run set-up once, in the worker's own directory."""
        if self.project is None and self.config.setup:
            commands = CommandRunner(self.runner, self.redactor, self.log, self.interrupted.is_set)
            timeout_seconds = self.config.check_timeout_seconds
            report = commands.run_command(
                "set-up", self.config.setup, self.directory, self.environment, timeout_seconds
            )
            if not report.passed:
                raise CoveyError(f"Set-up failed:\n{report.log}", code="setup_failed")
            require_program("check", self.config.check, self.directory, self.environment)

    def build_agent_environment(self, seat: str, task_id: str, task_path: Path) -> dict[str, str]:
        variables = {
            "COVEY_AGENT": seat,
            "COVEY_WORKER": "1",
            "COVEY_TASK_ID": task_id,
            "COVEY_TASK_FILE": str(task_path),
        }
        # The command may run in another directory than this process.
        if root := os.environ.get("COVEY_CONFIG_DIR"):
            variables["COVEY_CONFIG_DIR"] = StateDirectory(root).path
        return variables

    def reserve_task(self) -> bool:
        """Count one task toward --max-tasks, before asking for it. Return False at the limit."""
        with self._lock:
            if self.options.max_tasks is not None and self._reserved_task_count >= self.options.max_tasks:
                return False
            self._reserved_task_count += 1
            return True

    def cancel_reservation(self) -> None:
        with self._lock:
            self._reserved_task_count -= 1

    def limit_free_attempts(self, task_id: str, result: AttemptResult) -> AttemptResult:
        """Turn a rate limit into a failure once `task_id` has had too many, since it may be their cause."""
        if result.outcome != Outcome.RATE_LIMITED:
            return result
        with self._lock:
            self._rate_limit_counts[task_id] += 1
            if self._rate_limit_counts[task_id] <= MAX_FREE_RATE_LIMITS:
                return result
            del self._rate_limit_counts[task_id]
        return AttemptResult(
            Outcome.FAILED, f"It was rate limited over {MAX_FREE_RATE_LIMITS} times", result.detail
        )

    def pause_agent(self, agent: PoolAgent, result: AttemptResult) -> None:
        """Pause the account of `agent` if `result` requires it. Call it before the task is released."""
        if EFFECTS[result.outcome].worker == "pause":
            agent.limit.start_pause(result.reset_time)

    def record_attempt(
        self, agent: PoolAgent, result: AttemptResult, status: AttemptStatus, *, is_hub_task: bool
    ) -> None:
        """Count an attempt, and apply its effect on the jobs of `agent`."""
        with self._lock:
            self.status_counts[status] += 1
            self.has_completed_backlog_task |= status is AttemptStatus.DONE and not is_hub_task
            self._reserved_task_count -= status is AttemptStatus.RELEASED
            self._finished_task_count += status is not AttemptStatus.RELEASED
            match EFFECTS[result.outcome].worker:
                case "stop":
                    subject = self._describe_jobs(agent)
                    message = f"{subject} stopped, and the task used no attempt. {result.text}"
                    self._stop_agent(agent, CoveyError(message, code="environment_error"))
                case "continue" if status is not AttemptStatus.RELEASED:
                    agent.limit.reset_backoff()
                    is_failure = status in (AttemptStatus.WILL_RETRY, AttemptStatus.FAILED)
                    self._count_failure(agent, is_failure=is_failure)
        if self.merger and status is AttemptStatus.DONE:
            self.merger.request_run()

    def abort(self) -> None:
        """Stop the running commands and the merge queue. Safe to call from a signal handler."""
        self.aborted.set()
        self.interrupted.set()

    def close(self) -> None:
        self._cleanup.close()

    def _load_project(self) -> tuple[ProjectConfig, Project | None]:
        options = self.options
        is_initialised = find_config_file(self.directory) is not None
        config = ProjectConfig(check=options.check or "", setup=options.setup or "")
        project = None
        if is_initialised or options.use_worktrees or options.merge:
            repository = Repository(self.directory, self.runner)
            config = load_config(
                repository, self.state_directory, self.log, check=options.check, setup=options.setup
            )
            if options.use_worktrees is not False:
                project = Project(repository, config, self.state_directory, self.log)
                project.get_target_head()
        if not config.setup:
            directory = project.repository.root if project else self.directory
            require_program("check", config.check, directory, self.environment)
        return config, project

    def _create_merger(self) -> BackgroundMerger | None:
        if not (self.options.merge and self.project):
            return None
        # Imported lazily, so that a worker without --merge starts sooner.
        from covey.merge_queue.queue import MergeOptions, require_check
        from covey.worker.merger import BackgroundMerger

        require_check(self.project)
        self.project.require_target_branch()
        options = MergeOptions(squash=self.options.squash)
        return BackgroundMerger(
            self.project, self.state_directory, options, lambda text: self.log(f"merge  {text}"), self.aborted
        )

    def _count_failure(self, agent: PoolAgent, *, is_failure: bool) -> None:
        agent.consecutive_failures = agent.consecutive_failures + 1 if is_failure else 0
        if 0 < self.options.max_failures <= agent.consecutive_failures:
            error = CoveyError(
                f"The command failed {agent.consecutive_failures} times in a row, so "
                f"{self._describe_jobs(agent).lower()} stopped before it could fail the whole backlog.",
                code="too_many_failures",
                hint="Correct the command, or raise --max-failures.",
            )
            self._stop_agent(agent, error)

    def _stop_agent(self, agent: PoolAgent, error: CoveyError) -> None:
        """End the jobs of `agent`. The worker ends once no other agent remains."""
        if agent.error is None:
            agent.error = error
            if all(each.error for each in self.agents):
                self.fatal_error = self.fatal_error or error
            else:
                self.log(str(error))

    def _describe_jobs(self, agent: PoolAgent) -> str:
        return "The worker" if all(each is agent for each in self.agents) else f"Agent {agent.name}"
