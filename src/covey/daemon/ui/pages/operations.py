"""Lets a form post straight to an operation, so that no rule is written twice."""

from typing import Any

from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.pages.attention import require_attention_item
from covey.daemon.ui.routing import register_action
from covey.errors import CoveyError
from covey.operations import delivery, supervision, table, work

_OPERATIONS = (
    table.CreateTask,
    table.UpdateTask,
    table.FailTask,
    table.SendPeerMessage,
    delivery.AnswerTask,
    delivery.RetryTask,
    supervision.DecidePermission,
    work.DecideRun,
    work.DismissFailure,
)
_OPERATION_NAMES = {operation.get_name() for operation in _OPERATIONS}


@register_action("/operations/{name}")
async def call_operation(context: PageContext) -> object:
    """The form's fields are the arguments, except for two optional ones.

    `directory` is the working directory. With `attention_key`, that item must still need the user.
    """
    if (name := context.params["name"]) not in _OPERATION_NAMES:
        raise CoveyError(f"A page cannot call {name[:64]!r}.", code="not_found")
    arguments = await context.parse_body(dict[str, Any])
    if key := arguments.pop("attention_key", ""):
        await require_attention_item(context, str(arguments.get("task_id")), key)
    return await context.call_by_name(name, arguments, str(arguments.pop("directory", "")))
