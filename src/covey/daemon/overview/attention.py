"""Collects everything that needs a user."""

from collections.abc import Iterable

from msgspec.structs import replace

from covey.daemon.overview.backlog_items import build_task_attention
from covey.daemon.overview.names import Names
from covey.daemon.overview.work_index import WorkIndex
from covey.node.node import Node
from covey.operations.work import ATTENTION_KINDS, AttentionItem
from covey.protocol.supervision import DISMISSAL_PREFIX, get_dismissal_key

_RANKS = {kind: rank for rank, kind in enumerate(ATTENTION_KINDS)}


class AttentionCollector:
    """Keeps each task's item until the index reclassifies the task."""

    def __init__(self, node: Node, index: WorkIndex) -> None:
        self._node, self._index = node, index
        self._items: dict[str, AttentionItem] = {}
        self._distinct_items: list[AttentionItem] = []

    def collect_items(self, names: Names, other_items: Iterable[AttentionItem]) -> list[AttentionItem]:
        """Return the backlog's items and `other_items` in order, without the dismissed failures."""
        self._apply_changes()
        dismissals = set(self._node.state.replica.list_keys(DISMISSAL_PREFIX))
        backlog_items = (self._add_names(item, names) for item in self._distinct_items)
        return sorted(
            (
                item
                for item in (*backlog_items, *other_items)
                if not (dismissals and item.kind == "failure" and get_dismissal_key(item.key) in dismissals)
            ),
            key=_get_sort_key,
        )

    def _apply_changes(self) -> None:
        if not (changed_ids := self._index.changed_attention_ids):
            return
        for task_id in changed_ids:
            self._items.pop(task_id, None)
            if task_id in self._index.attention_ids and (
                item := build_task_attention(self._node, self._node.tasks.backlog.recent[task_id])
            ):
                self._items[task_id] = item
        changed_ids.clear()
        # One cancelled task can strand thousands, so the first stands for all that have the same cause.
        first_stuck: dict[str, AttentionItem] = {}
        self._distinct_items = [
            item
            for item in sorted(self._items.values(), key=_get_sort_key)
            if item.kind != "stuck" or first_stuck.setdefault(item.text, item) is item
        ]

    def _add_names(self, item: AttentionItem, names: Names) -> AttentionItem:
        tasks = self._node.tasks
        lease = tasks.leases.get_active(item.task_id) if item.kind == "permission" else None
        return replace(
            item,
            project=names.get_project_key(tasks.backlog.recent[item.task_id].spec.project),
            agent=names.format_actor(lease.holder) if lease else "",
        )


def _get_sort_key(item: AttentionItem) -> tuple[int, int, str]:
    return _RANKS[item.kind], item.since, item.key
