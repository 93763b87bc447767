"""Lists and reads the backlog's tasks."""

import re
from collections.abc import Iterator

from msgspec import UNSET

from covey.git.checkout import ProjectId, matches_project
from covey.node.node import Node
from covey.node.tasks.backlog import get_sort_key
from covey.node.tasks.models import Task
from covey.operations import table
from covey.operations.results import Tasks, TaskView
from covey.protocol.ops import TaskStatus
from covey.tools.call_context import UNLIMITED_BYTES, UNTRUSTED_TEXT_NOTICE, Caller, Reply
from covey.tools.pagination import fill_page, make_cursor_error, paginate_text, parse_offset
from covey.tools.task_views import build_full_view, build_summary_view
from covey.tools.tasks import build_requester

_STATUSES: tuple[TaskStatus, ...] = ("open", "done", "failed", "cancelled")
_LIST_CURSOR = re.compile(r"(open|done|failed|cancelled):([0-9]):(.+)")
_INSTRUCTIONS_CURSOR = "instructions:"
_RESULT_CURSOR = re.compile(r"(result|late([0-9]{1,4})):([0-9]{1,9})")


async def get_task(node: Node, caller: Caller, task_id: str, cursor: str | None) -> Reply:
    node.process_expired_leases()
    requester = await build_requester(node, caller)
    task = node.tasks.backlog.require_task(task_id)
    if cursor:
        return _get_result_page(node, caller, task, cursor)
    node.tasks.queue.requeue_expired()
    view = await build_full_view(node, caller, task, requester)
    # A worker polls the task for its lease, which does not show it to the agent.
    if not caller.is_worker or caller.is_command or caller.page_bytes != UNLIMITED_BYTES:
        node.tasks.lease_manager.record_revision(task.id, caller.seat, task.revision)
    return Reply(Tasks(tasks=[view], note_on_content=UNTRUSTED_TEXT_NOTICE))


async def list_tasks(node: Node, caller: Caller, call: table.ListTasks) -> Tasks:
    node.process_expired_leases()
    requester = await build_requester(node, caller)
    tasks = _iter_tasks(node, caller, call)
    if call.titles is not None:
        titles = set(call.titles)
        tasks = (task for task in tasks if task.title in titles)
    views = (build_summary_view(node, caller, task, requester.project) for task in tasks)
    if call.task_ids is not None or call.imported_from:
        page, next_view = _resolve_tasks(node, caller, call, requester.project), None
    else:
        page, next_view = fill_page(views, caller.list_page_bytes)
    counts: dict[str, int] = {status: node.tasks.backlog.count_tasks(status) for status in _STATUSES}
    result = Tasks(tasks=page, counts=counts | {"shown": len(page)}, note_on_content=UNTRUSTED_TEXT_NOTICE)
    if next_view:
        result.cursor = (
            f"{next_view.status}:{node.tasks.backlog.recent[next_view.task_id].priority}:{next_view.task_id}"
        )
    return result


def _resolve_tasks(node: Node, caller: Caller, call: table.ListTasks, project: ProjectId) -> list[TaskView]:
    """Return the tasks, of any age, that `call` names by id or by the format they were imported from."""
    task_ids = list(call.task_ids or ())
    if call.imported_from:
        task_ids += node.tasks.backlog.iter_imported_ids(call.imported_from)
    views = []
    for task in filter(None, map(node.tasks.backlog.get_task, dict.fromkeys(task_ids))):
        views.append(view := build_summary_view(node, caller, task))
        view.deps, view.origin = list(task.deps), task.spec.origin
        view.elsewhere = not matches_project(task.spec.project, project)
    return views


def format_empty_listing(call: table.ListTasks, result: Tasks) -> str:
    status_text = "" if call.status == "all" else f"{call.status} "
    counts_text = ", ".join(f"{result.counts[status]:,} {status}" for status in _STATUSES)
    return f"No {status_text}{'tasks of yours' if call.mine else 'tasks'}. In all: {counts_text}."


def get_own_open_tasks(node: Node, caller: Caller) -> list[Task]:
    """Return the open tasks that `caller` holds, or that are assigned to it and not leased."""
    tasks = filter(
        None,
        map(node.tasks.backlog.recent.get, node.tasks.backlog.assigned | node.tasks.leases.unreleased.keys()),
    )
    return sorted(
        (task for task in tasks if task.status == "open" and is_own_task(node, caller, task)),
        key=get_sort_key,
    )


def is_own_task(node: Node, caller: Caller, task: Task) -> bool:
    if task.status != "open":
        return task.completer == caller.actor
    lease = node.tasks.leases.get_active(task.id)
    return lease.holder == caller.actor if lease else task.is_assigned_to(caller.actor)


def _iter_tasks(node: Node, caller: Caller, call: table.ListTasks) -> Iterator[Task]:
    cursor_match = _LIST_CURSOR.fullmatch(call.cursor or "open:9:-")
    if cursor_match is None:
        raise make_cursor_error(call.cursor or "")
    first_index = next(index for index, status in enumerate(_STATUSES) if status == cursor_match[1])
    for status in (status for status in _STATUSES[first_index:] if call.status in (status, "all")):
        start = (-int(cursor_match[2]), cursor_match[3]) if status == cursor_match[1] else (-9, "")
        if call.mine and status == "open":
            yield from (task for task in get_own_open_tasks(node, caller) if get_sort_key(task) >= start)
        else:
            tasks = (
                node.tasks.backlog.recent[name]
                for _, name in node.tasks.backlog.by_status[status].irange(start)
            )
            yield from (task for task in tasks if not call.mine or is_own_task(node, caller, task))


def _get_result_page(node: Node, caller: Caller, task: Task, cursor: str) -> Reply:
    if cursor.startswith(_INSTRUCTIONS_CURSOR):
        text = "\n\n".join(instruction.text for instruction in task.instructions)
        start = parse_offset(cursor.removeprefix(_INSTRUCTIONS_CURSOR))
        return paginate_text(text, start, caller.page_bytes, lambda offset: f"{_INSTRUCTIONS_CURSOR}{offset}")
    cursor_match = _RESULT_CURSOR.fullmatch(cursor)
    if cursor_match is None or (cursor_match[2] and int(cursor_match[2]) >= len(task.late_results)):
        raise make_cursor_error(cursor)
    stored = task.late_results[int(cursor_match[2])].result if cursor_match[2] else task.result
    text = "" if stored is UNSET else node.tasks.results.load_text(stored)
    return paginate_text(
        text, int(cursor_match[3]), caller.page_bytes, lambda offset: f"{cursor_match[1]}:{offset}"
    )
