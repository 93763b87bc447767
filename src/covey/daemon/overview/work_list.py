"""Pages through the backlog's tasks and the hub's runs and steps as one list."""

import heapq
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import asdict

from covey.daemon.overview.backlog_items import build_task_item
from covey.daemon.overview.names import Names
from covey.daemon.overview.work_index import SortKey, WorkIndex
from covey.node.node import Node
from covey.operations.work import (
    WORK_STATES,
    Listing,
    ListWork,
    ProjectSummary,
    WorkItem,
    WorkList,
    WorkState,
)
from covey.protocol.run_names import shorten_task_id
from covey.tools.pagination import make_cursor_error


class WorkLister:
    """Answers one `ListWork` call."""

    def __init__(self, node: Node, index: WorkIndex, names: Names, hub_items: list[WorkItem]) -> None:
        self._node, self._index, self._names = node, index, names
        self._hub_items = {item.task_id: item for item in hub_items}

    def list_work(self, call: ListWork, listing: Listing) -> WorkList:
        positions = self._iter_positions(call)
        if words := call.query.casefold().split():
            positions = (position for position in positions if self._has_words(position[1][-1], words))
        page = [self._build_item(*position) for position in itertools.islice(positions, call.limit)]
        projects = self._summarize_projects()
        counts = {
            state: sum(each.counts.get(state, 0) for each in projects if call.project in (None, each.key))
            for state in WORK_STATES
        }
        result = WorkList(**asdict(listing), items=page, counts=counts, projects=projects)
        if next_position := next(positions, None):
            result.cursor = ":".join(map(str, [next_position[0], *next_position[1]]))
        return result

    def _iter_positions(self, call: ListWork) -> Iterator[tuple[WorkState, SortKey]]:
        first_state, first_key = _parse_cursor(call.cursor) if call.cursor else (WORK_STATES[0], None)
        projects = {
            project
            for project, _ in self._index.groups
            if call.project in (None, self._names.get_project_key(project))
            and "task" in (call.kinds or ["task"])
        }
        other_keys = defaultdict[WorkState, list[SortKey]](list)
        for item in filter(lambda item: _is_selected(item, call), self._hub_items.values()):
            other_keys[item.state].append(_get_sort_key(item))
        if call.task_ids is not None:
            for project, state, sort_key in filter(None, map(self._index.get_position, set(call.task_ids))):
                other_keys[state] += [sort_key] * (project in projects)
            projects = set()
        for state in WORK_STATES[WORK_STATES.index(first_state) :]:
            if call.states is None or state in call.states:
                start = first_key if state == first_state else None
                extra_keys = sorted(key for key in other_keys[state] if start is None or key >= start)
                for sort_key in heapq.merge(self._index.iter_keys(state, projects, start), extra_keys):
                    yield state, sort_key

    def _has_words(self, task_id: str, words: list[str]) -> bool:
        item = self._hub_items.get(task_id)
        name, title = (
            (item.name, item.title) if item else (task_id, self._node.tasks.backlog.recent[task_id].title)
        )
        text = f"{name} {title}".casefold()
        return all(word in text for word in words)

    def _build_item(self, state: WorkState, sort_key: SortKey) -> WorkItem:
        task_id = sort_key[-1]
        return self._hub_items.get(task_id) or build_task_item(
            self._node, self._names, self._node.tasks.backlog.recent[task_id], state
        )

    def _summarize_projects(self) -> list[ProjectSummary]:
        counts = defaultdict[str, Counter[WorkState]](Counter)
        for (project, state), sort_keys in self._index.groups.items():
            counts[self._names.get_project_key(project)][state] += len(sort_keys)
        for item in self._hub_items.values():
            counts[item.project][item.state] += 1
        summaries = []
        for key, state_counts in counts.items():
            directory = self._names.directories.get(key, "")
            name = os.path.basename(directory) or (f"repository {key[:6]}" if key else "No repository")
            summaries.append(
                ProjectSummary(key=key, name=name, directory=directory, counts=dict(state_counts))
            )
        return sorted(summaries, key=lambda each: (not each.key, not each.directory, each.name, each.key))


def _is_selected(item: WorkItem, call: ListWork) -> bool:
    names = {item.task_id, item.name, *([item.run_id, shorten_task_id(item.run_id)] if item.run_id else [])}
    return (
        call.project in (None, item.project)
        and item.kind in (call.kinds or [item.kind])
        and (call.task_ids is None or not names.isdisjoint(call.task_ids))
    )


def _get_sort_key(item: WorkItem) -> SortKey:
    if item.finished_at:
        return 1, -item.finished_at, item.task_id
    return -item.priority, item.created_at, item.task_id


def _parse_cursor(cursor: str) -> tuple[WorkState, SortKey]:
    try:
        state, rank, time, task_id = cursor.split(":", 3)
        return WORK_STATES[WORK_STATES.index(state)], (int(rank), int(time), task_id)
    except ValueError:
        raise make_cursor_error(cursor) from None
