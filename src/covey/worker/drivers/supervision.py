"""How a running turn receives a person's instructions, and asks for permissions."""

from typing import Protocol

import msgspec


class Instruction(msgspec.Struct, frozen=True):
    """`text` is ready to be sent to the agent. `instruction_id` is opaque to a driver."""

    instruction_id: str
    text: str


class PermissionRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A tool call that the agent will not make unasked."""

    title: str
    kind: str
    """An ACP tool kind, such as "edit" or "execute"."""
    command: str = ""
    """The whole shell command of an "execute" call."""
    paths: tuple[str, ...] = ()
    mcp_server: str = ""
    """The server whose tool is called, if the call is to an MCP tool."""


class Supervisor(Protocol):
    """A driver calls these only from the thread that called `run_turn`."""

    def poll_instructions(self) -> list[Instruction]:
        """Return the instructions that have not been marked as delivered. It does not wait for any.

        Call it only if the agent takes instructions during a turn, since senders are then told so.
        """
        ...

    def fetch_instructions(self) -> list[Instruction]:
        """Like `poll_instructions`, but never cached, and with no effect on what senders are told."""
        ...

    def mark_delivered(self, instruction: Instruction) -> None:
        """Record that the agent took `instruction` during the turn. The rest go into the next prompt."""
        ...

    def request_permission(self, request: PermissionRequest) -> bool | None:
        """Wait for a decision. None means that nobody decided, so the turn must end as `needs_input`."""
        ...
