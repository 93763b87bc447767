"""Tracks which tasks' commits each initialised clone has, and which of them an open task waits for.

It runs no git command. `covey.daemon.commits` fetches what is requested here, and reports the outcome.
"""

from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import msgspec

from covey.concurrency.notifier import Notifier
from covey.git.checkout import COMMIT_PATTERN, Checkout, ProjectId, is_same_project, matches_project
from covey.node.agents.registry import AgentRegistry
from covey.node.state.replica import Clock
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.models import Task
from covey.protocol.delivery import AwaitedCommit
from covey.protocol.hlc import MINUTE_MS

_FINAL_COMMIT_TIMEOUT_MS = 15 * MINUTE_MS


class CommitRequest(msgspec.Struct, kw_only=True):
    """A commit of the task `task_id` that is not known to be in a clone. `author` is a node's id."""

    task_id: str
    commit: str
    author: str
    problem: str = ""
    """Why the last fetch failed. Empty while it may be on its way."""
    is_optional: bool = False
    """Dependents can do without it: it is of another repository, or the target has its work."""
    received_bytes: int = 0
    total_bytes: int = 0
    failure_count: int = 0
    retry_at: float = 0
    """On the event loop's clock."""

    def reset_backoff(self) -> None:
        self.problem, self.failure_count, self.retry_at = "", 0, 0

    def describe(self) -> AwaitedCommit:
        progress = f", {self.received_bytes * 100 // self.total_bytes}% done" if self.total_bytes else ""
        reason = self.problem or f"it is being fetched{progress}"
        return AwaitedCommit(self.task_id, self.commit, reason, is_arriving=not self.problem)


class Clone(msgspec.Struct, kw_only=True):
    """A repository in which the user of this machine has run `covey init`."""

    checkout: Checkout
    project: ProjectId
    target: str
    present: set[str] = set()
    requests: dict[str, CommitRequest] = {}
    """By commit, oldest first."""
    merged_elsewhere: set[str] = set()
    """The ids of the tasks that another node has merged."""
    is_awaited: bool = False
    """A task has waited for a failed request since git was last asked about those."""


class CommitTracker:
    """The clones of this machine, by their git directory."""

    def __init__(self, backlog: Backlog, agents: AgentRegistry, node_id: str, now: Clock) -> None:
        self.clones: dict[Path, Clone] = {}
        self.notifier = Notifier()
        """Notified when a request is added, has failed or is fulfilled."""
        self.on_refresh: list[Callable[[], Awaitable[None]]] = []
        self._backlog = backlog
        self._agents = agents
        self._node_id = node_id
        self._now = now

    async def refresh_clones(self) -> None:
        """Notice a `covey init` or a `git fetch` that the user has just run."""
        for refresh in self.on_refresh:
            await refresh()

    def get_clone(self, checkout: Checkout | None) -> Clone | None:
        return self.clones.get(checkout.repository) if checkout else None

    def list_other_clones(self, clone: Clone) -> list[Clone]:
        return [
            other
            for other in self.clones.values()
            if other is not clone and is_same_project(other.project, clone.project)
        ]

    def track_task(self, clone: Clone, task: Task) -> None:
        """Request the commits of the trusted `task`, if it belongs to `clone`."""
        if not matches_project(task.spec.project, clone.project):
            return
        if task.merge_state == "merged" and task.merge_by != self._node_id:
            clone.merged_elsewhere.add(task.id)
        if task.git or (task.attempt and not task.attempt.no_change):
            self.request_work(clone, task)
        self._request_merge_head(clone, task)

    def request_work(self, clone: Clone, task: Task) -> CommitRequest | None:
        """Request the latest commit of `task`. Return None if `clone` has it, or there is none."""
        if task.git and task.completer:
            return self._request_commit(clone, task, task.git.commit, task.completer.node)
        return self._request_commit(clone, task, task.attempt.commit if task.attempt else "", task.attempt_by)

    def list_awaited_commits(self, checkout: Checkout | None, task: Task) -> list[AwaitedCommit]:
        """Return the commits that keep the open, unblocked `task` from starting in `checkout`."""
        clone = self.get_clone(checkout)
        if clone is None or not (task.deps or task.attempt or task.spec.replaces):
            return []
        if not matches_project(task.spec.project, clone.project):
            return []
        awaited = list(self._iter_awaited_commits(clone, task))
        clone.is_awaited |= not all(each.is_arriving for each in awaited)
        return awaited

    def get_remote_attempt(self, task: Task | None) -> str:
        """Return the commit of the unfinished work of `task`, if another node made it."""
        if task is None or task.git or not task.attempt or task.attempt.no_change:
            return ""
        return task.attempt.commit if task.attempt_by != self._node_id else ""

    def _iter_awaited_commits(self, clone: Clone, task: Task) -> Iterator[AwaitedCommit]:
        backlog = self._backlog
        for dependency in (
            *backlog.resolve_dependencies(task.deps).values(),
            *backlog.resolve_fixes(task).values(),
        ):
            if not (
                dependency and dependency.git and matches_project(dependency.spec.project, clone.project)
            ):
                continue
            if self._is_being_committed(dependency):
                reason = f"{dependency.completer} is still committing its work"
                yield AwaitedCommit(dependency.id, dependency.git.commit, reason, is_arriving=True)
                continue
            head_request = (
                self._request_merge_head(clone, dependency) if dependency.id == task.spec.fixes else None
            )
            for request in (self.request_work(clone, dependency), head_request):
                if request and not request.is_optional:
                    yield request.describe()
        # Earlier work saves time, but a machine that has gone must not hold up the task.
        for earlier in (task, backlog.get_task(task.spec.replaces) if task.spec.replaces else None):
            if earlier and (earlier.git or self.get_remote_attempt(earlier)):
                request = self.request_work(clone, earlier)
                if request and not request.problem:
                    yield request.describe()

    def _is_being_committed(self, task: Task) -> bool:
        """Return whether a command on another node completed `task`, and its worker has yet to commit."""
        git, completer = task.git, task.completer
        if not (git and completer) or git.base or not git.branch.startswith("covey/"):
            return False
        agent = self._agents.get_agent(completer) if completer.node != self._node_id else None
        return bool(agent and agent.live) and abs(self._now() - task.finished_at) < _FINAL_COMMIT_TIMEOUT_MS

    def _request_merge_head(self, clone: Clone, task: Task) -> CommitRequest | None:
        return self._request_commit(clone, task, task.merge.head if task.merge else "", task.merge_by)

    def _request_commit(self, clone: Clone, task: Task, commit: str, author: str) -> CommitRequest | None:
        if commit in clone.present or not COMMIT_PATTERN.fullmatch(commit):
            return None
        if author == self._node_id and not self.list_other_clones(clone):
            return None
        if commit not in clone.requests:
            clone.requests[commit] = CommitRequest(task_id=task.id, commit=commit, author=author)
            self.notifier.notify_all()
        return clone.requests[commit]


def list_task_commits(task: Task) -> set[str]:
    """Return the commits that may be sent for `task`: its work, and the one that its fix task starts from."""
    return {git.commit for git in (task.git, task.attempt) if git} | {task.merge.head if task.merge else ""}
