"""Validates a whole task file against the backlog, so that it is added completely or not at all."""

import graphlib
import heapq

import msgspec

from covey.client.session import Session
from covey.errors import CoveyError
from covey.operations.results import TaskView
from covey.operations.table import CreateTask, UpdateTask
from covey.protocol.crdt.task import DEFAULT_PRIORITY, sort_unique
from covey.protocol.hlc import HlcTimestamp
from covey.protocol.ops import TaskEntry
from covey.protocol.validation import (
    MAX_DETAIL_LENGTH,
    TASK_ID_PATTERN,
    validate_deps,
    validate_length,
    validate_task,
    validate_task_id,
)
from covey.taskfile.backlog_cache import BacklogCache
from covey.taskfile.graph import DependencyGraph, normalize_rows
from covey.taskfile.models import Row, TaskFile, format_names
from covey.taskfile.plain_matching import DependencyResolver, match_plain_row
from covey.taskfile.tool_matching import match_tool_rows, select_imported_tasks

MAX_OPEN_TASKS = 20_000


class ImportPlan(msgspec.Struct):
    """The changes that an import makes, and counts of the rows that it skips."""

    additions: list[CreateTask]
    """In the file's order, except that each comes after those it depends on."""
    updates: list[UpdateTask]
    """The open tasks of earlier imports that must wait for an addition."""
    existing_count: int
    finished_count: int
    marked_done_count: int
    warnings: list[str]

    def build_previews(self) -> list[TaskView]:
        return [
            TaskView(
                task_id=addition.task_id or "",
                title=addition.title,
                detail=addition.detail or "",
                status="open",
                priority=DEFAULT_PRIORITY if addition.priority is None else addition.priority,
                needs=addition.needs or [],
                deps=addition.deps or [],
                files=addition.files or [],
                assignee=addition.assignee,
                paused=addition.paused,
            )
            for addition in self.additions
        ]


def plan_import(session: Session, file: TaskFile, defaults: CreateTask, *, again: bool = False) -> ImportPlan:
    """Match the rows of `file` to the backlog, and return the changes to make.

    `defaults` applies to every task. With `again`, a row without an id is added even if its task has
    finished. Raise one CoveyError that lists every invalid row.
    """
    if file.id_kind:
        normalize_rows(file)
    open_rows = [row for row in file.rows if not row.is_done]
    _check_task_limit(len(open_rows))
    backlog = BacklogCache(session, [] if file.id_kind else open_rows)
    resolver = DependencyResolver(file, backlog)
    if file.id_kind:
        matches, deps = _match_tool_file(file, backlog)
    else:
        matches = {
            row: task for row in open_rows if (task := match_plain_row(row, file, backlog, again=again))
        }
        deps = {row: resolver.resolve_dependencies(row) for row in open_rows if row not in matches}
    new_rows = [row for row in open_rows if row not in matches]
    _check_task_limit(len(new_rows) + backlog.open_count)
    for row in new_rows:
        deps[row] += filter(None, (resolver.resolve_in_backlog(name, row) for name in defaults.deps or ()))
    additions = {row: _build_create_task(row, deps[row], defaults) for row in new_rows}
    updates = _plan_updates(file, matches, deps, {row.id for row in new_rows})
    _validate_additions(session, file, additions)
    sorted_additions = _sort_topologically(file, additions, updates, backlog)
    file.raise_for_errors()
    finished = [task for row, task in matches.items() if task.status != "open" and not row.is_done]
    return ImportPlan(
        additions=sorted_additions,
        updates=updates,
        existing_count=len(open_rows) - len(new_rows) - len(finished),
        finished_count=len(finished),
        marked_done_count=sum(row.is_done and not row.is_left_out for row in file.rows),
        warnings=file.list_warnings() + _list_status_warnings(matches),
    )


def apply_import(session: Session, plan: ImportPlan) -> None:
    added_count = 0
    try:
        # Updates go first, so that after an interruption the next import finds only tasks missing.
        for update in plan.updates:
            session.call(update)
        for addition in plan.additions:
            session.create_task(addition)
            added_count += 1
    except CoveyError as error:
        raise CoveyError(
            f"{error} {added_count:,} of {len(plan.additions):,} tasks were added before that.",
            code="import_interrupted",
            hint="Add the file again for the rest.",
            details={"added_count": added_count},
        ) from None


def _match_tool_file(
    file: TaskFile, backlog: BacklogCache
) -> tuple[dict[Row, TaskView], dict[Row, list[str]]]:
    """Return the task of each row that has one, and the ids of the tasks that each open row waits for."""
    graph = DependencyGraph(file)
    imported = select_imported_tasks(file, backlog)
    matches = match_tool_rows(file, imported, backlog)
    # A position that is not in the file no longer means the task that once had it.
    tasks_by_source_id = {
        origin.id.casefold(): task for origin, task in imported if file.id_kind != "position"
    }
    deps = {row: [target.id for target in targets] for row, targets in graph.edges.items()}
    for row in (row for row in deps if row not in matches):
        for name in graph.external_ids[row]:
            if (task := tasks_by_source_id.get(name.casefold())) is None:
                file.add_notice("Nothing waits for these, which are not in the file or the backlog", name)
            elif task.status == "open":
                deps[row].append(task.task_id)
        if row.is_paused:
            file.add_notice("Paused until `covey task edit ID --resume`", row.id)
        if assignee := row.annotations.get("Assignee"):
            file.add_notice("Assignees are noted in the detail, and not enforced", assignee)
    return matches, deps


