"""A task's pages: its activity and its changes."""

from typing import Any

from msgspec import UNSET, Struct

from covey.daemon.ui.attempts import summarize_attempts
from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.pages.drafts import read_draft, save_draft
from covey.daemon.ui.routing import Page, register_action, register_page, use_template
from covey.daemon.ui.task_details import TaskDetails, load_details
from covey.daemon.ui.templating import get_task_slug
from covey.operations.delivery import InstructTask
from covey.operations.usage import ListAttempts
from covey.operations.work import ListAttention, ListWork, WorkItem
from covey.protocol.usage import sum_usage
from covey.worker.transcript.store import TranscriptStore

_MAX_LISTED_ATTEMPTS = _MAX_RELATED_TASKS = 30


class _Delivery(Struct):
    """`slug` is that of the task that received the instruction."""

    slug: str
    message: str


@register_page("/tasks/{task_id}")
async def show_activity(context: PageContext) -> Page:
    details = await load_details(context)
    task, values = details.task, await _load_shared_values(context, details)
    views, store = values["attempt_views"][-_MAX_LISTED_ATTEMPTS:], TranscriptStore(context.state_directory)
    attempts = summarize_attempts(store, views, details)
    selected = [each for each in attempts if str(each.view.number) == context.params.get("attempt")]
    return use_template(
        "task_activity",
        **values,
        attempts=attempts,
        selected=(selected or attempts)[-1] if attempts else None,
        has_result=task.result not in (UNSET, None, ""),
        related=await _list_related_work(context, details),
    )


@register_page("/tasks/{task_id}/changes")
async def show_changes(context: PageContext) -> Page:
    details = await load_details(context)
    values = await _load_shared_values(context, details)
    return use_template("task_changes", **values, draft=read_draft(context, details.task.task_id))


@register_action("/instructions")
async def send_instruction(context: PageContext) -> _Delivery:
    instruction = await context.parse_body(InstructTask)
    reply = await context.send_request(instruction)
    if instruction.comments:
        save_draft(context, instruction.task_id, "[]")
    return _Delivery(get_task_slug(reply.result.task.task_id), reply.text)


async def _load_shared_values(context: PageContext, details: TaskDetails) -> dict[str, Any]:
    task_id = details.task.task_id
    attempts = (await context.call(ListAttempts(task_id=task_id))).attempts
    proxy = context.node.tasks.permissions.find_open_proxy(task_id)
    usage = sum_usage(each.usage for each in attempts) if attempts else None
    return {
        "details": details,
        "task": details.task,
        "item": details.item,
        "attempt_views": attempts,
        "usage": details.item.usage or details.task.usage or usage,
        "attention": (await context.call(ListAttention(task_id=proxy.id if proxy else task_id))).items,
        "merge_job": max(
            (job for job in context.merge_jobs.latest.values() if task_id in job.task_ids),
            key=lambda job: job.started_at,
            default=None,
        ),
    }


async def _list_related_work(context: PageContext, details: TaskDetails) -> dict[str, list[WorkItem | str]]:
    """Return the related work by heading. Work that is not listed, as an old task is not, has only its id."""
    task, item = details.task, details.item
    dependents = context.node.tasks.backlog.list_dependents(task.task_id, _MAX_RELATED_TASKS)
    groups = {
        "Run": [item.run_id],
        "Continues": [task.replaces.task_id if task.replaces else task.fixes],
        "Continued by": [*task.replaced_by, task.fixed_by],
        "After": [each for each in task.deps if each != task.fixes],
        "Blocks": [each.id for each in dependents if each.id != task.fixed_by],
    }
    groups = {heading: list(filter(None, ids))[:_MAX_RELATED_TASKS] for heading, ids in groups.items()}
    task_ids = [task.task_id, *(task_id for ids in groups.values() for task_id in ids)]
    items = {
        each.task_id: each for each in (await context.call(ListWork(task_ids=task_ids, limit=300))).items
    }
    groups["Steps"] = [each.task_id for each in items.values() if each.run_id == task.task_id]
    return {heading: [items.get(each, each) for each in ids] for heading, ids in groups.items() if ids}
