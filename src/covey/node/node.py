"""Assembles a node from its components. A node owns no sockets: it is passed streams and agents' calls."""

import contextlib
import logging
import random
from collections.abc import Callable

from covey.config.node_settings import NodeSettings
from covey.errors import CoveyError
from covey.git.checkout import ProjectResolver
from covey.node import limits
from covey.node.agents.address_resolver import AddressResolver
from covey.node.agents.inbox import Inbox
from covey.node.agents.outbox import Outbox
from covey.node.agents.registry import AgentRegistry
from covey.node.agents.router import MessageRouter
from covey.node.agents.seats import SeatManager
from covey.node.clock import UptimeClock
from covey.node.peers import PeerRegistry
from covey.node.replication.peer_manager import PeerManager
from covey.node.replication.session import SessionDependencies
from covey.node.replication.validator import OpValidator
from covey.node.reservations.index import RESERVATION_RECORD_PREFIX, ReservationIndex
from covey.node.reservations.manager import ReservationManager
from covey.node.scheduler import Scheduler
from covey.node.services import (
    AgentService,
    ReplicationService,
    ReservationService,
    StateService,
    TaskService,
)
from covey.node.state.conflicts import ConflictLog
from covey.node.state.document import Document
from covey.node.state.journal import Journal
from covey.node.state.replica import Clock, Replica
from covey.node.storage.database import Store, StoreError
from covey.node.storage.quota import DiskQuota
from covey.node.storage.scrubber import Scrubber, request_scrub
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.commit_tracker import CommitTracker
from covey.node.tasks.deletion import TaskDeleter
from covey.node.tasks.delivery import DeliveryRecorder
from covey.node.tasks.id_collisions import IdCollisionResolver
from covey.node.tasks.lease_manager import LeaseManager
from covey.node.tasks.leases import LeaseIndex
from covey.node.tasks.notifications import TaskNotifier
from covey.node.tasks.outcomes import OutcomeRecorder
from covey.node.tasks.permissions import PermissionRecorder
from covey.node.tasks.planner import TaskPlanner
from covey.node.tasks.queue import TaskQueue
from covey.node.tasks.reconciliation import OutcomeReconciler
from covey.node.tasks.results import ResultStore
from covey.node.tasks.usage import UsageLedger
from covey.protocol.hlc import MINUTE_MS
from covey.protocol.identity import Identity
from covey.protocol.ops import CLAIM_PREFIX, RECORD_PREFIX, TASK_PREFIX, TASK_RECORD_PREFIX

TICK_SECONDS = 1.0
_MAINTENANCE_INTERVAL = 10 * MINUTE_MS
_PURGE_COUNTER = "needs_purge"
"""Set by the migration from a version that did not erase deleted data."""

log = logging.getLogger(__name__)


