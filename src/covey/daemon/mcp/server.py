"""The MCP methods for one agent that are the same in every transport and protocol version."""

import asyncio
from collections.abc import Awaitable, Callable

from covey.concurrency.notifier import compute_deadline
from covey.daemon.mcp.jsonrpc import INVALID_PARAMS, RequestId, RpcError
from covey.errors import CoveyError
from covey.operations.mcp import JsonObject, build_tool_list
from covey.protocol.canonical_json import encode_compact, replace_surrogates
from covey.tools.call_context import Caller
from covey.tools.events import get_latest_events
from covey.tools.mail import format_unread_notice
from covey.tools.registry import OperationRegistry

EVENT_URIS = ("covey://events", "p2pa://events")

_NOTIFY_INTERVAL_SECONDS = 0.2

MailCallback = Callable[[RequestId, list[int]], None]
"""Receives a request ID and the mail sequence numbers in its result, and must confirm their delivery."""


class AgentServer:
    """Serves the tools and event resources to one agent, and reports when either changes."""

    def __init__(
        self,
        operations: OperationRegistry,
        get_caller: Callable[[], Caller],
        on_mail: MailCallback,
        on_tools_changed: Callable[[], Awaitable[None]],
        on_resource_updated: Callable[[str], Awaitable[None]],
    ) -> None:
        self._node = operations.node
        self._operations = operations
        self._get_caller = get_caller
        self._on_mail = on_mail
        self._on_tools_changed = on_tools_changed
        self._on_resource_updated = on_resource_updated
        self._watch_task: asyncio.Task[None] | None = None
        self._tools_changed_task: asyncio.Future[None] | None = None
        operations.change_listeners.append(self._report_tools_changed)

    def close(self) -> None:
        self._operations.change_listeners.remove(self._report_tools_changed)
        for task in filter(None, (self._watch_task, self._tools_changed_task)):
            task.cancel()

    def list_tools(self) -> JsonObject:
        return {"tools": build_tool_list(*self._operations.list_optional_tools())}

    def report_optional_tools(self) -> None:
        """Report a change if there are any, since a proxy may be resuming from a node that had none."""
        if self._operations.list_optional_tools():
            self._report_tools_changed()

    async def call_tool(self, request_id: RequestId | None, name: str, arguments: JsonObject) -> JsonObject:
        caller = self._get_caller()
        try:
            reply = await self._operations.call_tool(caller, name, arguments)
        except CoveyError as error:
            text = replace_surrogates(f"{error} {format_unread_notice(self._node, caller)}".rstrip())
            return {"content": [{"type": "text", "text": text}], "isError": True}
        if reply.message_seqs and request_id is not None:
            self._on_mail(request_id, reply.message_seqs)
        text = reply.render_for_model(format_unread_notice(self._node, caller))
        return {"content": [{"type": "text", "text": text}], "isError": False}

    def list_resources(self) -> JsonObject:
        common_fields = {"description": "The latest events and messages.", "mimeType": "application/json"}
        resources = [
            {"uri": uri, "name": name, **common_fields}
            for uri, name in zip(EVENT_URIS, ("events", "peer-events"), strict=True)
        ]
        return {"resources": resources}

    async def read_resource(self, uri: str) -> JsonObject:
        check_resource_uri(uri)
        text = encode_compact(get_latest_events(self._node, self._get_caller(), limit=50)).decode()
        await self._node.store.wait_for_commit()
        return {"contents": [{"uri": uri, "mimeType": "application/json", "text": text}]}

    def start_watching(self) -> None:
        """Call `on_resource_updated` for the events from now on."""
        self._watch_task = self._watch_task or asyncio.create_task(
            self._watch_events(self._node.state.journal.last_seq)
        )

    def _report_tools_changed(self) -> None:
        self._tools_changed_task = asyncio.ensure_future(self._on_tools_changed())

    async def _watch_events(self, last_seq: int) -> None:
        node, seat = self._node, self._get_caller().seat
        while True:
            has_new_events = any(node.state.journal.iter_events(seat, last_seq)) or any(
                node.agents.inbox.iter_after(seat, last_seq)
            )
            last_seq = node.state.journal.last_seq
            if not has_new_events:
                await node.state.journal.notifier.wait(compute_deadline(3600))
                continue
            for uri in EVENT_URIS:
                await self._on_resource_updated(uri)
            await asyncio.sleep(_NOTIFY_INTERVAL_SECONDS)


def check_resource_uri(uri: str) -> None:
    if uri not in EVENT_URIS:
        raise RpcError(INVALID_PARAMS, f"No such resource. Use {EVENT_URIS[0]}.")
