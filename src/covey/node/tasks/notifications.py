"""Task notifications: events for every agent, and mail for the agents that must act."""

from msgspec import UNSET

from covey.node.agents.inbox import Inbox
from covey.node.state.journal import Journal, JournalEntry
from covey.node.state.replica import Change, Clock
from covey.node.storage.database import Store
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.id_collisions import IdCollisionResolver
from covey.node.tasks.lease_manager import LeaseManager
from covey.node.tasks.leases import Lease, LeaseIndex
from covey.node.tasks.models import MUTABLE_FIELDS, Task
from covey.node.tasks.results import parse_manifest
from covey.protocol.canonical_json import encode_canonical
from covey.protocol.events import EntryKind
from covey.protocol.ops import TASK_PREFIX, Actor, TaskStatus

_EVENT_KINDS: dict[TaskStatus, EntryKind] = {
    "open": "task",
    "done": "task_done",
    "failed": "task_failed",
    "cancelled": "task_failed",
}
_ANNOUNCED_EXPIRY_COUNTER = "expiries_announced_upto"


class TaskNotifier:
    """Turns task and lease changes into journal events and notices."""

    def __init__(
        self,
        store: Store,
        journal: Journal,
        inbox: Inbox,
        backlog: Backlog,
        leases: LeaseIndex,
        lease_manager: LeaseManager,
        collision_resolver: IdCollisionResolver,
        node_id: str,
        now: Clock,
    ) -> None:
        self._store = store
        self._journal = journal
        self._inbox = inbox
        self._backlog = backlog
        self._lease_manager = lease_manager
        self._collision_resolver = collision_resolver
        self._node_id = node_id
        self._now = now
        self._announced_before_start = store.get_counter(_ANNOUNCED_EXPIRY_COUNTER)
        self._pending_changes: dict[str, tuple[Task | None, Actor]] = {}
        backlog.on_change.append(self._on_task_change)
        backlog.on_blockers_changed.append(self._on_blockers_changed)
        leases.on_expiry.append(self._on_expiry)
        store.before_commit.append(self._process_pending_changes)
        store.after_rollback.append(self._pending_changes.clear)

    def _on_task_change(self, task: Task, previous: Task | None, change: Change) -> None:
        actor = change.op.actor
        self._pending_changes.setdefault(task.id, (previous, actor))
        is_new = previous is None and change.op.key.startswith(TASK_PREFIX)
        if is_new or (
            previous and (previous.status, previous.entry.attempts) != (task.status, task.entry.attempts)
        ):
            self._journal.append_entry(_build_status_event(task, actor))
        elif previous and (changed_fields := _list_changed_fields(previous, task)):
            self._journal.append_entry(
                JournalEntry("task_updated", actor, task_id=task.id, keys=changed_fields, text=task.title)
            )

    def _on_blockers_changed(self, task: Task, is_unblocked: bool, cause: Task) -> None:
        if is_unblocked:
            text = f"unblocked by {cause.id}"
            self._journal.append_entry(
                JournalEntry("task_ready", cause.last_actor, task_id=task.id, text=text)
            )
        elif local_lease := self._lease_manager.local_leases.get(task.id):
            text = (
                f"Your task now waits for {', '.join(self._backlog.get_blockers(task))}, "
                f"as {cause.id} is being "
                "redone. Note your progress, then release_task."
            )
            self._inbox.send_notice(
                local_lease.seat, JournalEntry("task_notice", None, task_id=task.id, text=text)
            )

    def _on_expiry(self, lease: Lease) -> None:
        task = self._backlog.recent.get(lease.task_id)
        is_announced = lease.expires_at <= self._announced_before_start <= self._now()
        if task and task.status == "open" and not is_announced:
            self._journal.append_entry(
                JournalEntry("task_abandoned", None, task_id=task.id, other=lease.holder, text=task.title)
            )
            announced_until = min(self._store.get_counter(_ANNOUNCED_EXPIRY_COUNTER), self._now())
            self._store.set_counter(_ANNOUNCED_EXPIRY_COUNTER, max(lease.expires_at, announced_until))

    def _process_pending_changes(self) -> None:
        """Run once per batch of ops, so that one edit of several fields produces one notice."""
        while self._pending_changes:
            task_id, (previous, actor) = self._pending_changes.popitem()
            if task := self._backlog.recent.get(task_id):
                self._collision_resolver.resolve_collision(previous or task, task)
                self._notify_holder(task, previous or task, actor)
                self._notify_assignee(task, previous, actor)

    def _notify_holder(self, task: Task, previous: Task, actor: Actor) -> None:
        local_lease = self._lease_manager.local_leases.get(task.id)
        if local_lease is None or not local_lease.granted:
            return
        holder = Actor(self._node_id, local_lease.seat)
        if task.status != "open" and previous.status == "open":
            reason = f" ({task.last_error})" if task.status != "done" and task.last_error else ""
            text, must_release = f"The task you hold is now {task.status}{reason}. Stop working on it.", True
        elif task.assignee not in ("", previous.assignee) and not task.is_assigned_to(holder):
            text, must_release = f"The task you held has moved to {task.assignee}. Stop working on it.", True
        elif task.paused and not previous.paused:
            text, must_release = "The task you hold is paused. Note your progress, then release_task.", False
        elif changed_fields := _list_changed_fields(previous, task):
            field_names = ", ".join(changed_fields)
            text = f'Your task\'s {field_names} changed. Read it again: list_tasks(task_id="{task.id}").'
            must_release = False
        else:
            return
        if must_release:
            self._lease_manager.release_lease(task.id, local_lease.seat)
        if actor != holder:
            self._inbox.send_notice(
                local_lease.seat, JournalEntry("task_notice", actor, task_id=task.id, text=text)
            )

    def _notify_assignee(self, task: Task, previous: Task | None, actor: Actor) -> None:
        assignee = Actor.from_address(task.assignee)
        is_new_assignment = task.status == "open" and (previous is None or previous.assignee != task.assignee)
        if is_new_assignment and assignee.node == self._node_id and assignee != actor:
            notice = JournalEntry(
                "task_notice", actor, task_id=task.id, text=f"Assigned to you: {task.title}"
            )
            self._inbox.store_mail(notice, self._inbox.resolve_recipients(assignee.seat))


def _build_status_event(task: Task, actor: Actor) -> JournalEntry:
    text = task.title
    if task.status == "done" and task.result is not UNSET:
        manifest = parse_manifest(task.result)
        text = manifest.preview if manifest else encode_canonical(task.result).decode()
    elif task.status in ("failed", "cancelled"):
        text = task.last_error or text
    return JournalEntry(
        _EVENT_KINDS[task.status],
        actor,
        task_id=task.id,
        status=task.status,
        text=text,
        priority=task.priority,
        needs=task.needs,
        keys=task.deps,
        attempts=task.entry.attempts,
    )


def _list_changed_fields(previous: Task, task: Task) -> tuple[str, ...]:
    return tuple(name for name in MUTABLE_FIELDS if getattr(previous, name) != getattr(task, name))