class Node:
    """One node: its identity, its store, and the services in `covey.node.services`."""

    def __init__(
        self,
        store: Store,
        identity: Identity,
        label: str,
        settings: NodeSettings,
        *,
        now: Clock,
        rng: random.Random,
        is_running: Callable[[int], bool],
    ) -> None:
        self.store = store
        self.identity = identity
        self.settings = settings
        self.now = now
        self.clock = clock = UptimeClock(now)
        self.id = own_id = identity.node_id
        self.peers = peers = PeerRegistry(identity.public_key, label, is_open=settings.auth == "open")

        quota = DiskQuota(store, settings.max_disk_mb, peers.list_trusted_ids, peers.describe_node)
        replica = Replica(store, identity, now, epoch=f"{rng.getrandbits(64):016x}")
        journal = Journal(store, own_id, now)
        conflict_log = ConflictLog(journal, own_id, now, rng)
        document = Document(store, replica, journal, conflict_log, rng)

        seats = SeatManager(store, settings, now, clock, is_running)
        agent_registry = AgentRegistry(replica, journal, seats, own_id, now, clock)
        address_resolver = AddressResolver(peers, agent_registry, seats, own_id)
        inbox = Inbox(store, journal, seats, own_id, now)
        outbox = Outbox(store, inbox, identity.public_key, now)
        router = MessageRouter(inbox, outbox, seats, peers, quota, identity, rng)
        peers.on_removed.append(outbox.drop_peer_messages)

        op_validator = OpValidator(
            store,
            replica,
            journal,
            quota,
            identity,
            now,
            require_signatures=settings.require_signatures,
            has_capacity_for=self._has_capacity_for,
        )
        services = SessionDependencies(
            store, replica, op_validator, router, outbox, own_id, now, self._compute_digests
        )
        peer_manager = PeerManager(services, peers, agent_registry, clock)
        quota.on_space_available.append(peer_manager.resync_sessions)

        results = ResultStore(replica)
        leases = LeaseIndex(replica, journal, own_id, now)
        lease_manager = LeaseManager(store, replica, leases, seats, inbox, settings, own_id, now)
        backlog = Backlog(replica, now)
        queue = TaskQueue(backlog, leases, now)
        reservations = ReservationIndex(replica, backlog, leases, now)
        reservation_manager = ReservationManager(
            store,
            replica,
            lease_manager,
            reservations,
            peer_manager,
            seats,
            inbox,
            journal,
            settings,
            own_id,
            now,
            rng,
        )
        commits = CommitTracker(backlog, agent_registry, own_id, now)
        scheduler = Scheduler(
            backlog,
            queue,
            commits,
            leases,
            lease_manager,
            reservations,
            reservation_manager,
            peer_manager,
            peers,
            now,
            rng,
        )
        outcomes = OutcomeRecorder(replica, backlog, leases, lease_manager, results, own_id)
        planner = TaskPlanner(replica, backlog, outcomes, now, rng)
        collision_resolver = IdCollisionResolver(replica, backlog, lease_manager, inbox, own_id)
        TaskNotifier(store, journal, inbox, backlog, leases, lease_manager, collision_resolver, own_id, now)
        self._reconciler = OutcomeReconciler(
            store, replica, inbox, backlog, lease_manager, outcomes, peer_manager.is_caught_up
        )

        self.state = StateService(replica, document, journal, conflict_log, quota)
        self.agents = AgentService(seats, agent_registry, address_resolver, inbox, outbox, router)
        self.replication = ReplicationService(peer_manager, op_validator)
        self.reservations = ReservationService(reservations, reservation_manager)
        self.tasks = TaskService(
            backlog,
            queue,
            scheduler,
            planner,
            outcomes,
            DeliveryRecorder(replica, backlog, lease_manager, outcomes, planner),
            PermissionRecorder(replica, backlog, outcomes, planner),
            TaskDeleter(store, replica, journal, backlog, lease_manager, results, collision_resolver, now),
            results,
            UsageLedger(replica),
            leases,
            lease_manager,
            ProjectResolver(own_id),
            commits,
        )

        self._scrubber = Scrubber(store, clock.get_uptime_ms, lambda: bool(seats.attached))
        self._maintenance_due_at = 0
        clock.on_jump.append(self._on_clock_jump)
        store.after_rollback.append(self._load_components)
        self._load_components()

    def tick(self) -> None:
        """Run all periodic work. Call it every TICK_SECONDS."""
        for periodic_job in (
            self.clock.report_jumps,
            self._purge_after_upgrade,
            self._scrubber.scrub_if_requested,
            self.state.quota.measure_usage,
            self.replication.peer_manager.tick,
            self.replication.validator.merge_due_ops,
            self.tasks.lease_manager.renew_leases,
            self.reservations.manager.tick,
            self.process_expired_leases,
            self._reconciler.write_pending_records,
            self.agents.registry.publish_presence,
            self._run_maintenance,
        ):
            try:
                periodic_job()
            except CoveyError as error:
                log.warning("%s", error, extra={"action": "tick"})

    def process_expired_leases(self) -> None:
        # Until catch-up ends, a renewal may still be in transit.
        if self.replication.peer_manager.is_caught_up():
            self.tasks.leases.process_expiries()

    async def close(self) -> None:
        """Publish the local agents as offline, so that peers' claims need not wait for this node, then
        disconnect.
        """
        try:
            self.agents.registry.publish_presence(leaving=True)
        except CoveyError as error:
            log.warning("%s", error, extra={"action": "close"})
        await self.replication.peer_manager.close()
        with contextlib.suppress(StoreError):
            self._scrubber.scrub_if_requested()

    def _load_components(self) -> None:
        for component in (
            self.state.replica,
            self.state.journal,
            self.state.document,
            self.agents.seats,
            self.agents.registry,
            self.agents.inbox,
            self.agents.outbox,
            self.replication.validator,
            self.tasks.leases,
            self.tasks.lease_manager,
            self.tasks.backlog,
            self.tasks.queue,
            self._reconciler,
            self.reservations.index,
        ):
            component.load()

    def _on_clock_jump(self, jump_ms: int) -> None:
        # Maintenance drops messages by age, so it waits until a wrong clock would have been corrected.
        self._maintenance_due_at = self.clock.get_uptime_ms() + _MAINTENANCE_INTERVAL
        if jump_ms < 0 or any(lease.is_stamped_in_future for lease in self.tasks.leases.recent.values()):
            # These indexes hold expiries and evictions that were computed from a wrong time.
            for index in (self.tasks.leases, self.tasks.backlog, self.tasks.queue, self.reservations.index):
                index.load()

    def _purge_after_upgrade(self) -> None:
        if self.store.get_counter(_PURGE_COUNTER):
            self.tasks.deleter.erase_deleted_tasks()
            self.state.replica.drop_dominated_set_ops()
            request_scrub(self.store)
            self.store.set_counter(_PURGE_COUNTER, 0)

    def _run_maintenance(self) -> None:
        if (uptime_ms := self.clock.get_uptime_ms()) >= self._maintenance_due_at:
            self._maintenance_due_at = uptime_ms + _MAINTENANCE_INTERVAL
            self.store.preallocate_wal()
            self.agents.outbox.drop_expired_messages()
            self.agents.inbox.prune_old_mail()
            self.tasks.leases.evict_old_leases()
            self.tasks.backlog.evict_old_tasks()

    def _compute_digests(self) -> dict[str, str]:
        # Each node evicts on its own schedule, which must not count as a difference.
        self.tasks.backlog.evict_old_tasks()
        return {
            "values": self.state.document.get_digest(),
            "tasks": self.tasks.backlog.get_digest() or "empty",
            "results": self.state.replica.compute_digest(TASK_RECORD_PREFIX),
        }

    def _has_capacity_for(self, new_key: str) -> bool:
        if new_key.startswith(CLAIM_PREFIX):
            used_count, limit = len(self.tasks.leases.recent), limits.MAX_HELD_LEASES
        elif new_key.startswith(TASK_PREFIX):
            used_count, limit = len(self.tasks.backlog.recent), limits.MAX_OPEN_TASKS
        elif new_key.startswith(RESERVATION_RECORD_PREFIX):
            used_count, limit = len(self.reservations.index.by_key), limits.MAX_RESERVATIONS
        else:
            used_count, limit = (
                0 if new_key.startswith(RECORD_PREFIX) else self.state.document.size,
                limits.MAX_KEYS,
            )
        return used_count < limit * limits.PEER_LIMIT_FACTOR
