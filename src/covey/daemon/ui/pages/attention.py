"""Needs you: everything that waits for the user, each with the forms that resolve it."""

from msgspec import Struct

from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.projects import require_directory
from covey.daemon.ui.routing import Page, register_action, register_page, use_template
from covey.errors import CoveyError
from covey.operations.work import AttentionItem, ListAttention, ListWork

_PAGE_SIZE = 30


class _ApprovalForm(Struct):
    task_id: str
    attention_key: str
    deny: bool


@register_page("/")
async def show_attention(context: PageContext) -> Page:
    attention = await context.call(ListAttention(limit=_PAGE_SIZE, cursor=context.params.get("cursor")))
    work = await context.call(ListWork(limit=0))
    return use_template(
        "attention",
        attention=attention,
        counts=work.counts,
        project_names={project.key: project.name for project in work.projects if project.key},
        is_first_page="cursor" not in context.params,
    )


@register_action("/approvals")
async def decide_commit(context: PageContext) -> None:
    form = await context.parse_body(_ApprovalForm)
    item = await require_attention_item(context, form.task_id, form.attention_key)
    directory = await require_directory(context, item.project)
    await context.run_command(directory, "task", "approve", *["--deny"] * form.deny, "--", form.task_id)


async def require_attention_item(context: PageContext, task_id: str, key: str) -> AttentionItem:
    """Return the item `key`. A decision on one request must not apply to the request that followed it."""
    for item in (await context.call(ListAttention(task_id=task_id))).items:
        if item.key == key:
            return item
    raise CoveyError(
        "That was resolved, or has changed, since the page showed it.",
        code="attention_changed",
        hint="Nothing was done.",
    )
