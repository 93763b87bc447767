"""A worker's jobs. Each has a seat and a thread, and takes one task after another."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from covey.client.connection import NodeNotRunning
from covey.client.mailbox import Mailbox
from covey.client.rpc import NodeGone
from covey.client.session import Session
from covey.git.command import OperationStopped
from covey.operations import table
from covey.operations.results import AgentView, Assignment, NextWork, Tasks
from covey.protocol.presence import WORKER_ROLE
from covey.protocol.run_names import format_task_id
from covey.system.process_runner import POLL_SECONDS
from covey.worker.attempt import Attempt
from covey.worker.idle_policy import forecast_work
from covey.worker.lease import LeaseMonitor
from covey.worker.pool import WorkerPool
from covey.worker.pool_reporter import PoolReporter
from covey.worker.usage_limits import format_pause_end

_WAIT_SECONDS = 1
"""A wait for work ends as soon as there is some. This only bounds how long Ctrl-C takes."""
_PAUSED_POLL_SECONDS = 3
"""How often a paused job with --until-empty reads the backlog, which others may finish."""
_IDLE_AGENT_TIMEOUT_SECONDS = 3
"""How long an idle agent is given to take a task that this worker's tasks depend on."""


def run_jobs(pool: WorkerPool, on_ready: Callable[[], None]) -> None:
    """Run the jobs, and the merge queue if there is one, until they end. Raise the pool's fatal error.

    `on_ready` is called once every seat is attached, before any task is taken.
    """
    started_at, max_seconds, reporter = time.monotonic(), pool.options.max_seconds, PoolReporter(pool)
    pool.verify_agents()
    pool.conversations.remove_expired()
    pool.run_directory_setup()
    with contextlib.ExitStack() as cleanup:
        jobs = [
            cleanup.enter_context(contextlib.closing(Job(pool, index + 1, reporter)))
            for index in range(pool.options.jobs)
        ]
        # Seats are attached in order, so that a restarted worker gets the same names.
        for job in jobs:
            job.attach_seat()
        on_ready()
        if pool.merger:
            cleanup.callback(pool.merger.close)
            pool.merger.start()
        threads = [threading.Thread(target=job.run) for job in jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                # On Windows, a wait without a timeout would block Ctrl-C.
                thread.join(0.25)
                if (
                    max_seconds
                    and time.monotonic() - started_at > max_seconds
                    and not pool.interrupted.is_set()
                ):
                    pool.log(f"stopping: --max-time of {max_seconds:g} s was reached")
                    pool.interrupted.set()
    error = pool.fatal_error or next((agent.error for agent in pool.agents if agent.error), None)
    reporter.report_exit(has_failed=error is not None)
    if error:
        raise error


class Job:
    """One seat. `index` counts from 1."""

    def __init__(self, pool: WorkerPool, index: int, reporter: PoolReporter) -> None:
        self._pool = pool
        self._reporter = reporter
        self._index = index
        self._session = Session(pool.state_directory, pool.options.name, attach=True, is_worker=True)
        self._mailbox = Mailbox(self._session)
        self._address = ""
        self._agent = pool.get_job_agent(index)
        self._model = self._agent.model
        self._has_logged_wait = False
        self._has_flushed_merges = False
        self._work_expected_at = self._announced_pause_end = 0.0
        self._work_possible_since: float | None = None

    def attach_seat(self) -> None:
        # Otherwise a hub would go on ranking this command by the model of the seat's previous one.
        if not self._model and (presence := self._get_presence()) and presence.model:
            self._model = "unknown"
        self._announce_status("idle")
        # A worker that was killed in this seat may have left leases.
        self._session.release_unknown_tasks(())
        agent_suffix = f", with {self._agent.name}" if self._pool.options.agents else ""
        self._log(f"ready as {self._address}{agent_suffix}")

    def run(self) -> None:
        try:
            self._take_tasks()
        except OperationStopped:
            pass
        except BaseException as error:
            self._pool.fatal_error = self._pool.fatal_error or error

    def close(self) -> None:
        self._session.close()

    def _take_tasks(self) -> None:
        pool, wait_seconds = self._pool, 0
        while not (pool.is_stopping or self._agent.error):
            if pool.has_reached_task_limit:
                self._log(f"finished. --max-tasks of {pool.options.max_tasks} was reached")
                return
            if pause_end := self._agent.limit.read_pause_end():
                with self._wait_if_node_stops():
                    if not self._wait_while_paused(pause_end):
                        self._log("finished. No task is left to wait for")
                        return
                continue
            if not pool.reserve_task():
                # Another job may yet release its task.
                pool.interrupted.wait(POLL_SECONDS)
                continue
            work = self._request_task(wait_seconds)
            if work and work.task:
                with self._reporter.track_attempt():
                    self._run_task(work.task, has_unread_mail=bool(work.unread))
                wait_seconds = 0
                continue
            pool.cancel_reservation()
            if work is None:
                continue
            with self._wait_if_node_stops():
                if not pool.options.until_empty or self._is_work_expected(work):
                    if wait_seconds:
                        self._report_waiting(work)
                    wait_seconds, self._has_flushed_merges = _WAIT_SECONDS, False
                elif pool.merger and not self._has_flushed_merges:
                    # The merge queue may yet add a fix task.
                    pool.merger.wait_until_idle(pool.interrupted.is_set)
                    self._has_flushed_merges, wait_seconds = True, 0
                else:
                    self._log(f"finished. {work.reason}")
                    return

    @contextlib.contextmanager
    def _wait_if_node_stops(self) -> Iterator[None]:
        """Enclose an idle job's calls. If the node goes away, leave the block once it is back."""
        self._session.restarts_stopped_node = False
        try:
            yield
        except NodeGone as error:
            self._reconnect(was_stopped=error.was_stopped)
        finally:
            self._session.restarts_stopped_node = True

    def _wait_while_paused(self, pause_end: float) -> bool:
        """Wait for a part of the pause. Return False if --until-empty has no reason to wait for its end."""
        pool, agent = self._pool, self._agent
        if pause_end != self._announced_pause_end:
            self._announced_pause_end = pause_end
            notice = f"rate limited: paused until {format_pause_end(pause_end)}"
            if agent.limit.claim_announcement(pause_end):
                pool.log(f"{agent.name} is {notice}")
            self._announce_status("blocked", note=notice)
        if pool.options.until_empty and time.monotonic() - self._work_expected_at > _PAUSED_POLL_SECONDS:
            if pool.merger:
                pool.merger.wait_until_idle(pool.interrupted.is_set)
            if not self._is_work_expected_after_pause():
                return False
        pool.interrupted.wait(min(pause_end - time.time(), _WAIT_SECONDS))
        return True

    def _request_task(self, wait_seconds: int) -> NextWork | None:
        """Return None if the node went away during the request, once it is back."""
        with self._wait_if_node_stops():
            clone = self._pool.clone_profile.describe_clone(self._address.partition("/")[0], self._agent.name)
            request = table.NextTask(wait_seconds=wait_seconds, clone=clone)
            return self._session.send_request_once(request).result
        return None

    def _run_task(self, task: Assignment, *, has_unread_mail: bool) -> None:
        pool = self._pool
        # Another job may have hit a usage limit while this one was waiting for work.
        if pool.is_stopping or not self._agent.is_available:
            self._session.release_task(task.task_id)
            pool.cancel_reservation()
            return
        agent = pool.choose_agent(self._agent, task)
        self._announce_status("working", model=agent.model)
        if has_unread_mail:
            # Old notices would mislead the command. Messages stay for it to read.
            self._mailbox.take_unread(lambda event: event.kind != "message")

        def log(text: str) -> None:
            self._log(f"{format_task_id(task.task_id)}  {text}")

        lease = LeaseMonitor(self._session, self._address, task, pool.interrupted, log)
        if agent is not self._agent:
            log(f"runs with {agent.name}, which has its conversation")
        result, status = Attempt(pool, agent, lease, self._index, log).run()
        pool.record_attempt(agent, result, status, is_hub_task=bool(task.role))
        # The command may have reserved files in this seat, or announced itself in it.
        with contextlib.suppress(NodeGone):
            self._session.call(table.ReleaseFiles())
        self._announce_status("working")
        self._has_logged_wait = self._has_flushed_merges = False
        self._work_possible_since = None

    def _reconnect(self, *, was_stopped: bool) -> None:
        """Restart a node that crashed, or wait for one that the user stopped."""
        if was_stopped:
            self._log("waiting for the node, which was stopped")
            self._has_logged_wait = False
        while not self._pool.is_stopping:
            try:
                self._session.connect(start_node=not was_stopped)
                # A lease may have been granted just before the node went away.
                self._session.release_unknown_tasks(())
                return
            except NodeNotRunning:
                self._pool.interrupted.wait(0.1)
            except NodeGone as error:
                was_stopped = error.was_stopped

    def _announce_status(
        self, status: Literal["idle", "working", "blocked"], *, note: str | None = None, model: str = ""
    ) -> None:
        capabilities = list(dict.fromkeys(self._pool.options.capabilities))
        presence = self._get_presence()
        model = model or self._model or (presence.model if presence else "")
        expected = WORKER_ROLE, status, capabilities, model
        if (
            not note
            and presence
            and (presence.role, presence.status, presence.capabilities, presence.model) == expected
        ):
            self._address = presence.address
        else:
            announcement = table.AnnounceSelf(
                role=WORKER_ROLE, status=status, capabilities=capabilities, model=model, note=note
            )
            self._address = self._session.call(announcement).address

    def _get_presence(self) -> AgentView | None:
        return next((agent for agent in self._session.call(table.ListAgents()).agents if agent.is_self), None)

    def _report_waiting(self, work: NextWork) -> None:
        self._announce_status("idle")
        if not self._has_logged_wait:
            self._log(f"waiting. {work.reason}")
            self._has_logged_wait = True
        if not self._pool.options.until_empty:
            self._reporter.report_if_idle(lambda: self._is_work_expected(work))

    def _is_work_expected(self, work: NextWork) -> bool:
        if work.withheld.get("catching_up"):
            return True
        # This spares reading a long backlog after every request.
        if work.open and time.monotonic() - self._work_expected_at < _WAIT_SECONDS / 2:
            return True
        listing = self._session.call(table.ListTasks())
        if self._is_hub_busy(listing):
            return True
        return bool(work.open) and self._is_backlog_work_expected(listing, work.withheld.get("untrusted", 0))

    def _is_work_expected_after_pause(self) -> bool:
        """Decide from the listing alone, since asking for work would lease a task."""
        listing = self._session.call(table.ListTasks())
        if self._is_hub_busy(listing) or any(task.role and task.status == "open" for task in listing.tasks):
            self._work_expected_at = time.monotonic()
            return True
        trusted_tasks = [task for task in listing.tasks if not task.untrusted]
        return self._is_backlog_work_expected(msgspec.structs.replace(listing, tasks=trusted_tasks), 0)

    def _is_hub_busy(self, listing: Tasks) -> bool:
        # Under another worker, the hub's step in progress may be the one that waits for this worker to end.
        return bool(listing.counts.get("hub_under_way")) and not self._pool.options.parent_seat

    def _is_backlog_work_expected(self, listing: Tasks, untrusted_count: int) -> bool:
        now = time.monotonic()
        forecast = forecast_work(
            [task for task in listing.tasks if not task.role],
            self._session.call(table.ListAgents()).agents,
            untrusted_count,
            self._pool.options.parent_seat,
        )
        if forecast == "coming":
            self._work_expected_at, self._work_possible_since = now, None
            return True
        self._work_possible_since = self._work_possible_since or now
        return forecast == "possible" and now - self._work_possible_since < _IDLE_AGENT_TIMEOUT_SECONDS

    def _log(self, text: str) -> None:
        self._pool.log(f"{self._session.seat}  {text}")
