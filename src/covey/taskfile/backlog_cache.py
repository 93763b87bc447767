"""Looks up the backlog's tasks for an import."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from covey.client.session import Session
from covey.operations.results import TaskView
from covey.operations.table import ListTasks
from covey.protocol.canonical_json import compute_short_hash
from covey.protocol.crdt.task import make_task_id
from covey.taskfile.models import Row


class BacklogCache:
    """The tasks that an import refers to, fetched in bulk where their ids are known in advance."""

    def __init__(self, session: Session, rows: list[Row]) -> None:
        """Fetch the open tasks that have the titles of `rows`. Other tasks are fetched on demand."""
        listing = session.call(ListTasks(titles=[row.title for row in rows]))
        self.open_count = listing.counts["open"]
        self._session = session
        self._tasks: dict[str, TaskView | None] = {task.task_id: task for task in listing.tasks}
        self._by_title: defaultdict[str, list[str]] = defaultdict(list)
        self._duplicate_ids: dict[str, defaultdict[str, list[str]]] = {}
        self._id_generators: dict[tuple[str, str], Iterator[str]] = {}
        self._assigned_ids: set[str] = set()
        for task in listing.tasks:
            if not task.elsewhere:
                self._by_title[task.title].append(task.task_id)
        self.prefetch_tasks(row.id or next(_generate_ids(row)) for row in rows)

    def prefetch_tasks(self, task_ids: Iterable[str]) -> None:
        if missing_ids := [task_id for task_id in task_ids if task_id not in self._tasks]:
            self._tasks |= dict.fromkeys(missing_ids)
            self._tasks |= {
                task.task_id: task for task in self._session.call(ListTasks(task_ids=missing_ids)).tasks
            }

    def find_task(self, task_id: str) -> TaskView | None:
        self.prefetch_tasks([task_id])
        return self._tasks[task_id]

    def list_imported_tasks(self, file_format: str) -> list[TaskView]:
        """Return the tasks of this repository that were imported from files in `file_format`."""
        tasks = self._session.call(ListTasks(imported_from=file_format)).tasks
        self._tasks |= {task.task_id: task for task in tasks}
        return [task for task in tasks if not task.elsewhere]

    @functools.cached_property
    def open_ids(self) -> list[str]:
        return [task.task_id for task in self._session.call(ListTasks()).tasks]

    def assign_id(self, row: Row, *, again: bool) -> TaskView | None:
        """Assign an id to `row`, and return its task if one exists. Each id is assigned to one row only."""
        generated_ids = self._id_generators.setdefault((row.title, row.detail), _generate_ids(row))
        for task_id in itertools.chain(self._iter_open_duplicates(row), generated_ids):
            if task_id in self._assigned_ids:
                continue
            row.id, task = task_id, self.find_task(task_id)
            if task is None or not (task.elsewhere or (again and task.status != "open")):
                break
        self._assigned_ids.add(row.id)
        return task

    def _iter_open_duplicates(self, row: Row) -> Iterator[str]:
        """Yield the ids of open tasks with the title and detail of `row`, however they were added."""
        if row.title not in self._duplicate_ids:
            self._duplicate_ids[row.title] = defaultdict(list)
            for task_id in self._by_title[row.title]:
                self._duplicate_ids[row.title][self._session.get_task(task_id).detail].append(task_id)
        duplicate_ids = self._duplicate_ids[row.title][row.detail]
        while duplicate_ids:
            yield duplicate_ids.pop()


def _generate_ids(row: Row) -> Iterator[str]:
    """Yield deterministic ids, so that the task of `row` is found however long ago it finished."""
    for number in itertools.count():
        yield make_task_id(row.title, compute_short_hash(ascii((row.title, row.detail, number)).encode())[:8])
