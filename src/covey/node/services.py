"""The services that a `Node` offers. Each groups the components of one sub-package."""

import msgspec

from covey.git.checkout import ProjectResolver
from covey.node.agents.address_resolver import AddressResolver
from covey.node.agents.inbox import Inbox
from covey.node.agents.outbox import Outbox
from covey.node.agents.registry import AgentRegistry
from covey.node.agents.router import MessageRouter
from covey.node.agents.seats import SeatManager
from covey.node.replication.peer_manager import PeerManager
from covey.node.replication.validator import OpValidator
from covey.node.reservations.index import ReservationIndex
from covey.node.reservations.manager import ReservationManager
from covey.node.scheduler import Scheduler
from covey.node.state.conflicts import ConflictLog
from covey.node.state.document import Document
from covey.node.state.journal import Journal
from covey.node.state.replica import Replica
from covey.node.storage.quota import DiskQuota
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.commit_tracker import CommitTracker
from covey.node.tasks.deletion import TaskDeleter
from covey.node.tasks.delivery import DeliveryRecorder
from covey.node.tasks.lease_manager import LeaseManager
from covey.node.tasks.leases import LeaseIndex
from covey.node.tasks.outcomes import OutcomeRecorder
from covey.node.tasks.permissions import PermissionRecorder
from covey.node.tasks.planner import TaskPlanner
from covey.node.tasks.queue import TaskQueue
from covey.node.tasks.results import ResultStore
from covey.node.tasks.usage import UsageLedger


class StateService(msgspec.Struct, frozen=True):
    """The replicated ops, and the shared document and event journal derived from them."""

    replica: Replica
    document: Document
    journal: Journal
    conflicts: ConflictLog
    quota: DiskQuota


class AgentService(msgspec.Struct, frozen=True):
    """The seats of this node, the agents of the whole team, and the messages between them."""

    seats: SeatManager
    registry: AgentRegistry
    addresses: AddressResolver
    inbox: Inbox
    outbox: Outbox
    router: MessageRouter


class ReplicationService(msgspec.Struct, frozen=True):
    """The sessions with peers, and the validation of the ops that they send."""

    peer_manager: PeerManager
    validator: OpValidator


class ReservationService(msgspec.Struct, frozen=True):
    """File reservations: `index` has every agent's, and `manager` takes and releases this node's."""

    index: ReservationIndex
    manager: ReservationManager


class TaskService(msgspec.Struct, frozen=True):
    """The backlog and its leases."""

    backlog: Backlog
    queue: TaskQueue
    scheduler: Scheduler
    planner: TaskPlanner
    outcomes: OutcomeRecorder
    delivery: DeliveryRecorder
    permissions: PermissionRecorder
    deleter: TaskDeleter
    results: ResultStore
    usage: UsageLedger
    leases: LeaseIndex
    lease_manager: LeaseManager
    projects: ProjectResolver
    commits: CommitTracker
