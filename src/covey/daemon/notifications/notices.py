"""Derives the current notices from the node's listings."""

from typing import Any

import msgspec

from covey.config.redaction import Redactor
from covey.notifications.message import Notice
from covey.operations.base import Operation
from covey.operations.notifications import PoolEventKind, ReportPoolEvent
from covey.operations.work import AttentionKind, ListAttention, ListWork
from covey.tools.registry import OperationRegistry

_PAGE_SIZE = 1000
_MAX_RUN_AGE_MS = 86_400_000
"""A new target is not told of runs that ended before this."""
_ATTENTION_HEADLINES: dict[AttentionKind, str] = {
    "permission": "Permission requested",
    "question": "Question",
    "plan": "Plan to confirm",
    "acceptance": "Answer to accept",
    "approval": "Change to approve",
    "budget": "Budget reached",
    "merge_failure": "Merge failed",
    "failure": "Failed",
    "stuck": "Blocked",
}
_POOL_HEADLINES: dict[PoolEventKind, str] = {
    "finished": "Pool finished",
    "budget": "Pool reached its budget",
    "failed": "Pool failed",
}


async def collect_notices(operations: OperationRegistry, redactor: Redactor) -> list[Notice]:
    """Return a notice for each item that needs a user, and for each run that has recently finished."""
    notices = []
    for page in await _list_pages(operations, ListAttention(limit=_PAGE_SIZE)):
        for item in page.items:
            title = redactor.redact_text(item.title)
            # A task's id is derived from its title, so it would reveal a part of the same secret.
            command = item.command if title == item.title else ""
            notices.append(Notice(item.key, _ATTENTION_HEADLINES[item.kind], title, command))
    if operations.task_router.runs:
        for page in await _list_pages(operations, ListWork(kinds=["run"], states=["done"], limit=_PAGE_SIZE)):
            notices += [
                Notice(f"done:{run.task_id}", "Goal finished", redactor.redact_text(run.title), run.name)
                for run in page.items
                if page.now - run.finished_at < _MAX_RUN_AGE_MS
            ]
    return notices


def build_pool_notice(event: ReportPoolEvent, redactor: Redactor) -> Notice:
    subject = redactor.redact_text(f"{event.pool_name}: {event.summary}")
    return Notice(f"pool:{event.event_id}", _POOL_HEADLINES[event.kind], subject)


async def _list_pages(operations: OperationRegistry, operation: Operation[Any]) -> list[Any]:
    pages: list[Any] = []
    while not pages or pages[-1].cursor:
        arguments = msgspec.to_builtins(operation) | {"cursor": pages[-1].cursor if pages else None}
        pages.append(await operations.call_admin_operation(operation.get_name(), arguments))
    return pages
