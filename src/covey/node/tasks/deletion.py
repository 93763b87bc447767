"""Deletes tasks: erases their text from this node, and discards it when a peer sends it again."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import cast

import msgspec
from msgspec import UNSET

from covey.node.state.journal import Journal, JournalEntry
from covey.node.state.replica import Clock, Replica, read_record
from covey.node.storage.database import Store
from covey.node.storage.scrubber import request_scrub
from covey.node.tasks.backlog import Backlog
from covey.node.tasks.id_collisions import IdCollisionResolver
from covey.node.tasks.lease_manager import LeaseManager
from covey.node.tasks.models import SUCCESSOR_PREFIX, Task, get_record_key
from covey.node.tasks.results import ResultStore
from covey.protocol.canonical_json import Json, encode_compact, parse_json_as
from covey.protocol.crdt.cell import build_cell
from covey.protocol.deletion import (
    DELETED_REASON,
    DELETED_TITLE,
    DELETION_PREFIX,
    DeletionRecord,
    Erasure,
    compute_creation_checksum,
    is_deletion_stub,
)
from covey.protocol.hlc import HlcTimestamp
from covey.protocol.ops import (
    CLAIM_PREFIX,
    TASK_PREFIX,
    TASK_RECORD_PREFIX,
    Actor,
    ClaimEntry,
    Op,
    TaskEntry,
    ValueEntry,
)
from covey.protocol.validation import MAX_GENERATION, MIN_TTL_MS, TASK_ID_PATTERN

_TASK_KEY_PREFIXES = (TASK_PREFIX, CLAIM_PREFIX, TASK_RECORD_PREFIX, DELETION_PREFIX)


class TaskDeleter:
    """Writes deletions, and applies those of every node."""

    def __init__(
        self,
        store: Store,
        replica: Replica,
        journal: Journal,
        backlog: Backlog,
        lease_manager: LeaseManager,
        results: ResultStore,
        collision_resolver: IdCollisionResolver,
        now: Clock,
    ) -> None:
        self.commit_erasers: list[Callable[[Mapping[str, Sequence[str]]], Awaitable[Erasure]]] = []
        """Each takes the commits of deleted tasks by their ids, and returns what remains of them."""
        self.on_repeat_erasure: list[Callable[[str], None]] = []
        self._store = store
        self._replica = replica
        self._journal = journal
        self._backlog = backlog
        self._lease_manager = lease_manager
        self._results = results
        self._collision_resolver = collision_resolver
        self._now = now
        replica.merge_filters.append(self._filter_op)

    def delete_task(self, actor: Actor, task: Task) -> None:
        """Delete `task` on every node. It keeps its status, except that an open task is cancelled."""
        if task.is_deleted:
            return
        cell = self._replica.get_cell(task_key := TASK_PREFIX + task.id)
        checksums = {compute_creation_checksum(cast(TaskEntry, op.entry)) for op in cell.ops}
        record = DeletionRecord(
            "cancelled" if task.status == "open" else task.status, tuple(sorted(checksums))
        )
        # P2PA takes the whole description from the newest entry, so this erases its copy too.
        entry = msgspec.structs.replace(
            task.entry,
            hlc=self._replica.create_stamp_after(cell),
            status=record.status,
            title=DELETED_TITLE,
            detail=UNSET,
            result=None if task.status == "done" else UNSET,
            last_error=DELETED_REASON,
        )
        stamp = HlcTimestamp(self._now(), 0, actor.node)
        claim = ClaimEntry(hlc=stamp, gen=MAX_GENERATION, ttl=MIN_TTL_MS, released=True)
        self._replica.put_record(DELETION_PREFIX + task.id, record, actor.seat)
        for key, stub in ((task_key, entry), (CLAIM_PREFIX + task.id, claim)):
            self._replica.merge_op(self._replica.create_op(key, stub, actor.seat))

    def delete_run(self, actor: Actor, name: str) -> None:
        """Delete the task `name` of a hub's run. Every node erases the run's work, even if it has no task."""
        if task := self._backlog.get_task(name):
            self.delete_task(actor, task)
        else:
            self._replica.put_record(DELETION_PREFIX + name, DeletionRecord(), actor.seat)

    def list_copies(self, task: Task) -> list[Task]:
        """Return the retries, replacements and fix tasks that repeat the title or detail of `task`."""
        related = [task]
        for source in related:
            ids = (*source.successors, *source.fix_task_ids, source.spec.replaces, source.spec.fixes)
            known_ids = {each.id for each in related}
            related += filter(None, map(self._backlog.get_task, sorted(set(filter(None, ids)) - known_ids)))
        return [
            other
            for other in related[1:]
            if not other.is_deleted
            and (task.title in other.title or (task.detail and task.detail == other.detail))
        ]

    def erase_deleted_tasks(self) -> None:
        """Apply the deletions that an earlier version of Covey stored without understanding them."""
        for task_id in sorted(self._backlog.deleted_ids):
            self._erase_task(task_id)

    def repeat_erasure(self, task_id: str) -> None:
        """Erase the files of `task_id` again if it is deleted, since some may have been written meanwhile."""
        if task_id in self._backlog.deleted_ids:
            for notify in self.on_repeat_erasure:
                notify(task_id)

    def _filter_op(self, op: Op) -> bool:
        if not op.key.startswith(_TASK_KEY_PREFIXES):
            return True
        if op.key.startswith(DELETION_PREFIX):
            task_id = op.key.removeprefix(DELETION_PREFIX)
            if not TASK_ID_PATTERN.fullmatch(task_id):
                return False
            if task_id not in self._backlog.deleted_ids:
                self._apply_deletion(task_id, op)
            return True
        if _get_task_id(op.key) not in self._backlog.deleted_ids or _survives_deletion(op):
            return True
        # The chunks of its result precede it in the peer's stream.
        if self._results.delete_chunks(_get_result(op)):
            request_scrub(self._store)
        return False

    def _apply_deletion(self, task_id: str, op: Op) -> None:
        task, record = self._backlog.get_task(task_id), read_record(build_cell(op.key, [op]), DeletionRecord)
        if (
            task
            and record
            and record.checksums
            and task.creator.node == self._replica.node_id
            and not is_deletion_stub(task.creation_entry)
            and compute_creation_checksum(task.creation_entry) not in record.checksums
        ):
            self._collision_resolver.move_task(task, op.actor)
        self._erase_task(task_id)
        self._journal.append_entry(JournalEntry("task_updated", op.actor, task_id=task_id, keys=("deleted",)))

    def _erase_task(self, task_id: str) -> None:
        erased_ops = [op for op in self._iter_ops(task_id) if not _survives_deletion(op)]
        for op in erased_ops:
            self._replica.erase_op(op)
        for op in erased_ops:
            self._results.delete_chunks(_get_result(op))
        for key in (TASK_PREFIX + task_id, CLAIM_PREFIX + task_id):
            self._store.write("DELETE FROM early_ops WHERE key = ?", key)
        for table in ("journal", "mail"):
            self._erase_entries(table, task_id)
        if any(isinstance(op.entry, ClaimEntry) for op in erased_ops):
            self._lease_manager.drop_lease(task_id, f"{DELETED_REASON} Stop working on it.")
        request_scrub(self._store)

    def _iter_ops(self, task_id: str) -> Iterator[Op]:
        record_keys = self._replica.list_keys(get_record_key(task_id, ""))
        for key in (TASK_PREFIX + task_id, CLAIM_PREFIX + task_id, *record_keys):
            yield from self._replica.get_cell(key).ops

    def _erase_entries(self, table: str, task_id: str) -> None:
        """Erase the text of the journal entries or mail in `table` that are about `task_id`."""
        sql = f"SELECT seq, body FROM {table} WHERE instr(body, ?)"
        for seq, body in self._store.read(sql, b'"task_id":%b' % encode_compact(task_id)).fetchall():
            entry = parse_json_as(body, JournalEntry)
            erased = msgspec.structs.replace(entry, text=entry.text and DELETED_REASON, keys=(), more_keys=0)
            self._store.write(f"UPDATE {table} SET body = ? WHERE seq = ?", encode_compact(erased), seq)


def list_work_commits(task: Task) -> list[str]:
    """Return the recorded commits that hold changes of `task`, including the one that merged it."""
    states = (task.git, task.attempt, *(late.git for late in task.late_results))
    commits = [git.commit for git in states if git and not git.no_change]
    return [*commits, task.merge.merged_as] if commits and task.merge else commits


def _get_task_id(key: str) -> str:
    if key.startswith(TASK_RECORD_PREFIX):
        return key.removeprefix(TASK_RECORD_PREFIX).partition("/")[0]
    return key.partition("/")[2]


def _survives_deletion(op: Op) -> bool:
    """Return whether `op` holds no text of its task. Dependents need the ids of its successors."""
    if op.key.startswith(TASK_RECORD_PREFIX):
        return op.key.removeprefix(TASK_RECORD_PREFIX).partition("/")[2].startswith(SUCCESSOR_PREFIX)
    return is_deletion_stub(op.entry)


def _get_result(op: Op) -> Json:
    """Return the field of `op` that can hold a result's manifest."""
    if isinstance(op.entry, TaskEntry):
        return op.entry.result
    return op.entry.value if isinstance(op.entry, ValueEntry) else None
