"""Keeps the line comments that have not been sent. A browser's storage does not outlive the node process."""

import contextlib

import msgspec

from covey.config.config_file import replace_file
from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.routing import register_action

DRAFTS_FILE = "review-drafts.json"
_MAX_DRAFT_COUNT = 50


class _DraftForm(msgspec.Struct):
    task_id: str
    comments: str | None = None
    """The JSON that `comments.js` wrote, or None to change nothing."""


@register_action("/drafts")
async def exchange_draft(context: PageContext) -> dict[str, str]:
    form = await context.parse_body(_DraftForm)
    if form.comments is not None:
        save_draft(context, form.task_id, form.comments)
    return {"comments": read_draft(context, form.task_id)}


def read_draft(context: PageContext, task_id: str) -> str:
    return _read_drafts(context).get(task_id, "[]")


def save_draft(context: PageContext, task_id: str, comments: str) -> None:
    drafts = _read_drafts(context)
    if drafts.pop(task_id, "[]") == comments:
        return
    if comments != "[]":
        drafts[task_id] = comments
    content = msgspec.json.encode(dict(list(drafts.items())[-_MAX_DRAFT_COUNT:]))
    # This runs for each keystroke, so it does not wait for an fsync.
    replace_file(context.state_directory.get_path(DRAFTS_FILE), content, durable=False)


def _read_drafts(context: PageContext) -> dict[str, str]:
    path = context.state_directory.get_path(DRAFTS_FILE)
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), open(path, "rb") as file:
        return msgspec.json.decode(file.read(), type=dict[str, str])
    return {}
