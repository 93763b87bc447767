"""Resolves task id collisions: two partitioned nodes may each have given one id to a different task.

The wire format merges the two tasks. The creator whose task was displaced copies it to a new id, so that no
work is lost or wrongly considered done.
"""

import msgspec

from covey.node.agents.inbox import NEXT_ATTACHED_SEAT, Inbox
from covey.node.state.journal import JournalEntry
from covey.node.state.replica import Replica
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.lease_manager import LeaseManager
from covey.node.tasks.long_detail import split_detail
from covey.node.tasks.models import SPEC_RECORD, Task, get_record_key
from covey.protocol.identity import get_fingerprint
from covey.protocol.ops import TASK_PREFIX, Actor
from covey.protocol.validation import MAX_DEPS


class IdCollisionResolver:
    """Copies a displaced local task to a new id, and updates its dependents."""

    def __init__(
        self, replica: Replica, backlog: Backlog, lease_manager: LeaseManager, inbox: Inbox, node_id: str
    ) -> None:
        self._replica = replica
        self._backlog = backlog
        self._lease_manager = lease_manager
        self._inbox = inbox
        self._node_id = node_id

    def resolve_collision(self, original: Task, merged: Task) -> None:
        """Move `original` to a new id if a merge replaced it with `merged`, another node's task."""
        was_displaced = original.creator.node == self._node_id != merged.creator.node
        is_different_task = (original.creation_entry.title, original.creation_entry.detail) != (
            merged.creation_entry.title,
            merged.creation_entry.detail,
        )
        if was_displaced and is_different_task:
            self.move_task(original, merged.creator)

    def move_task(self, original: Task, other_creator: Actor) -> None:
        """Copy `original` to a new id, because its id belongs to a task of `other_creator`."""
        new_id = f"{original.id[:119]}-{get_fingerprint(self._node_id)}"
        if self._backlog.get_task(new_id):
            return
        self._copy_task(original, new_id)
        for dependent in self._backlog.list_dependents(original.id):
            if dependent.creator.node == self._node_id and original.id in dependent.deps:
                deps = sorted(new_id if dep == original.id else dep for dep in dependent.deps)
                self._replica.put_record(get_record_key(dependent.id, "deps"), deps, original.creator.seat)
        recipients = {original.creator.seat or NEXT_ATTACHED_SEAT}
        if local_lease := self._lease_manager.local_leases.get(original.id):
            recipients.add(local_lease.seat)
            self._lease_manager.release_lease(original.id, local_lease.seat)
        text = f'{other_creator} made another task with the id "{original.id}". Yours goes on as "{new_id}".'
        self._inbox.store_mail(JournalEntry("task_notice", None, task_id=new_id, text=text), recipients)

    def _copy_task(self, task: Task, new_id: str) -> None:
        key, seat = TASK_PREFIX + new_id, task.creator.seat
        spec = msgspec.structs.replace(task.spec, assignee=task.assignee)
        detail, detail_records = split_detail(task.detail)
        deps = sorted(set(task.deps))
        records = {SPEC_RECORD: spec, "paused": task.paused, "progress": task.progress, **detail_records}
        records |= {"max_cost_usd": task.max_cost_usd, "max_tokens": task.max_tokens}
        for name, record in (records | {"deps": len(deps) > MAX_DEPS and deps}).items():
            if record:
                self._replica.put_record(get_record_key(new_id, name), record, seat)
        description_fields = {"title": task.title, "detail": detail, "priority": task.priority}
        creation_entry = msgspec.structs.replace(
            task.creation_entry, deps=deps[:MAX_DEPS], **description_fields
        )
        outcome = {
            "status": task.status,
            "attempts": task.entry.attempts,
            "last_error": task.last_error or msgspec.UNSET,
        }
        is_untouched = task.status == "open" and not task.entry.attempts
        for entry in (
            [creation_entry]
            if is_untouched
            else [creation_entry, msgspec.structs.replace(creation_entry, result=task.result, **outcome)]
        ):
            stamped = msgspec.structs.replace(
                entry, hlc=self._replica.create_stamp_after(self._replica.get_cell(key))
            )
            self._replica.merge_op(self._replica.create_op(key, stamped, seat))
