"""Records the outcome of an attempt at a task: completion, failure or cancellation."""

from typing import Any

import msgspec
from msgspec import UNSET

from covey.errors import CoveyError
from covey.node.state.replica import Replica
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.lease_manager import LeaseManager
from covey.node.tasks.leases import LeaseIndex
from covey.node.tasks.models import (
    LATE_RESULT_PREFIX,
    NODE_COMMIT_PREFIX,
    RETRY_TIME_RECORD,
    Task,
    get_commit_record_name,
    get_record_key,
    get_revision_record_name,
)
from covey.node.tasks.results import ResultStore
from covey.protocol.canonical_json import Json, compute_short_hash, encode_canonical
from covey.protocol.crdt.task import MAX_ATTEMPTS
from covey.protocol.delivery import GitState
from covey.protocol.hlc import HlcTimestamp
from covey.protocol.ops import TASK_PREFIX, Actor, TaskStatus
from covey.protocol.validation import MAX_COUNTED_ATTEMPTS


class NotLeaseHolderError(CoveyError):
    """Another agent, or a later process in the same seat, now holds the task's lease."""

    code = "not_lease_holder"


class OutcomeRecorder:
    """Checks that an actor may finish a task, writes the outcome and releases the lease."""

    def __init__(
        self,
        replica: Replica,
        backlog: Backlog,
        leases: LeaseIndex,
        lease_manager: LeaseManager,
        results: ResultStore,
        node_id: str,
    ) -> None:
        self._replica = replica
        self._backlog = backlog
        self._leases = leases
        self._lease_manager = lease_manager
        self._results = results
        self._node_id = node_id
        lease_manager.on_seat_died.append(self._on_seat_died)

    def complete_task(
        self, actor: Actor, task: Task, result: Json, git: GitState | None, generation: int | None
    ) -> Task:
        """Complete the open `task`. If that is rejected, `result` is stored as a late result."""
        try:
            self._check_holder(task, actor, generation)
            if blockers := self._backlog.get_blockers(task):
                raise CoveyError(
                    f'"{task.id}" still waits for {", ".join(blockers)}.',
                    code="task_blocked",
                    hint="Finish those first, or drop them with update_task(deps=[...]).",
                    details={"task_id": task.id, "blocked_by": blockers},
                )
        except CoveyError as error:
            if self.store_late_result(actor, task, result):
                error.message += " Your result was kept with the task."
            raise
        stored = UNSET if result is UNSET else self._results.store_result(result, actor.seat, task.id)
        stamp = self._replica.create_stamp_after(self._replica.get_cell(TASK_PREFIX + task.id))
        if git is not None:
            self.store_commit(actor, task, stamp, git)
        local_lease = self._lease_manager.local_leases.get(task.id)
        revision = local_lease.revision if local_lease and local_lease.seat == actor.seat else task.revision
        if revision > 1:
            self._replica.put_record(
                get_record_key(task.id, get_revision_record_name(stamp)), revision, actor.seat
            )
        return self.write_outcome(task, actor, stamp, status="done", result=stored)

    def store_commit(self, actor: Actor, task: Task, stamp: HlcTimestamp, git: GitState) -> None:
        """Store `git` as the commit of the completion that `actor` wrote at `stamp`."""
        self._replica.put_record(get_record_key(task.id, get_commit_record_name(stamp)), git, actor.seat)
        summary = GitState(git.commit, git.branch, git.dirty)
        self._replica.put_record(
            get_record_key(task.id, NODE_COMMIT_PREFIX + actor.node), summary, actor.seat
        )

    def store_late_result(self, actor: Actor, task: Task, result: Json) -> bool:
        if (
            task.is_deleted
            or result is UNSET
            or result is None
            or (task.completer == actor and self._results.load_result(task.result) == result)
        ):
            return False
        stored = self._results.store_result(result, actor.seat, task.id)
        # The hash keeps a seat's second late result from overwriting its first.
        name = f"{LATE_RESULT_PREFIX}{actor.node}.{actor.seat}.{compute_short_hash(encode_canonical(stored))}"
        self._replica.put_record(get_record_key(task.id, name), stored, actor.seat)
        return True

    def fail_task(
        self,
        actor: Actor,
        task: Task,
        reason: str,
        *,
        requeue: bool,
        generation: int | None,
        retry_at: int = 0,
    ) -> Task:
        """Count an attempt. If `task` stays open, it is not offered before the wall time `retry_at`."""
        self._check_holder(task, actor, generation)
        attempts = _increment_attempts(task)
        status: TaskStatus = "open" if requeue and attempts < MAX_ATTEMPTS else "failed"
        if status == "open" and retry_at:
            self._replica.put_record(get_record_key(task.id, RETRY_TIME_RECORD), retry_at, actor.seat)
        return self.write_outcome(task, actor, status=status, attempts=attempts, last_error=reason)

    def cancel_task(self, actor: Actor, task: Task, reason: str, *, is_user: bool) -> Task:
        self.check_may_cancel(task, actor, is_user=is_user)
        attempts = _increment_attempts(task)
        return self.write_outcome(task, actor, status="cancelled", attempts=attempts, last_error=reason)

    def check_may_cancel(self, task: Task, actor: Actor, *, is_user: bool) -> None:
        lease = self._leases.get_active(task.id)
        if task.status == "open" and lease and not is_user and actor not in (lease.holder, task.creator):
            raise NotLeaseHolderError(
                f'"{task.id}" is held by {lease.holder}. Only they, its creator ({task.creator}) or a user '
                "can cancel or replace it now. Ask one of them."
            )

    def write_outcome(
        self, task: Task, actor: Actor, stamp: HlcTimestamp | None = None, **fields: Any
    ) -> Task:
        """Write `fields` to the task and only then release its lease, so that it is never both open and
        unleased.
        """
        cell = self._replica.get_cell(key := TASK_PREFIX + task.id)
        origin = {"created_by": task.creation_entry.created_by, "created_at": task.creation_entry.created_at}
        entry = msgspec.structs.replace(
            task.entry, hlc=stamp or self._replica.create_stamp_after(cell), **origin, **fields
        )
        self._replica.merge_op(self._replica.create_op(key, entry, actor.seat), cell)
        self._lease_manager.release_lease(task.id, actor.seat)
        return self._backlog.require_task(task.id)

    def _check_holder(self, task: Task, actor: Actor, generation: int | None) -> None:
        lease, local_lease = self._leases.get_active(task.id), self._lease_manager.local_leases.get(task.id)
        if lease and lease.holder != actor:
            raise NotLeaseHolderError(str(self._lease_manager.build_held_error(lease)))
        if lease and local_lease and generation is not None and generation < local_lease.first_generation:
            raise NotLeaseHolderError(f'"{task.id}" was handed out again after your lease on it ended.')

    def _on_seat_died(self, task_id: str, seat: str) -> None:
        task, actor = self._backlog.recent.get(task_id), Actor(self._node_id, seat)
        if task and task.status == "open":
            self.fail_task(actor, task, f"{actor} went away while holding it", requeue=True, generation=None)


def _increment_attempts(task: Task) -> int:
    return min(task.entry.attempts + 1, MAX_COUNTED_ATTEMPTS)
