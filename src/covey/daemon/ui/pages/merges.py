"""The merge queue of each repository."""

from typing import Literal

from msgspec import Struct

from covey.daemon.ui.merge_jobs import MERGE_OPTIONS, MergeJob
from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.projects import require_directory
from covey.daemon.ui.routing import Page, register_action, register_page, use_template
from covey.operations.table import USER_SEAT
from covey.operations.work import AttentionItem, ListAttention, ListWork, ProjectSummary, WorkItem

_MAX_QUEUED_ROWS, _MAX_MERGED_ROWS, _MAX_HELD_ROWS, _MAX_DONE_ROWS = 50, 8, 10, 100


class ProjectQueue(Struct):
    project: ProjectSummary
    target: str
    """Empty unless `covey init` has run in a clone on this machine."""
    queued: list[WorkItem]
    held: list[AttentionItem]
    merged: list[WorkItem]
    job: MergeJob | None


class _MergeForm(Struct):
    project: str
    task_id: str = ""
    method: Literal["merge", "squash", "pull_request"] = "merge"


@register_page("/merges")
async def show_merge_queue(context: PageContext) -> Page:
    attention = (await context.call(ListAttention(limit=1000))).items
    held = [item for item in attention if item.kind in ("approval", "merge_failure")]
    targets = {str(clone.checkout.root): clone.target for clone in context.node.tasks.commits.clones.values()}
    queues = []
    for project in (await context.call(ListWork(limit=0))).projects:
        key = project.key
        queued = await context.call(ListWork(project=key, states=["unmerged"], limit=_MAX_QUEUED_ROWS))
        done = await context.call(ListWork(project=key, states=["done"], limit=_MAX_DONE_ROWS))
        merged = sorted((item for item in done.items if item.merged_at), key=lambda item: -item.merged_at)
        queue = ProjectQueue(
            project,
            targets.get(project.directory, ""),
            queued.items[::-1],
            [item for item in held if item.project == key][:_MAX_HELD_ROWS],
            merged[:_MAX_MERGED_ROWS],
            context.merge_jobs.latest.get(project.directory),
        )
        if queue.queued or queue.held or queue.merged or queue.job:
            queues.append(queue)
    return use_template("merges", queues=queues, user_seat=USER_SEAT)


@register_action("/merges")
async def start_merge(context: PageContext) -> None:
    form = await context.parse_body(_MergeForm)
    directory = await require_directory(context, form.project)
    context.merge_jobs.start_job(
        context, directory, [form.task_id] * bool(form.task_id), MERGE_OPTIONS[form.method]
    )
