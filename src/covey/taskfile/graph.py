"""Derives each task's dependencies and detail from the links, nesting and order in another tool's file."""

import enum
import graphlib
import itertools
from collections import defaultdict

from covey.protocol.validation import MAX_TASK_DEPS
from covey.taskfile.fields import normalize_column_name, truncate_title
from covey.taskfile.models import Row, TaskFile

_DEFAULT_STATUSES = ("", "open", "todo", "pending", "new")
_MAX_SUBTASKS_LISTED = 50


class EdgeKind(enum.IntEnum):
    """Why one row waits for another. To break a cycle, an edge of the lowest kind is dropped."""

    INHERITED = enum.auto()
    POSITION = enum.auto()
    SUBTASK = enum.auto()
    EXPLICIT = enum.auto()


def normalize_rows(file: TaskFile) -> None:
    """Fit each title to a task's. In a tracker's file, require ids, and keep the last of repeated rows."""
    for row in file.rows:
        row.title, full_title = truncate_title(" ".join(row.title.split()))
        row.detail = f"{full_title}\n\n{row.detail}".strip()
        if not row.id and file.id_kind != "position":
            file.errors.append(
                (row.line, "it has no id, so it may not be an issue. Give it one, or remove it.")
            )
    if file.id_kind != "position":
        file.rows = list({(row.id or row.line, row.title): row for row in file.rows}.values())


class DependencyGraph:
    """The edges between the unfinished rows of `file`. Build it while the rows still have the tool's ids."""

    def __init__(self, file: TaskFile) -> None:
        self._file = file
        self._rows_by_id: defaultdict[str, list[Row]] = defaultdict(list)
        for row in file.rows:
            self._rows_by_id[row.id].append(row)
        self._parents = {subtask: row for row in file.rows for subtask in row.subtasks}
        self.edges: dict[Row, dict[Row, EdgeKind]] = {row: {} for row in file.rows if not row.is_done}
        self.external_ids: dict[Row, list[str]] = {row: [] for row in self.edges}
        """The ids that each row waits for, and that are not in the file."""
        self._link_parents()
        for row in self.edges:
            self._add_own_edges(row)
        self._inherit_from_ancestors()
        self._break_cycles()
        for row in self.edges:
            self._complete_detail(row)

    def _link_parents(self) -> None:
        for row in self._file.rows:
            if row.parent_id and row not in self._parents and row.parent_id in self._rows_by_id:
                parent = self._rows_by_id[row.parent_id][0]
                if row is parent or row in self._list_ancestors(parent):
                    self._file.errors.append((row.line, f'its parent "{row.parent_id}" is also its subtask.'))
                else:
                    self._parents[row] = parent
                    parent.subtasks.append(row)
            elif row.parent_id and row not in self._parents and not row.is_done:
                self._file.add_notice("Parents that are not in the file", row.parent_id)

    def _list_ancestors(self, row: Row) -> list[Row]:
        ancestors = []
        while row in self._parents:
            ancestors.append(row := self._parents[row])
        return ancestors

    def _add_own_edges(self, row: Row) -> None:
        if len(row.predecessors) > MAX_TASK_DEPS:
            message = f"it follows {len(row.predecessors):,} parallel tasks; the limit is {MAX_TASK_DEPS}."
            self._file.errors.append((row.line, f"{message} Split their phase."))
            row.predecessors = []
        edges = dict.fromkeys(row.predecessors, EdgeKind.POSITION)
        for subtask in row.subtasks:
            if not subtask.is_optional:
                edges[subtask] = EdgeKind.SUBTASK
        ancestors = self._list_ancestors(row)
        for name in dict.fromkeys(row.after):
            if name not in self._rows_by_id:
                self.external_ids[row].append(name)
            # An id that several rows share refers to all of them.
            for target in self._rows_by_id.get(name, ()):
                if target is not row and target not in ancestors:
                    edges[target] = EdgeKind.EXPLICIT
                elif not target.is_done:
                    self._file.add_notice("Left out the dependency on itself or its own parent of", row.id)
        self.edges[row] = {target: kind for target, kind in edges.items() if not target.is_done}

    def _inherit_from_ancestors(self) -> None:
        """Make subtasks wait for what their ancestors wait for, and take their priority and paused state."""
        heritable = {row: self._list_heritable_targets(row) for row in self._file.rows if row.subtasks}
        for row, edges in self.edges.items():
            # A row that follows a sibling inherits through it.
            follows_sibling = any(self._parents.get(target) is self._parents.get(row) for target in edges)
            for ancestor in self._list_ancestors(row):
                row.priority = ancestor.priority if row.priority is None else row.priority
                row.is_paused |= ancestor.is_paused and not ancestor.is_done
                if not follows_sibling:
                    for target in heritable[ancestor]:
                        edges.setdefault(target, EdgeKind.INHERITED)
                    self.external_ids[row] += self.external_ids.get(ancestor, ())

    def _list_heritable_targets(self, row: Row) -> list[Row]:
        targets = row.predecessors if row.is_done else self.edges[row]
        return [target for target in targets if row not in self._list_ancestors(target)]

    def _break_cycles(self) -> None:
        while True:
            try:
                graphlib.TopologicalSorter(self.edges).prepare()
                return
            except graphlib.CycleError as error:
                cycle: list[Row] = error.args[1]
            target, row = min(
                itertools.pairwise(cycle), key=lambda edge: (self.edges[edge[1]][edge[0]], edge[0].line)
            )
            # The importer reports a cycle of explicit dependencies.
            if (kind := self.edges[row][target]) is EdgeKind.EXPLICIT:
                return
            del self.edges[row][target]
            if kind is EdgeKind.POSITION:
                earlier_rows = (
                    each for each in target.predecessors if each.line < target.line and each is not row
                )
                self.edges[row] = dict.fromkeys(earlier_rows, kind) | self.edges[row]
            self._file.add_notice(
                "To avoid a cycle, the first of each pair does not wait for the second",
                f"{row.id} and {target.id}",
            )

    def _complete_detail(self, row: Row) -> None:
        status_key = normalize_column_name(row.status)
        # A tool's "blocked" with no dependency means that the task waits for something outside the plan.
        row.is_paused |= status_key == "blocked" and not self.edges[row]
        subtasks = [subtask for subtask in row.subtasks if not subtask.is_optional]
        annotations = {
            "Status": "" if status_key in _DEFAULT_STATUSES else row.status,
            "Part of": " > ".join(each.title for each in self._list_ancestors(row)[::-1]) or row.parent_id,
            "Subtasks, which are done separately first": "; ".join(
                subtask.title for subtask in subtasks[:_MAX_SUBTASKS_LISTED]
            ),
            **row.annotations,
        }
        lines = [f"{name}: {value}" for name, value in annotations.items() if value]
        row.detail = "\n".join([row.detail, "", *lines]).strip()
