"""Matches the rows of another tool's file to the tasks that earlier imports added, and names the rest."""

import difflib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from covey.operations.results import TaskView
from covey.protocol.canonical_json import compute_short_hash
from covey.protocol.crdt.task import make_task_id
from covey.protocol.task_origin import TaskOrigin
from covey.taskfile.backlog_cache import BacklogCache
from covey.taskfile.models import Row, TaskFile
from covey.taskfile.readers.spec_plan import UNNAMED_SCOPE_PREFIX

_MIN_TITLE_SIMILARITY = 0.8
_MIN_CONFLICT_COUNT = 3
_MAX_NAME_LENGTH = 200

ImportedTask = tuple[TaskOrigin, TaskView]


def select_imported_tasks(file: TaskFile, backlog: BacklogCache) -> list[ImportedTask]:
    """Return the tasks that came from the same plan as `file`, whose scope becomes theirs if it has moved."""
    file.scope = file.scope[:_MAX_NAME_LENGTH]
    tasks_by_scope: defaultdict[str, list[ImportedTask]] = defaultdict(list)
    for task in backlog.list_imported_tasks(file.format):
        if task.origin:
            tasks_by_scope[task.origin.scope].append((task.origin, task))
    if file.id_kind != "position":
        scopes = [scope for scope in tasks_by_scope if scope == file.scope or not (scope and file.scope)]
        return [task for scope in scopes for task in tasks_by_scope[scope]]
    if file.scope not in tasks_by_scope:
        # A plan without a name, such as a copy or standard input, is recognised by its titles.
        titles, best_count = {row.title for row in file.rows}, 0
        is_unnamed = file.scope.startswith(UNNAMED_SCOPE_PREFIX)
        for scope, tasks in tasks_by_scope.items():
            shared_count = sum(origin.title in titles for origin, _ in tasks)
            is_same_plan = shared_count * 2 > min(len(tasks), len(file.rows)) and shared_count > best_count
            if is_same_plan and (is_unnamed or scope.startswith(UNNAMED_SCOPE_PREFIX)):
                file.scope, best_count = scope, shared_count
    return tasks_by_scope[file.scope]


def match_tool_rows(
    file: TaskFile, imported: list[ImportedTask], backlog: BacklogCache
) -> dict[Row, TaskView]:
    """Return the task of each row that has one. Set each row's origin, and replace its id with a task id."""
    for row in file.rows:
        row.origin = TaskOrigin(file.format, file.scope, row.id[:_MAX_NAME_LENGTH], row.title)
    matches = _match_origins(file, imported)
    new_rows = [row for row in file.rows if row not in matches and not row.is_done]
    backlog.prefetch_tasks(map(_make_base_id, new_rows))
    for row in new_rows:
        task = backlog.find_task(_make_base_id(row))
        if task is None or task.title != row.title:
            continue
        if task.elsewhere and file.id_kind == "global":
            file.errors.append((row.line, f'"{row.id}" was already added in another repository.'))
        elif not (task.elsewhere or task.origin):
            matches[row] = task
    _assign_ids(file, [row for row in new_rows if row not in matches], imported, backlog)
    for row, task in matches.items():
        row.id = task.task_id
    return matches


def _match_origins(file: TaskFile, imported: list[ImportedTask]) -> dict[Row, TaskView]:
    matches: dict[Row, TaskView] = {}
    unmatched = {task.task_id: (origin, task) for origin, task in imported}
    rows = sorted(file.rows, key=lambda row: row.is_done)

    def match_by(
        get_key: Callable[[Row | TaskOrigin], Hashable], accept: Callable[[Row, TaskOrigin], bool]
    ) -> None:
        candidates: defaultdict[Hashable, list[ImportedTask]] = defaultdict(list)
        for origin, task in reversed(unmatched.values()):
            candidates[get_key(origin)].append((origin, task))
        for row in rows:
            stack = candidates.get(get_key(row))
            if row not in matches and stack and accept(row, stack[-1][0]):
                matches[row] = stack.pop()[1]
                del unmatched[matches[row].task_id]

    match_by(lambda each: (each.id, each.title), lambda *_: True)
    if file.id_kind == "position":
        match_by(lambda each: each.title, lambda *_: True)
    # Several shared ids and no shared title mean another project, unless the tool has named this one.
    conflict_count = len({row.id for row in rows} & {origin.id for origin, _ in unmatched.values()})
    is_same_project = bool(matches) or conflict_count < _MIN_CONFLICT_COUNT or file.id_kind == "global"

    def is_retitled(row: Row, origin: TaskOrigin) -> bool:
        if file.id_kind == "position":
            return _are_similar(row.title, origin.title)
        return is_same_project or bool(origin.scope and file.scope)

    exact_matches = set(matches)
    match_by(lambda each: each.id, is_retitled)
    for row, task in matches.items():
        if row not in exact_matches and not row.is_done and task.title != row.title:
            file.add_notice("Retitled in the file, and not changed in the backlog", task.task_id)
    return matches


def _are_similar(title: str, other_title: str) -> bool:
    """Return whether one title is a rewording of the other, or the other with a note appended."""
    return (
        title.startswith(other_title)
        or other_title.startswith(title)
        or difflib.SequenceMatcher(None, title, other_title).ratio() >= _MIN_TITLE_SIMILARITY
    )


def _assign_ids(file: TaskFile, rows: list[Row], imported: list[ImportedTask], backlog: BacklogCache) -> None:
    """Give each of `rows` its own id if that is free. If another plan has taken any, all get a prefix."""
    own_ids = {task.task_id for _, task in imported}
    is_named = file.scope and not file.scope.startswith(UNNAMED_SCOPE_PREFIX)
    scope_hash = compute_short_hash(file.scope.encode(errors="replace"))[:4]
    prefix = make_task_id(file.scope if is_named else f"{file.format} {scope_hash}", "")
    base_ids = {row: _make_base_id(row) for row in rows}
    needs_prefix = any(task_id.startswith(prefix) for task_id in own_ids) or any(
        base_id not in own_ids and backlog.find_task(base_id) for base_id in base_ids.values()
    )
    if needs_prefix and file.id_kind != "global":
        base_ids = {row: prefix + base_id for row, base_id in base_ids.items()}
        backlog.prefetch_tasks(base_ids.values())
    assigned_ids: set[str] = set()
    use_counts: Counter[str] = Counter()
    for row, base_id in base_ids.items():
        for number in itertools.count(use_counts[base_id] + 1):
            row.id, use_counts[base_id] = base_id if number == 1 else f"{base_id}-{number}", number
            if row.id not in assigned_ids and not backlog.find_task(row.id):
                break
        assigned_ids.add(row.id)


def _make_base_id(row: Row) -> str:
    return re.sub(r"[^A-Za-z0-9._:-]+", "-", row.id)[:70] or make_task_id(row.title, "").rstrip("-")
