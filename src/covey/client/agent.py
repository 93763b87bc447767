"""Covey for Python programs: `from covey import Agent`."""

import json
import os
import time
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal, Self

import msgspec
from msgspec import UNSET

from covey.client.mailbox import Mailbox, compute_wait_seconds
from covey.client.rpc import NodeGone
from covey.client.session import Session, is_under_worker
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations import table
from covey.operations.base import Operation
from covey.operations.results import (
    AgentView,
    Assignment,
    Briefing,
    Event,
    LeaseView,
    MessageSent,
    TaskChanged,
    TaskView,
)

__all__ = ["Agent", "CoveyError", "NodeGone"]

Names = str | Iterable[str]
TaskOrId = str | TaskView


class Agent:
    """A member of the team. Starts the node if it is not running. Not thread-safe.

    While it is open, the agent is present and its leases are renewed automatically. A rejected call raises
    CoveyError.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        role: str | None = None,
        capabilities: Names | None = None,
        space: str | None = None,
        config_dir: str | os.PathLike[str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        environment_seat = os.environ.get("COVEY_AGENT", "")
        shares_seat = is_under_worker() and name in (None, environment_seat)
        self._session = Session(
            StateDirectory(config_dir) if config_dir else StateDirectory.from_environment(space),
            name or environment_seat,
            attach=not shares_seat,
            is_worker=is_under_worker(),
            working_directory=os.path.abspath(cwd or "."),
        )
        self._mailbox = Mailbox(self._session)
        self._leases: dict[str, LeaseView] = {}
        try:
            node = next((agent.node_id for agent in self.agents() if agent.is_self), None)
            self._node_id = node or self.call(table.SyncHealth()).node_id
            self._last_event_seq = self.call(table.RecentPeerEvents(limit=1)).latest_seq or 0
            if role or capabilities:
                self.announce(role or "script", capabilities)
        except BaseException:
            self.close()
            raise

    @property
    def name(self) -> str:
        """The seat name, with a numeric suffix if another process already had the requested one."""
        return self._session.seat

    @property
    def address(self) -> str:
        """The agent's address, as `NODE_ID/SEAT`."""
        return f"{self._node_id}/{self.name}"

    def announce(
        self,
        role: str,
        capabilities: Names | None = None,
        *,
        status: Literal["idle", "working", "blocked", "offline"] = "idle",
        model: str | None = None,
        note: str | None = None,
    ) -> Briefing:
        """Publish this agent's `role` and `status`. `capabilities` decide which tasks it is offered."""
        capability_names = _split_on_commas(capabilities)
        return self.call(
            table.AnnounceSelf(
                role=role, capabilities=capability_names, status=status, model=model, note=note
            )
        )

    def agents(self, capability: str | None = None, *, idle_only: bool = False) -> list[AgentView]:
        """List the team's agents, optionally only those that have `capability` or are idle."""
        return self.call(table.ListAgents(capability=capability, idle_only=idle_only)).agents

    def get(self, key: str, default: Any = None) -> Any:
        """Return the shared value of `key`, or `default` if it is not set."""
        try:
            return self.call(table.PullContext(key=key)).values.get(key, default)
        except CoveyError as error:
            if error.code != "key_not_found":
                raise
            return default

    def state(self, prefix: str = "") -> dict[str, Any]:
        """Return every shared key that starts with `prefix`, with its value."""
        return self.call(table.PullContext(prefix=prefix)).values

    def set(self, key: str, value: Any) -> None:
        """Write the JSON-serialisable `value` to the shared `key`. The last write wins."""
        self.call(table.PushContext(key=key, value=_to_json_value(value)))

    def delete(self, key: str) -> None:
        """Delete the shared `key`."""
        self.call(table.DeleteContext(key=key))

    def set_add(self, key: str, element: Any) -> None:
        """Add `element` to the shared set at `key`. Unlike with `set`, concurrent additions are all kept."""
        self.call(table.SetAdd(key=key, value=_to_json_value(element)))

    def set_remove(self, key: str, element: Any) -> None:
        """Remove `element` from the shared set at `key`."""
        self.call(table.SetRemove(key=key, value=_to_json_value(element)))

    def add_task(
        self,
        title: str,
        detail: str | None = None,
        *,
        task_id: str | None = None,
        deps: TaskOrId | Iterable[TaskOrId] | None = None,
        needs: Names | None = None,
        priority: int | None = None,
        files: Names | None = None,
        assignee: str = "",
        replaces: TaskOrId | None = None,
        anywhere: bool = False,
    ) -> TaskView:
        """Add a task. Unless `anywhere`, one added inside a git repository is offered only in its clones."""
        operation = table.CreateTask(
            title=title,
            detail=detail,
            task_id=task_id,
            deps=_split_on_commas(deps),
            needs=_split_on_commas(needs),
            priority=priority,
            files=_to_list(files),
            assignee=assignee,
            replaces=None if replaces is None else _get_task_id(replaces),
            anywhere=anywhere,
        )
        return self._session.create_task(operation).result.task

    def update_task(
        self,
        task: TaskOrId,
        *,
        title: str | None = None,
        detail: str | None = None,
        priority: int | None = None,
        deps: TaskOrId | Iterable[TaskOrId] | None = None,
        assignee: str | None = None,
        paused: bool | None = None,
        progress: str | None = None,
    ) -> TaskView:
        """Change an open `task`. Arguments that are None leave their field unchanged."""
        operation = table.UpdateTask(
            task_id=_get_task_id(task),
            title=title,
            detail=detail,
            priority=priority,
            deps=_split_on_commas(deps),
            assignee=assignee,
            paused=paused,
            progress=progress,
        )
        return self.call(operation).task

    def task(self, task: TaskOrId) -> TaskView:
        """Return the full record of `task`, with its untruncated result."""
        return self._session.get_task(_get_task_id(task))

    def tasks(
        self, status: Literal["open", "done", "failed", "cancelled", "all"] = "open", *, mine: bool = False
    ) -> list[TaskView]:
        """List summaries of the tasks with `status`: no detail, and long results truncated."""
        return self.call(table.ListTasks(status=status, mine=mine)).tasks

    def next_task(self, wait: float = 0, *, capability: str | None = None) -> Assignment | None:
        """Lease the best task that this agent can do, waiting up to `wait` seconds for one."""
        deadline = time.monotonic() + wait
        while True:
            operation = table.NextTask(capability=capability, wait_seconds=compute_wait_seconds(deadline))
            if task := self._session.lease_next_task(operation, self._leases).task:
                self._leases[task.task_id] = task.lease
            if task or not compute_wait_seconds(deadline):
                return task

    def complete(self, task: TaskOrId, result: Any = UNSET) -> TaskChanged:
        """Mark `task` as done, with any JSON value as its `result`."""
        result = result if result is UNSET else _to_json_value(result)
        changed = self.call(
            table.CompleteTask(
                task_id=_get_task_id(task), result=result, generation=_get_lease_generation(task)
            )
        )
        self._leases.pop(_get_task_id(task), None)
        return changed

    def fail(self, task: TaskOrId, reason: str, *, requeue: bool = True) -> TaskChanged:
        """Record a failed attempt at `task`. It has three attempts in all, unless `requeue` is false."""
        changed = self._session.fail_task(
            table.FailTask(
                task_id=_get_task_id(task),
                reason=reason,
                requeue=requeue,
                generation=_get_lease_generation(task),
            )
        )
        self._leases.pop(_get_task_id(task), None)
        return changed

    def cancel(self, task: TaskOrId, reason: str = "no longer wanted") -> TaskChanged:
        """Cancel `task`, and record `reason`."""
        operation = table.FailTask(task_id=_get_task_id(task), reason=reason, outcome="cancelled")
        return self._session.fail_task(operation)

    def claim(self, name: TaskOrId, note: str | None = None) -> LeaseView:
        """Lease the task `name`, or any other name as a lock. Raise CoveyError if another agent holds it."""
        self._leases[_get_task_id(name)] = self.call(
            table.ClaimTask(task_id=_get_task_id(name), note=note)
        ).lease
        return self._leases[_get_task_id(name)]

    def release(self, task: TaskOrId) -> None:
        """Release the lease on `task`. This does not count as an attempt."""
        self._session.release_task(_get_task_id(task))
        self._leases.pop(_get_task_id(task), None)

    def reserve_files(self, paths: Names, note: str = "") -> list[str]:
        """Reserve `paths` (files, directories or globs). A conflict raises CoveyError, naming the holder."""
        return self.call(table.ReserveFiles(paths=_to_list(paths) or [], note=note)).paths

    def release_files(self, paths: Names | None = None) -> list[str]:
        """Release the reservations on `paths` (by default, all), and return the released paths."""
        return self.call(table.ReleaseFiles(paths=_to_list(paths))).released

    def say(self, text: str, to: str | None = None) -> MessageSent:
        """Send `text` to the agent `to`, or to every agent if `to` is None."""
        return self.call(table.SendPeerMessage(message=text, node_id=to))

    def ask(self, to: str, question: str, timeout: float = 120) -> str:
        """Send `question` to the agent `to`, and return its answer.

        Raise TimeoutError after `timeout` seconds. A later answer is delivered to the inbox.
        """
        corr = self.call(table.AskPeer(node_id=to, question=question)).corr
        if reply := self._mailbox.wait_for_reply(corr, timeout):
            return reply.text
        raise TimeoutError(f"{to} has not answered question {corr} in {timeout:g} s.")

    def reply(self, question: Event, answer: str) -> MessageSent:
        """Send `answer` to the sender of `question`, an inbox event whose intent is "ask"."""
        return self.call(table.ReplyToPeer(to=question.address, corr=question.corr, answer=answer))

    def inbox(self, wait: float = 0) -> list[Event]:
        """Return the unread messages, oldest first, and mark them read. Wait up to `wait` seconds for one."""
        return self._mailbox.take_unread(wait=wait)

    def events(self, wait: float = 0) -> list[Event]:
        """Return unread messages and other agents' events since the last call, or since this agent opened.

        Wait up to `wait` seconds if there are none.
        """
        deadline, events = (
            time.monotonic() + wait,
            {event.seq: event for event in self._mailbox.get_cached_unread()},
        )
        while True:
            timeout_seconds = 0 if events else compute_wait_seconds(deadline)
            page = self.call(
                table.AwaitPeerEvent(since_seq=self._last_event_seq, timeout_seconds=timeout_seconds)
            )
            self._last_event_seq = page.next_cursor or 0
            events |= {event.seq: event for event in page.events}
            if events or not compute_wait_seconds(deadline):
                self._mailbox.mark_read(self._mailbox.get_cached_unread())
                return [events[seq] for seq in sorted(events)]

    def call[Outcome](self, operation: Operation[Outcome]) -> Outcome:
        """Run any operation of `covey.operations.table`."""
        return self._session.call(operation)

    def close(self) -> None:
        """Close the connection to the node."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, exception_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


def _get_task_id(task: TaskOrId) -> str:
    return task.task_id if isinstance(task, TaskView) else task


def _get_lease_generation(task: TaskOrId) -> int | None:
    return task.lease.generation if isinstance(task, Assignment) else None


def _to_list(values: TaskOrId | Iterable[TaskOrId] | None) -> list[str] | None:
    if values is None:
        return None
    return (
        [_get_task_id(values)]
        if isinstance(values, str | TaskView)
        else [_get_task_id(item) for item in values]
    )


def _split_on_commas(values: TaskOrId | Iterable[TaskOrId] | None) -> list[str] | None:
    """Split ids or capabilities on commas, as the CLI does. Not for paths, which may contain commas."""
    if (items := _to_list(values)) is None:
        return None
    return [name.strip() for item in items for name in item.split(",") if name.strip()]


def _to_json_value(value: Any) -> Any:
    try:
        json_value = msgspec.to_builtins(value, str_keys=True)
        if not isinstance(json_value, str):
            # Otherwise NaN would silently become null.
            json.dumps(json_value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise CoveyError(f"The value cannot be kept as JSON: {error}.", code="invalid_argument") from None
    return json_value
