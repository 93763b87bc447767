"""Operations that a client's hooks send to the node. They are never offered to agents."""

from typing import Literal

import msgspec
from msgspec import field

from covey.operations.base import Operation


class HookOrigin(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies the client session that a hook runs for."""

    session: str = ""
    subagent: str = ""
    editor: str = ""
    """Part of an editor's name as an MCP client. Editors start servers and hooks from different processes."""
    has_threads: bool = False
    """One process of this client may run many sessions."""


class HookResponse(msgspec.Struct, omit_defaults=True):
    """The node's response to a hook."""

    text: str = ""
    """The text to add to the model's context."""
    mail: list[int] = []
    """The messages included in `text`. They stay unread until the hook confirms delivery to the client."""


class CollectMessages(Operation[HookResponse], kw_only=True):
    """Return unread messages when the user sends a prompt, a tool has run, or the model is about to stop."""

    operation_name = "collect_mail"

    origin: HookOrigin
    hook_event: Literal["prompt", "tool", "stop", "silent"] = field(name="moment")
    """`silent` is only a heartbeat: the client would discard this hook's output."""
    subagents: int = 0
    """1 as a subagent starts, and -1 as it ends."""
    is_question: bool = False
    """At `stop`: the model's last message ends with a question."""


class ReportWait(Operation[HookResponse], kw_only=True):
    """Record that a session has stopped for its user."""

    operation_name = "report_wait"

    origin: HookOrigin
    state: Literal["permission", "question", "idle"]
    tool: str = ""
    detail: str = ""
    """The command, path or question, redacted."""
    is_command: bool = False


class AwaitWake(Operation[HookResponse], kw_only=True):
    """Wait until an idle session should be woken. Empty text means that this hook is no longer needed."""

    operation_name = "await_wake"

    origin: HookOrigin


class CheckEdit(Operation[HookResponse], kw_only=True):
    """Return why the absolute `paths` must not be edited. Empty text means that the edit is allowed."""

    operation_name = "check_edit"

    origin: HookOrigin
    paths: list[str]
