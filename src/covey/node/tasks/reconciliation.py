"""Reconciles the outcomes that partitioned nodes gave to one task, and notifies the agents concerned."""

from collections.abc import Callable, Iterable

from covey.node.agents.inbox import NEXT_ATTACHED_SEAT, Inbox
from covey.node.state.journal import JournalEntry
from covey.node.state.replica import Change, Replica
from covey.node.storage.database import Store
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.lease_manager import LeaseManager
from covey.node.tasks.models import STALE_INPUT_PREFIX, Task, get_record_key
from covey.node.tasks.outcomes import OutcomeRecorder
from covey.protocol.canonical_json import compute_short_hash
from covey.protocol.crdt.completion import encode_result, list_completions, parse_completion
from covey.protocol.crdt.task import TaskCell
from covey.protocol.ops import TASK_PREFIX, Actor


class OutcomeReconciler:
    """Handles duplicate completions, and completions of cancelled tasks."""

    def __init__(
        self,
        store: Store,
        replica: Replica,
        inbox: Inbox,
        backlog: Backlog,
        lease_manager: LeaseManager,
        outcomes: OutcomeRecorder,
        is_caught_up: Callable[[], bool],
    ) -> None:
        self._replica = replica
        self._inbox = inbox
        self._backlog = backlog
        self._lease_manager = lease_manager
        self._outcomes = outcomes
        self._is_caught_up = is_caught_up
        self._unchecked_ids: dict[str, None] = {}
        """The done tasks whose v4 join may not show the standing completion."""
        self._stale_inputs: dict[tuple[str, str], None] = {}
        """The (dependent id, dependency id) pairs that have no record yet."""
        backlog.on_change.append(self._on_task_change)
        store.before_commit.append(self.write_pending_records)

    def load(self) -> None:
        self._stale_inputs.clear()
        self._unchecked_ids = {task.id: None for task in self._backlog.recent.values() if _is_overlaid(task)}

    def write_pending_records(self) -> None:
        while self._stale_inputs:
            (dependent_id, dependency_id), _ = self._stale_inputs.popitem()
            name = STALE_INPUT_PREFIX + compute_short_hash(dependency_id.encode())
            self._replica.put_record(get_record_key(dependent_id, name), dependency_id)
        # During catch-up, another node's restatement may be about to arrive.
        while self._unchecked_ids and self._is_caught_up():
            task = self._backlog.recent.get(self._unchecked_ids.popitem()[0])
            if task and self._should_restate(task):
                standing = task.completions[0]
                seat = standing.actor.seat if standing.actor.node == self._replica.node_id else ""
                self._outcomes.write_outcome(
                    task,
                    Actor(self._replica.node_id, seat),
                    result=standing.result,
                    last_error=standing.format_restatement(),
                )

    def _should_restate(self, task: Task) -> bool:
        """Return whether this node must repeat the standing completion, for nodes that show the newest."""
        if not _is_overlaid(task):
            return False
        standing, node_id = task.completions[0], self._replica.node_id
        cell = self._replica.get_cell(TASK_PREFIX + task.id)
        newest = parse_completion(cell.newest) if cell.newest else None
        has_restated = any(
            each.is_restatement and each.stamp == standing.stamp and each.op.actor.node == node_id
            for each in filter(None, map(parse_completion, cell.ops))
        )
        # Two nodes that disagree on the standing completion must not answer each other forever.
        if has_restated and newest and newest.is_restatement and newest.stamp != standing.stamp:
            return False
        if encode_result(task.entry.result) != standing.encoded_result:
            return True
        # Covey 0.1 takes the completer and the commit from the newest op's author.
        is_newest_own = newest is not None and (newest.stamp, task.entry.hlc.n) == (standing.stamp, node_id)
        return standing.actor.node == node_id and not is_newest_own

    def _on_task_change(self, task: Task, previous: Task | None, change: Change) -> None:
        if previous is not None and task.stale_deps != previous.stale_deps:
            self._notify_stale_inputs(task, sorted(set(task.stale_deps) - set(previous.stale_deps)))
        if task.status != "done" or not isinstance(change.cell, TaskCell):
            return
        if _is_overlaid(task):
            self._unchecked_ids[task.id] = None
        if len(task.completions) < 2 and not task.cancellers:
            return
        # `previous` is None for a task that was evicted from memory.
        earlier_ops = [*(op for op in change.cell.ops if op is not change.op), *change.outcome.dropped_ops]
        earlier_completions = list_completions(earlier_ops)
        if task.cancellers and not (previous and previous.was_cancelled):
            self._notify_cancelled(task)
        if earlier_completions and len(task.completions) > len(earlier_completions):
            self._notify_duplicate(task)
        if earlier_completions and earlier_completions[0].stamp != task.completions[0].stamp:
            self._stale_inputs |= {(each.id, task.id): None for each in self._list_local_consumers(task)}

    def _list_local_consumers(self, task: Task) -> list[Task]:
        """Return the dependents of `task` that a local seat holds or has completed."""
        return [
            dependent
            for dependent in self._backlog.recent.values()
            if dependent.deps
            and (
                dependent.id in self._lease_manager.local_leases
                or any(each.actor.node == self._replica.node_id for each in dependent.completions)
            )
            and task.id in self._backlog.resolve_dependencies(dependent.deps)
        ]

    def _notify_duplicate(self, task: Task) -> None:
        authors = list(dict.fromkeys(completion.actor for completion in task.completions))
        text = (
            f"This task was completed more than once, by {' and '.join(map(str, authors))}. The result of "
            f'{task.completer} stands. The rest are kept as late results: list_tasks(task_id="{task.id}").'
        )
        if task.late_results:
            self._send_notice(task, authors, text)

    def _notify_cancelled(self, task: Task) -> None:
        text = (
            f"{task.cancellers[0]} cancelled this task, but {task.completer} completed it before learning of "
            "that. It is done, and its commit is merged only if a user approves."
        )
        self._send_notice(task, [*task.cancellers, *(each.actor for each in task.completions)], text)

    def _notify_stale_inputs(self, task: Task, dependency_ids: list[str]) -> None:
        recipients = [task.creator, *(completion.actor for completion in task.completions)]
        if local_lease := self._lease_manager.local_leases.get(task.id):
            recipients.append(Actor(self._replica.node_id, local_lease.seat))
        for dependency_id in dependency_ids:
            text = (
                f'This task started from a result of "{dependency_id}" that an earlier completion has since '
                f'replaced. Check it against list_tasks(task_id="{dependency_id}").'
            )
            self._send_notice(task, recipients, text)

    def _send_notice(self, task: Task, actors: Iterable[Actor], text: str) -> None:
        seats = {actor.seat or NEXT_ATTACHED_SEAT for actor in actors if actor.node == self._replica.node_id}
        if seats:
            self._inbox.store_mail(
                JournalEntry("task_notice", None, task_id=task.id, text=text), sorted(seats)
            )


def _is_overlaid(task: Task) -> bool:
    """Return whether an op later than the standing completion provides the v4 entry of `task`."""
    return bool(task.completions) and task.entry.hlc != task.completions[0].stamp
