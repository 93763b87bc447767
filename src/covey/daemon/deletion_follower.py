"""Applies the deletions of tasks to this machine's files, whichever node deleted them."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from covey.concurrency.backoff import compute_backoff
from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.state.replica import Change
from covey.protocol.deletion import DELETION_PREFIX
from covey.protocol.run_names import find_run_name
from covey.protocol.usage import USAGE_PREFIX

_INITIAL_BACKOFF_SECONDS = 1
_MAX_BACKOFF_SECONDS = 300

log = logging.getLogger(__name__)


class DeletionFollower:
    """Calls `erase` with the ids of deleted tasks, and again until it returns True.

    `subject` names what is erased. A counter with that name holds the position in the node's stream up to
    which deletions have been applied, so a crash loses none.
    """

    def __init__(self, node: Node, subject: str, erase: Callable[[set[str]], Awaitable[bool]]) -> None:
        self._node = node
        self._subject = subject
        self._erase = erase
        self._late_task_ids: set[str] = set()
        self._has_work = asyncio.Event()
        node.state.replica.watch_prefix(DELETION_PREFIX, lambda _: self._has_work.set())
        node.state.replica.watch_prefix(USAGE_PREFIX, self._on_attempt_recorded)
        node.tasks.deleter.on_repeat_erasure.append(self._add_late_task)

    async def run(self) -> None:
        failure_count = 0
        while True:
            self._has_work.clear()
            failure_count = 0 if await self._apply_deletions() else failure_count + 1
            delay = (
                compute_backoff(failure_count, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
                if failure_count
                else None
            )
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), delay)

    def _on_attempt_recorded(self, change: Change) -> None:
        """A worker that has not yet noticed a deletion may still start an attempt."""
        task_id = change.op.key.removeprefix(USAGE_PREFIX).partition("/")[0]
        for name in (task_id, find_run_name(task_id)):
            if name and change.source is None and name in self._node.tasks.backlog.deleted_ids:
                self._add_late_task(name)

    def _add_late_task(self, task_id: str) -> None:
        self._late_task_ids.add(task_id)
        self._has_work.set()

    async def _apply_deletions(self) -> bool:
        store, replica = self._node.store, self._node.state.replica
        late_ids, self._late_task_ids = self._late_task_ids, set()
        try:
            await store.wait_for_commit()
            last_seq, counter = replica.last_seq, f"{self._subject}_erased_seq"
            keys = replica.list_keys(DELETION_PREFIX, after_seq=store.get_counter(counter))
            if not (task_ids := late_ids | {key.removeprefix(DELETION_PREFIX) for key in keys}):
                return True
            if await self._erase(task_ids):
                store.set_counter(counter, min(last_seq, replica.last_seq))
                return True
        except (CoveyError, OSError) as error:
            log.warning(
                "Cannot erase %s: %s", self._subject, error, extra={"action": f"erase_{self._subject}"}
            )
        self._late_task_ids |= late_ids
        return False
