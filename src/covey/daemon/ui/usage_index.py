"""Running totals of the attempts' usage, so that the usage page does not read every attempt again."""

import asyncio
import itertools
from collections import defaultdict

from covey.node.node import Node
from covey.node.state.replica import Change
from covey.node.tasks.usage import StoredAttempt
from covey.protocol.usage import USAGE_PREFIX, Usage, sum_usage

_LOAD_BATCH_SIZE = 200

BucketKey = tuple[str, str]
"""A day and an agent."""


class UsageIndex:
    """Reads every attempt at the first `refresh`, and after that only those of the tasks that changed."""

    def __init__(self, node: Node) -> None:
        self.totals: dict[BucketKey, Usage] = {}
        self.task_totals: defaultdict[str, dict[str, Usage]] = defaultdict(dict)
        """By day, and then by task id."""
        self._node = node
        self._buckets: defaultdict[BucketKey, dict[str, Usage]] = defaultdict(dict)
        self._bucket_keys: dict[str, list[BucketKey]] = {}
        self._changed_ids: set[str] = set()
        self._changed_buckets: set[BucketKey] = set()
        self._next_task_id: str | None = ""
        """Where loading continues, or None once it is complete."""
        self._is_watching = False

    async def refresh(self) -> None:
        ledger = self._node.tasks.usage
        if not self._is_watching:
            self._is_watching = True
            self._node.state.replica.watch_prefix(USAGE_PREFIX, self._record_change)
        while self._next_task_id is not None:
            batch = list(itertools.islice(ledger.iter_tasks(self._next_task_id), _LOAD_BATCH_SIZE))
            for task_id, attempts in batch:
                self._store_task(task_id, attempts)
            self._next_task_id = batch[-1][0] if len(batch) == _LOAD_BATCH_SIZE else None
            # The node keeps serving meanwhile.
            await asyncio.sleep(0)
        while self._changed_ids:
            self._store_task(task_id := self._changed_ids.pop(), ledger.list_attempts(task_id))
        while self._changed_buckets:
            if bucket := self._buckets[key := self._changed_buckets.pop()]:
                self.totals[key] = sum_usage(bucket.values())
            else:
                self.totals.pop(key, None)

    def _record_change(self, change: Change) -> None:
        self._changed_ids.add(change.op.key.removeprefix(USAGE_PREFIX).partition("/")[0])

    def _store_task(self, task_id: str, attempts: list[StoredAttempt]) -> None:
        for key in self._bucket_keys.pop(task_id, ()):
            del self._buckets[key][task_id]
            self.task_totals[key[0]].pop(task_id, None)
            self._changed_buckets.add(key)
        for attempt in attempts:
            for day, usage in attempt.record.days.items():
                bucket = self._buckets[key := (day, attempt.record.agent)]
                if task_id not in bucket:
                    self._bucket_keys.setdefault(task_id, []).append(key)
                add_usage(bucket, task_id, usage)
                add_usage(self.task_totals[day], task_id, usage)
                self._changed_buckets.add(key)


def add_usage(totals: dict[str, Usage], name: str, usage: Usage) -> None:
    totals[name] = sum_usage([totals[name], usage]) if name in totals else usage
