"""The test oracle: it records the responses that agents received, and checks the nodes against them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable

import msgspec

from covey.protocol.crdt.completion import encode_result
from covey.protocol.deletion import DELETED_REASON
from tests.simulation.hosts import Host


def get_task_text(task_id):
    """Return the marker that every text and result of the task `task_id` contains."""
    return f"<{task_id}>"


class InvariantViolation(AssertionError):
    """Its message starts with the name of the violated invariant."""


class ConfirmedWrite(msgspec.Struct):
    """A confirmed write, with its ops and a predicate that must finally hold on every node."""

    description: str
    ops: list
    is_visible_on: Callable
    invariant: str = "nothing lost"
    task_id: str = ""
    """If this task is deleted, the write need not be visible."""


class SentMessage(msgspec.Struct):
    sender: Host
    receiver: Host
    may_be_lost: bool = True
    may_repeat: bool = False
    """Its receiver lost its disk, and with it the record used for deduplication."""
    may_be_read_again: bool = False
    """Its receiver stopped, perhaps before it had saved that this was read."""
    seqs: list[int] = []


class Grant(msgspec.Struct, eq=False):
    """A lease, files or both that an agent was granted, and has not been notified of losing."""

    host: Host
    seat: str
    lease: str
    files: frozenset[str]
    confirmed: bool
    until: float = float("inf")

    def find_conflict(self, other):
        if (self.host, self.seat) == (other.host, other.seat) or other.host.now() >= other.until:
            return None
        if self.lease and self.lease == other.lease:
            return "one holder"
        return "one reservation" if self.files & other.files else None


class Oracle:
    def __init__(self, world):
        self.writes = []
        self.messages = {}
        self.grants = []
        self.errors = []
        self.counts = Counter()
        self.written_ops = defaultdict(list)
        self.notice_counts = Counter()
        self._world = world
        self._expected_rollbacks = Counter()

    def watch_host(self, host):
        node, notify = host.node, host.node.agents.inbox.send_notice

        def on_change(change):
            if change.source is None and node is host.node:
                self.written_ops[host, change.op.seat].append(change.op)

        def on_notice(seat, notice):
            notify(seat, notice)
            if node is host.node:
                self._record_notice(host, seat, notice)

        def on_rollback():
            self._expected_rollbacks[host] -= node is host.node
            if self._expected_rollbacks[host] < 0:
                self.errors.append(InvariantViolation(f"no surprises: {host} rolled its store back"))

        node.state.replica.watch_prefix("", on_change)
        node.agents.inbox.send_notice = on_notice
        node.store.after_rollback.append(on_rollback)

    def record_interruption(self, host, *, expect_rollback=False):
        self._expected_rollbacks[host] += expect_rollback
        for message in self.messages.values():
            message.may_be_read_again |= message.receiver is host and bool(message.seqs)

    def record_disk_loss(self, host):
        """Stop expecting what only the disk of `host` held: its loss is not a protocol error."""
        replicas = [other.node.state.replica for other in self._world.hosts if other.is_committed()]
        self.writes = [
            write
            for write in self.writes
            if all(any(replica.has_op(op.key, op.id) for replica in replicas) for op in write.ops)
        ]
        self.grants = [grant for grant in self.grants if grant.host is not host]
        for message in self.messages.values():
            message.may_be_lost |= host in (message.sender, message.receiver)
            message.may_repeat |= host is message.receiver

    def record_clock_jump(self, host, jump_ms):
        """Keep a lease with a fixed term from being revived or lengthened by a clock that is set back."""
        for grant in [grant for grant in self.grants if grant.host is host and grant.until != float("inf")]:
            if host.now() >= grant.until:
                self.grants.remove(grant)
            else:
                grant.until += min(jump_ms, 0)

    def get_links(self):
        return {
            (host, key, session)
            for host in self._world.list_running_hosts()
            for key, session in host.node.replication.peer_manager.sessions.items()
        }

    def record_grant(self, grant, links_at_request):
        self.counts["confirmed" if grant.confirmed else "unconfirmed"] += 1
        if grant.confirmed:
            connected = self._find_reachable(grant.host, links_at_request & self.get_links())
            for other in self.grants:
                invariant = other.confirmed and other.host in connected and grant.find_conflict(other)
                if invariant:
                    raise InvariantViolation(f"{invariant}: {grant} was confirmed beside {other}")
        self.grants.append(grant)

    def record_release(self, host, seat, lease):
        self.grants = [
            grant for grant in self.grants if (grant.host, grant.seat, grant.lease) != (host, seat, lease)
        ]

    def check_final_state(self):
        for write, host in itertools.product(self.writes, self._world.hosts):
            if not (write.task_id in host.node.tasks.backlog.deleted_ids or write.is_visible_on(host.node)):
                raise InvariantViolation(f"{write.invariant}: {host} does not show {write.description}")
        for host in self._world.hosts:
            self._check_tasks(host)
        for text, message in self.messages.items():
            is_repeated = len(set(message.seqs) if message.may_be_read_again else message.seqs) > 1
            if (is_repeated and not message.may_repeat) or not (message.seqs or message.may_be_lost):
                raise InvariantViolation(f"mail once: {text} surfaced as {message.seqs}")
        for one, other in itertools.combinations(self.grants, 2):
            if other.find_conflict(one) and one.find_conflict(other):
                raise InvariantViolation(f"the loser is told: {one} and {other} both go on")
        backlog = self._world.hosts[0].node.tasks.backlog
        self.counts.update(
            writes=len(self.writes),
            messages=len(self.messages),
            deletions=len(backlog.deleted_ids),
            duplicates=sum(len(task.completions) > 1 for task in backlog.recent.values()),
        )

    def _check_tasks(self, host):
        backlog = host.node.tasks.backlog
        for task in backlog.recent.values():
            if encode_result(task.entry.result) != encode_result(task.result):
                raise InvariantViolation(
                    f"one result: P2PA would show {task.entry.result} for {task.id} of {host}"
                )
        image = host.create_image() if backlog.deleted_ids else b""
        for task_id in sorted(backlog.deleted_ids):
            if get_task_text(task_id).encode() in image:
                raise InvariantViolation(f"deleted for good: the disk of {host} has the text of {task_id}")

    def _record_notice(self, host, seat, notice):
        if notice.kind == "task_notice" and "Stop working" not in notice.text:
            return
        self.notice_counts[host, seat] += 1
        for grant in list(self.grants):
            if (grant.host, grant.seat, grant.lease) != (host, seat, notice.task_id):
                continue
            if (
                self._world.is_fault_free
                and grant.confirmed
                and notice.kind != "task_notice"
                and not notice.text.startswith(DELETED_REASON)
                and host.now() < grant.until
            ):
                self.errors.append(InvariantViolation(f"confirmed is final: {grant} got {notice}"))
            self.counts["notified"] += 1
            if notice.kind == "files_conflict":
                grant.files = frozenset()
            else:
                self.grants.remove(grant)

    def _find_reachable(self, start, links):
        pairs = {(host.key, key) for host, key, _ in links}
        reached = [start]
        for host in reached:
            reached += [
                other
                for other in host.neighbours
                if other not in reached and {(host.key, other.key), (other.key, host.key)} <= pairs
            ]
        return reached
