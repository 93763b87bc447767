"""Assigns tasks and leases to agents. A claim is written, checked with a barrier, and only then granted."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Iterator

import msgspec

from covey.concurrency.backoff import compute_backoff
from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.errors import CoveyError
from covey.git.checkout import Checkout
from covey.node.peers import PeerRegistry
from covey.node.replication.peer_manager import PeerManager
from covey.node.reservations.index import Conflict, Reservation, ReservationIndex
from covey.node.reservations.manager import RESERVATION_BARRIER_KEYS, ReservationManager, build_conflict_error
from covey.node.state.replica import Clock
from covey.node.tasks.backlog import Backlog, build_deleted_error
from covey.node.tasks.commit_tracker import CommitTracker
from covey.node.tasks.lease_manager import LeaseManager
from covey.node.tasks.leases import Lease, LeaseIndex
from covey.node.tasks.models import Task, get_record_key
from covey.node.tasks.queue import Requester, TaskConstraints, TaskQueue
from covey.protocol.delivery import AwaitedCommit
from covey.protocol.hlc import SECOND_MS
from covey.protocol.ops import CLAIM_PREFIX, TASK_PREFIX, Actor

_MAX_CLAIM_ATTEMPTS = 5
_RANDOM_CANDIDATE_COUNT = 32
_RANDOMIZE_DURATION = 2 * SECOND_MS
_RETRY_TIMEOUT_SECONDS = 10
_MIN_HISTORY_WAIT_SECONDS = 4
"""How long a call waits for catch-up even if it asked not to wait. It covers the first dial."""


class LeaseGrant(msgspec.Struct, frozen=True):
    """A lease granted to an agent. `renews` is true if the node renews it automatically."""

    lease: Lease
    renews: bool
    unconfirmed_reason: str
    """Why the lease is unconfirmed. Empty if every live node has confirmed it."""


class Scheduler:
    """Selects tasks for agents and acquires their leases."""

    def __init__(
        self,
        backlog: Backlog,
        queue: TaskQueue,
        commits: CommitTracker,
        leases: LeaseIndex,
        lease_manager: LeaseManager,
        reservations: ReservationIndex,
        reservation_manager: ReservationManager,
        peer_manager: PeerManager,
        peers: PeerRegistry,
        now: Clock,
        rng: random.Random,
    ) -> None:
        self._backlog = backlog
        self._queue = queue
        self._commits = commits
        self._leases = leases
        self._lease_manager = lease_manager
        self._reservations = reservations
        self._reservation_manager = reservation_manager
        self._peer_manager = peer_manager
        self._peers = peers
        self._now = now
        self._rng = rng
        self._last_race_lost_at = -_RANDOMIZE_DURATION
        self._blocking_reservations: dict[str, Reservation] = {}
        reservations.on_change.append(lambda old, _new: queue.notifier.notify_all() if old else None)

    async def claim_lease(
        self, actor: Actor, task_id: str, ttl_seconds: int | None, note: str | None
    ) -> LeaseGrant:
        """Acquire a lease on `task_id` for `actor`. The name need not be that of a task."""
        await self._peer_manager.wait_for_catch_up()
        if (
            task_id in self._backlog.recent
            and not self._lease_manager.is_granted(task_id, actor.seat)
            and self._peer_manager.is_receiving_history()
        ):
            raise CoveyError(
                f'This node is still receiving a peer\'s history, in which "{task_id}" may be finished.',
                code="catching_up",
                hint="Try again shortly.",
            )
        for attempt in range(_MAX_CLAIM_ATTEMPTS):
            conflict = self._find_file_conflict(self._backlog.recent.get(task_id), actor)
            # Fail only on the first attempt: after a race, the competitor may be about to withdraw too.
            if conflict and attempt == 0:
                raise build_conflict_error(conflict)
            # This raises if a competitor holds the lease. If the competitor has released it, the loop
            # retries.
            if not conflict and (grant := await self._try_claim(actor, task_id, ttl_seconds, note)):
                return grant
            if self._leases.get_active(task_id) is None:
                await asyncio.sleep(self._rng.uniform(0, compute_backoff(attempt + 1, 0.02, 1)))
        if conflict := self._find_file_conflict(self._backlog.recent.get(task_id), actor):
            raise build_conflict_error(conflict)
        if current_lease := self._leases.get_active(task_id):
            raise self._lease_manager.build_held_error(current_lease)
        raise CoveyError(
            f'Other agents kept claiming "{task_id}" first.',
            code="try_again",
            hint="Try again, or take other work.",
            details={"task_id": task_id},
        )

    async def claim_next_task(
        self, requester: Requester, ttl_seconds: int | None, wait_seconds: float, *, trusted_only: bool
    ) -> tuple[Task, LeaseGrant] | None:
        """Lease the best ready task for `requester`, waiting up to `wait_seconds` for one."""
        deadline = compute_deadline(wait_seconds)
        await self._peer_manager.wait_for_catch_up()
        history_deadline = max(deadline, compute_deadline(_MIN_HISTORY_WAIT_SECONDS))
        for lost_race_count in itertools.count():
            while True:
                if not await self._peer_manager.wait_for_history(history_deadline):
                    return None
                if task := self._select_task(requester, trusted_only):
                    break
                # Expiry of a lease or reservation sends no notification, so poll every second.
                if (
                    not await self._queue.notifier.wait(min(deadline, compute_deadline(1)))
                    and get_loop_time() >= deadline
                ):
                    return None
            if grant := await self._try_claim(requester.actor, task.id, ttl_seconds, task.title):
                task = self._backlog.require_task(task.id)
                if self._is_still_eligible(task, requester, trusted_only):
                    return task, grant
                self._lease_manager.release_lease(task.id, requester.actor.seat)
            self._last_race_lost_at = self._now()
            if get_loop_time() > deadline + _RETRY_TIMEOUT_SECONDS:
                break
            if task.spec.files:
                await asyncio.sleep(self._rng.uniform(0, compute_backoff(lost_race_count, 0.02, 0.32)))
        return None

    def count_ineligible_tasks(self, requester: Requester, *, trusted_only: bool) -> Counter[str]:
        """Count the open tasks that `requester` cannot be given, by reason."""
        if self._peer_manager.is_awaiting_history():
            # At least 1, because the tasks that have not arrived are withheld too.
            return Counter(catching_up=max(1, self._backlog.count_tasks("open")))
        counts: Counter[str] = +self._queue.ineligibility_counts
        for constraints, lane in self._queue.lanes.items():
            counts[constraints.find_mismatch(requester) or "reserved"] += len(lane)
        if trusted_only:
            counts["untrusted"] = sum(
                not self.is_trusted(task) for task in self._queue.iter_ready_tasks(requester)
            )
            counts["reserved"] -= counts["untrusted"]
        counts["missing_commits"] = len(self.find_awaited_commits(requester))
        counts["reserved"] -= counts["missing_commits"]
        return +counts

    def find_awaited_commits(self, requester: Requester) -> dict[str, list[AwaitedCommit]]:
        """Return the commits that each otherwise ready task waits for in the clone of `requester`."""
        if self._commits.get_clone(requester.checkout) is None:
            return {}
        return {
            task.id: awaited
            for task in self._queue.iter_ready_tasks(requester)
            if (awaited := self.list_awaited_commits(requester.checkout, task))
        }

    def list_awaited_commits(self, checkout: Checkout | None, task: Task) -> list[AwaitedCommit]:
        """Return the commits that keep the open `task` from being offered in `checkout`.

        The commits behind an untrusted task are never fetched, so it waits for none.
        """
        if not self._commits.clones or self._backlog.get_blockers(task) or not self.is_trusted(task):
            return []
        return self._commits.list_awaited_commits(checkout, task)

    def is_trusted(self, task: Task) -> bool:
        """Return whether trusted nodes signed everything that goes into the prompt of `task`."""
        return not self.find_untrusted_signers(task)

    def find_untrusted_signers(self, task: Task) -> dict[str, list[str]]:
        """Return the untrusted signing keys of each task that goes into the prompt of `task`."""
        # Fast path, which saves a task listing from walking each task's dependencies.
        if self._backlog.signers <= self._peers.trusted and not task.spec.replaces:
            return {}
        sources = [task, *self._backlog.resolve_dependencies(task.deps).values()]
        sources += self._backlog.resolve_fixes(task).values()
        if task.spec.replaces:
            sources.append(self._backlog.get_task(task.spec.replaces))
        return {
            source.id: keys
            for source in sources
            if source and (keys := [key for key in source.signers if not self._peers.is_trusted(key)])
        }

    async def _try_claim(
        self, actor: Actor, task_id: str, ttl_seconds: int | None, note: str | None
    ) -> LeaseGrant | None:
        if task_id in self._backlog.deleted_ids:
            raise build_deleted_error(task_id)
        keys = [CLAIM_PREFIX + task_id, TASK_PREFIX + task_id, get_record_key(task_id, "")]
        if (task := self._backlog.recent.get(task_id)) and task.spec.files:
            keys += RESERVATION_BARRIER_KEYS
        was_granted, grant = self._lease_manager.is_granted(task_id, actor.seat), None
        self._lease_manager.write_claim(task_id, actor.seat, ttl_seconds, note)
        self._reservation_manager.pending_keys.add(task_id)
        try:
            unconfirmed_reason = await self._peer_manager.run_barrier(keys)
            if was_granted or self._find_file_conflict(self._backlog.recent.get(task_id), actor) is None:
                lease = self._lease_manager.grant_lease(task_id, actor.seat)
                if task and not was_granted:
                    self._lease_manager.record_revision(task_id, actor.seat, task.revision)
                grant = (
                    LeaseGrant(lease, self._lease_manager.local_leases[task_id].renews, unconfirmed_reason)
                    if lease
                    else None
                )
            return grant
        finally:
            self._reservation_manager.pending_keys.discard(task_id)
            # This also runs when the agent cancels the call.
            if not self._lease_manager.is_granted(task_id, actor.seat):
                self._lease_manager.release_lease(task_id, actor.seat)

    def _select_task(self, requester: Requester, trusted_only: bool) -> Task | None:
        self._queue.requeue_expired()
        ready = self._filter_unreserved(self._queue.iter_ready_tasks(requester), requester.actor)
        candidates: Iterator[Task] = (
            task for task in ready if not self._leases.is_at_max_generation(task.id)
        )
        if trusted_only:
            candidates = filter(self.is_trusted, candidates)
        if self._commits.get_clone(requester.checkout):
            candidates = (
                task for task in candidates if not self.list_awaited_commits(requester.checkout, task)
            )
        best = next(candidates, None)
        if best is None or abs(self._now() - self._last_race_lost_at) >= _RANDOMIZE_DURATION:
            return best
        # Randomize: nodes that all claim the same task waste round trips, and the slowest clock would always
        # win.
        same_priority = itertools.takewhile(lambda task: task.priority == best.priority, candidates)
        return self._rng.choice([best, *itertools.islice(same_priority, _RANDOM_CANDIDATE_COUNT - 1)])

    def _filter_unreserved(self, tasks: Iterator[Task], actor: Actor) -> Iterator[Task]:
        now, conflict_cache = self._now(), dict[tuple[tuple[str, ...], str], Conflict | None]()
        if len(self._blocking_reservations) > 2 * self._backlog.count_tasks("open"):
            self._blocking_reservations.clear()
        for task in tasks:
            cached_reservation = self._blocking_reservations.get(task.id)
            if (
                cached_reservation
                and cached_reservation.is_active(now)
                and cached_reservation.holder != actor
            ):
                continue
            project = task.spec.project
            for pattern in task.spec.files:
                if (project, pattern) not in conflict_cache:
                    conflict_cache[project, pattern] = next(
                        self._reservations.iter_conflicts(project, [pattern], actor), None
                    )
                if conflict := conflict_cache[project, pattern]:
                    self._blocking_reservations[task.id] = conflict.reservation
                    break
            else:
                yield task

    def _find_file_conflict(self, task: Task | None, actor: Actor) -> Conflict | None:
        if task is None or task.status != "open":
            return None
        conflicts = self._reservations.iter_conflicts(task.spec.project, task.spec.files, actor)
        return next((conflict for conflict in conflicts if conflict.reservation.task_id != task.id), None)

    def _is_still_eligible(self, task: Task, requester: Requester, trusted_only: bool) -> bool:
        is_available = task.status == "open" and self._queue.get_ineligibility_reason(task) is None
        return (
            is_available
            and not self._peer_manager.is_awaiting_history()
            and not TaskConstraints.from_task(task).find_mismatch(requester)
            and (not trusted_only or self.is_trusted(task))
            and not self.list_awaited_commits(requester.checkout, task)
        )
