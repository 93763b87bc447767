"""The registry of every operation that a node serves, over MCP or its local socket."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import msgspec

from covey.errors import CoveyError
from covey.node.node import Node
from covey.operations import delivery as delivery_operations
from covey.operations import supervision, table
from covey.operations.arguments import parse_call
from covey.operations.base import Operation
from covey.operations.table import OPERATIONS
from covey.operations.usage import RecordUsage
from covey.protocol.crdt.task import make_task_id
from covey.tools import (
    delivery,
    events,
    files,
    health,
    instructions,
    leases,
    messages,
    permissions,
    planning,
    state,
    team,
)
from covey.tools.call_context import AnyOperation, Caller, Handler, Reply
from covey.tools.command_hints import get_command_hint
from covey.tools.task_router import TaskRouter
from covey.tools.work_actions import WorkActions


def _build_tool_handlers(router: TaskRouter, actions: WorkActions) -> dict[AnyOperation, Handler]:
    return {
        table.AnnounceSelf: functools.partial(team.announce_self, router),
        table.ListAgents: team.list_agents,
        table.PushContext: state.push_context,
        table.PullContext: state.pull_context,
        table.DeleteContext: state.delete_context,
        table.SetAdd: state.set_add,
        table.SetRemove: state.set_remove,
        table.OverrideContext: state.override_context,
        table.CheckConflicts: state.check_conflicts,
        table.CreateTask: planning.create_task,
        table.UpdateTask: actions.update_task,
        table.NextTask: router.next_task,
        table.CompleteTask: functools.partial(instructions.complete_task, router),
        table.FailTask: actions.fail_task,
        table.ListTasks: router.list_tasks,
        table.ClaimTask: leases.claim_task,
        table.ReleaseTask: router.release_task,
        table.ListClaims: leases.list_claims,
        table.ReserveFiles: files.reserve_files,
        table.ReleaseFiles: files.release_files,
        table.SendPeerMessage: messages.send_peer_message,
        table.AskPeer: messages.ask_peer,
        table.ReplyToPeer: messages.reply_to_peer,
        table.AwaitPeerEvent: events.await_peer_event,
        table.RecentPeerEvents: events.recent_peer_events,
        table.OutboxStatus: messages.outbox_status,
        table.SyncHealth: health.sync_health,
        table.ReadContextHistory: health.read_context_history,
    }


_PROGRAM_HANDLERS: dict[AnyOperation, Handler] = {
    delivery_operations.GetWorkContext: delivery.get_work_context,
    delivery_operations.RecordAttempt: delivery.record_attempt,
    delivery_operations.ListMergeCandidates: delivery.list_merge_candidates,
    delivery_operations.ListMergedTasks: delivery.list_merged_tasks,
    delivery_operations.FetchCommits: delivery.fetch_commits,
    delivery_operations.RecordMerges: delivery.record_merges,
}


def _build_supervision_handlers(router: TaskRouter) -> dict[AnyOperation, Handler]:
    return {
        delivery_operations.SuspendTask: router.suspend_task,
        supervision.SyncInstructions: functools.partial(instructions.sync_instructions, router),
        supervision.RequestPermission: functools.partial(permissions.request_permission, router),
    }


class _ToolEntry(msgspec.Struct, frozen=True):
    operation: AnyOperation
    handler: Handler
    is_listed: bool = True
    """If false, only programs can call it, and MCP clients are not offered it."""


class _AdminEntry(msgspec.Struct, frozen=True):
    operation: AnyOperation
    handler: Callable[[Any], Awaitable[object]]


class _DisabledEntry(msgspec.Struct, frozen=True):
    reason: str


class OperationRegistry:
    """Maps each operation's name to its handler, and runs calls: parse, handle, then wait for the commit.

    A tool runs as a seat. An optional tool is registered only while its feature runs, so that other users
    pay no tokens for it. An admin operation, which commands and hooks send, runs without a seat.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.task_router = TaskRouter(node)
        self.change_listeners: list[Callable[[], None]] = []
        """Called when `list_optional_tools` changes."""
        self._entries: dict[str, _ToolEntry | _AdminEntry | _DisabledEntry] = {}
        actions = WorkActions(self.task_router)
        for is_listed, handlers in (
            (True, _build_tool_handlers(self.task_router, actions)),
            (False, actions.program_handlers),
            (False, _PROGRAM_HANDLERS),
            (False, _build_supervision_handlers(self.task_router)),
            (False, {RecordUsage: self.task_router.record_usage}),
        ):
            for operation, handler in handlers.items():
                self._entries[operation.get_name()] = _ToolEntry(operation, handler, is_listed)

    def register_handler[Call: Operation[Any]](
        self, operation: type[Call], handler: Callable[[Call], Awaitable[object]]
    ) -> None:
        """Register the admin operation `operation`. Raise ValueError if its name is taken."""
        if operation.get_name() in self._entries:
            raise ValueError(f"An operation named {operation.get_name()!r} is already registered")
        self._entries[operation.get_name()] = _AdminEntry(operation, handler)

    def register_tools(self, handlers: Mapping[AnyOperation, Handler]) -> None:
        """Offer the optional tools in `handlers`."""
        self._replace_entries(
            {operation.get_name(): _ToolEntry(operation, handler) for operation, handler in handlers.items()}
        )

    def unregister_tools(self, operations: Iterable[AnyOperation], reason: str) -> None:
        """Withdraw the optional tools `operations`, if they are offered. Calls then fail with `reason`."""
        self._replace_entries({operation.get_name(): _DisabledEntry(reason) for operation in operations})

    def list_optional_tools(self) -> list[AnyOperation]:
        return [
            entry.operation
            for name, entry in self._entries.items()
            if isinstance(entry, _ToolEntry) and entry.is_listed and name not in OPERATIONS
        ]

    def is_admin_operation(self, name: str) -> bool:
        return isinstance(self._entries.get(name), _AdminEntry)

    async def call_admin_operation(self, name: str, arguments: Mapping[str, Any]) -> object:
        """Run the admin operation `name` with `arguments`, and return its result after the commit."""
        entry = self._entries.get(name)
        if not isinstance(entry, _AdminEntry):
            raise self._make_unknown_tool_error(name)
        try:
            call = msgspec.convert(arguments, entry.operation)
        except msgspec.ValidationError as error:
            raise CoveyError(f"Invalid arguments for {name}: {error}.", code="invalid_argument") from None
        result = await self._run_or_roll_back(entry.handler(call))
        await self.node.store.wait_for_commit()
        return result

    async def call_tool(
        self, caller: Caller, name: str, arguments: Mapping[str, Any], *, is_program: bool = False
    ) -> Reply:
        """Run the tool `name` with `arguments` for `caller`, and wait for its writes to commit.

        With `is_program`, the operations that MCP clients are not offered can be called too.
        """
        node, entry = self.node, self._entries.get(name)
        if isinstance(entry, _DisabledEntry):
            raise CoveyError(entry.reason, code="tool_unavailable", details={"tool": name})
        if not isinstance(entry, _ToolEntry) or not (entry.is_listed or is_program):
            raise self._make_unknown_tool_error(name)
        node.agents.seats.record_activity(caller.seat)
        call = parse_call(entry.operation, _redact_arguments(entry.operation, arguments, caller))
        try:
            reply = await self._run_or_roll_back(entry.handler(node, caller, call))
        except CoveyError as error:
            error.hint = get_command_hint(error) if caller.is_command else error.hint
            raise
        caller.unacknowledged_seqs.update(reply.message_seqs)
        try:
            await node.store.wait_for_commit()
        except BaseException:
            caller.unacknowledged_seqs.difference_update(reply.message_seqs)
            raise
        return reply

    def _replace_entries(self, entries: Mapping[str, _ToolEntry | _DisabledEntry]) -> None:
        previous_tools = self.list_optional_tools()
        self._entries.update(entries)
        if self.list_optional_tools() != previous_tools:
            for listener in self.change_listeners:
                listener()

    def _make_unknown_tool_error(self, name: str) -> CoveyError:
        names = [*OPERATIONS, *(operation.get_name() for operation in self.list_optional_tools())]
        return CoveyError(
            f'No tool is called "{name[:64]}".',
            code="unknown_tool",
            hint=f"There are: {', '.join(names)}.",
            details={"tool": name[:64]},
        )

    async def _run_or_roll_back[Outcome](self, awaitable: Awaitable[Outcome]) -> Outcome:
        try:
            return await awaitable
        except CoveyError:
            # The error message may refer to a write, such as a late result.
            await self.node.store.wait_for_commit()
            raise
        except Exception as exception:
            raise self.node.store.roll_back(exception) from exception


def _redact_arguments(
    operation: AnyOperation, arguments: Mapping[str, Any], caller: Caller
) -> Mapping[str, Any]:
    """Redact before parsing, so that length limits apply to the text that is stored."""
    names = operation.redacted_fields + (() if caller.is_user else operation.agent_redacted_fields)
    try:
        redacted = {
            name: caller.redactor.redact_json(value) if name in names else value
            for name, value in arguments.items()
        }
    except RecursionError:
        message = f"An argument of {operation.get_name()} is nested too deeply."
        raise CoveyError(message, code="invalid_argument") from None
    title, task_id = arguments.get("title"), arguments.get("task_id")
    if operation is table.CreateTask and isinstance(title, str) and title != redacted["title"]:
        # An id that the client generated quotes the title.
        prefix = make_task_id(title, "")
        if isinstance(task_id, str) and task_id.startswith(prefix):
            redacted["task_id"] = make_task_id(redacted["title"], task_id.removeprefix(prefix))
    return redacted