def _build_create_task(row: Row, deps: list[str], defaults: CreateTask) -> CreateTask:
    return CreateTask(
        title=row.title,
        detail=row.detail or None,
        task_id=row.id,
        deps=sort_unique(deps) or None,
        needs=sort_unique([*row.needs, *(defaults.needs or ())]) or None,
        priority=defaults.priority if row.priority is None else row.priority,
        files=[*row.files, *(defaults.files or ())] or None,
        assignee=row.assignee or defaults.assignee,
        anywhere=defaults.anywhere,
        max_cost_usd=defaults.max_cost_usd,
        max_tokens=defaults.max_tokens,
        paused=row.is_paused,
        origin=row.origin,
    )


def _plan_updates(
    file: TaskFile, matches: dict[Row, TaskView], deps: dict[Row, list[str]], new_ids: set[str]
) -> list[UpdateTask]:
    updates = []
    for row, task in matches.items():
        if task.status == "open" and (added_ids := new_ids.intersection(deps.get(row, ()))):
            dependency_ids = sort_unique([*task.deps, *added_ids])
            updates.append(UpdateTask(task_id=task.task_id, deps=dependency_ids))
            try:
                validate_deps(dependency_ids)
            except CoveyError as error:
                file.errors.append((row.line, str(error)))
    return updates


def _list_status_warnings(matches: dict[Row, TaskView]) -> list[str]:
    unsuccessful_ids = [
        task.task_id
        for row, task in matches.items()
        if task.status not in ("open", "done") and not (task.replaced_by or row.is_done)
    ]
    stale_ids = [task.task_id for row, task in matches.items() if row.is_done and task.status == "open"]
    warnings = []
    if unsuccessful_ids:
        hint = "Redo one with `covey task retry ID`."
        warnings.append(f"Failed or cancelled, and not added again: {format_names(unsuccessful_ids)}. {hint}")
    if stale_ids:
        warnings.append(f"Finished in the file, but still open in the backlog: {format_names(stale_ids)}.")
    return warnings


def _validate_additions(session: Session, file: TaskFile, additions: dict[Row, CreateTask]) -> None:
    accepted: set[tuple[str, ...]] = {("",)}
    for row, addition in additions.items():
        try:
            if not row.title:
                raise CoveyError("it has no title.")
            validate_task_id(row.id)
            validate_length("detail", row.detail, MAX_DETAIL_LENGTH, 0)
            validate_deps([dep for dep in addition.deps or () if TASK_ID_PATTERN.fullmatch(dep)])
            validate_task(
                TaskEntry(
                    hlc=HlcTimestamp(0, 0, "-"),
                    status="open",
                    attempts=0,
                    title=row.title,
                    priority=DEFAULT_PRIORITY,
                    needs=addition.needs or [],
                    created_by="-",
                    created_at=0,
                )
            )
            paths = addition.files or []
            # The readers of other tools' files return only valid paths, so only their count can be invalid.
            node_checked_fields = (addition.assignee, *(["*"] * len(paths) if file.id_kind else paths))
            if node_checked_fields not in accepted:
                session.call(msgspec.structs.replace(addition, check_only=True))
                accepted.add(node_checked_fields)
        except CoveyError as error:
            file.errors.append((row.line, str(error)))


def _sort_topologically(
    file: TaskFile, additions: dict[Row, CreateTask], updates: list[UpdateTask], backlog: BacklogCache
) -> list[CreateTask]:
    rows = {row.id: row for row in additions}
    graph = {row.id: addition.deps or [] for row, addition in additions.items()}
    graph |= {update.task_id: update.deps or [] for update in updates}
    dependency_ids = [dep for deps in graph.values() for dep in deps]
    # A task in the backlog may depend on one that this file adds.
    for name in dependency_ids:
        if name not in graph and (task := backlog.find_task(name)):
            graph[name] = task.blocked_by
            dependency_ids += graph[name]
    sorter = graphlib.TopologicalSorter(graph)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        chain = " -> ".join(rows[name].title if name in rows else name for name in cycle[:12])
        line = min((rows[name].line for name in cycle if name in rows), default=1)
        file.errors.append((line, f"these wait for each other, so none could start: {chain}."))
        return []
    row_indexes = {name: index for index, name in enumerate(rows)}
    ready: list[tuple[int, str]] = []
    sorted_additions = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (row_indexes.get(name, -1), name))
        sorter.done(name := heapq.heappop(ready)[1])
        if name in rows:
            sorted_additions.append(additions[rows[name]])
    return sorted_additions


def _check_task_limit(task_count: int) -> None:
    if task_count > MAX_OPEN_TASKS:
        raise CoveyError(
            f"That would make {task_count:,} open tasks, and the limit is {MAX_OPEN_TASKS:,}. "
            "No task was added.",
            code="too_many_tasks",
        )
