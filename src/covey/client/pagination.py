"""Fetches the listings that can grow without bound one page at a time."""

from collections.abc import Callable, Iterator
from typing import Any, cast

from msgspec.structs import replace

from covey.client.rpc import RpcReply
from covey.operations.base import Operation
from covey.operations.results import Context, Result, Tasks
from covey.operations.table import ListTasks, PullContext

LIST_PAGE_BYTES = 128 * 1024


def is_paginated(operation: Operation[Any]) -> bool:
    """Return whether `operation` lists keys or tasks. The cursor of a single one selects part of its text."""
    match operation:
        case PullContext():
            return not operation.key
        case ListTasks():
            return not operation.task_id
    return False


def iter_pages[Outcome](
    send_request: Callable[[Operation[Outcome]], RpcReply[Outcome]], operation: Operation[Outcome]
) -> Iterator[RpcReply[Outcome]]:
    """Yield the replies to `operation`, following each one's cursor if it is paginated."""
    seen_task_ids: set[str] = set()
    while True:
        reply = send_request(operation)
        if isinstance(page := reply.result, Tasks):
            # A task whose status or priority changed between two pages can be on both.
            page.tasks = [task for task in page.tasks if task.task_id not in seen_task_ids]
            seen_task_ids.update(task.task_id for task in page.tasks)
        yield reply
        if not (is_paginated(operation) and (cursor := cast(Result, page).cursor)):
            return
        operation = replace(operation, cursor=cursor)


def merge_pages[Outcome](replies: Iterator[RpcReply[Outcome]]) -> Outcome:
    """Return one result with the keys or tasks of all `replies`."""
    result = next(replies).result
    for reply in replies:
        match result, reply.result:
            case Context() as merged, Context() as page:
                merged.values |= page.values
                merged.cursor = None
            case Tasks() as merged_tasks, Tasks() as task_page:
                merged_tasks.tasks += task_page.tasks
                merged_tasks.counts["shown"] += len(task_page.tasks)
                merged_tasks.cursor = None
    return result
