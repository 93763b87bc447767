"""Matches the rows of Covey's own formats, whose ids are task ids, to the backlog."""

from collections import defaultdict

from covey.operations.results import TaskView
from covey.taskfile.backlog_cache import BacklogCache
from covey.taskfile.fields import split_items
from covey.taskfile.models import Row, TaskFile

_MAX_SUGGESTIONS = 10


class DependencyResolver:
    """Resolves the ids and titles in a row's `after` field to task ids."""

    def __init__(self, file: TaskFile, backlog: BacklogCache) -> None:
        self._file = file
        self._backlog = backlog
        self._by_id: dict[str, Row] = {}
        self._by_normalized_name: defaultdict[str, list[Row]] = defaultdict(list)
        for row in () if file.id_kind else file.rows:
            if row.id and (first := self._by_id.setdefault(row.id, row)) is not row:
                file.errors.append((row.line, f'the id "{row.id}" is also used on line {first.line}.'))
            for name in {_normalize_name(row.id), _normalize_name(row.title)} - {""}:
                self._by_normalized_name[name].append(row)

    def resolve_dependencies(self, row: Row) -> list[str]:
        is_one_title = isinstance(row.after, str) and _normalize_name(row.after) in self._by_normalized_name
        names = [str(row.after)] if is_one_title else split_items(row.after)
        deps = [self._resolve_name(name, row) for name in names]
        deps += [subtask.id for subtask in row.subtasks if not subtask.is_done]
        return list(filter(None, deps))

    def _resolve_name(self, name: str, row: Row) -> str:
        rows = (
            [self._by_id[name]]
            if name in self._by_id
            else self._by_normalized_name.get(_normalize_name(name), [])
        )
        if len(rows) > 1:
            message = f'"{name}" could mean line {rows[0].line} or {rows[1].line}. Give them ids.'
            self._file.errors.append((row.line, message))
        if rows:
            return "" if rows[0].is_done else rows[0].id
        return self.resolve_in_backlog(name, row)

    def resolve_in_backlog(self, name: str, row: Row) -> str:
        if self._backlog.find_task(name):
            return name
        import difflib

        known = (
            [*self._by_normalized_name, *self._backlog.open_ids]
            if len(self._file.errors) < _MAX_SUGGESTIONS
            else []
        )
        suggestion = "".join(
            f' Did you mean "{close_match}"?' for close_match in difflib.get_close_matches(name, known, n=1)
        )
        message = f'it comes after "{name[:80]}", which is not in the file or the backlog.{suggestion}'
        self._file.errors.append((row.line, message))
        return ""


def match_plain_row(row: Row, file: TaskFile, backlog: BacklogCache, *, again: bool) -> TaskView | None:
    """Return the task of `row`, if it has one. A row without an id is assigned one."""
    if not row.id:
        return backlog.assign_id(row, again=again)
    task = backlog.find_task(row.id)
    if task and task.elsewhere:
        message = f'the id "{row.id}" belongs to a task of another repository. Choose another id.'
        file.errors.append((row.line, message))
    elif task and task.title != row.title:
        file.errors.append((row.line, f'the id "{row.id}" belongs to another task, "{task.title}".'))
    return task


def _normalize_name(name: str) -> str:
    return " ".join(name.replace("`", "").replace("*", "").casefold().split())
