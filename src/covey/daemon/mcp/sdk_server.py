"""Adapts `AgentServer` to the MCP SDK's server, which the HTTP transport runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ResourceUpdated, ToolsListChanged
from mcp.shared.exceptions import MCPError

from covey.daemon.mcp.jsonrpc import RpcError
from covey.daemon.mcp.server import AgentServer, MailCallback, check_resource_uri
from covey.operations.mcp import SERVER_INFO
from covey.operations.table import INSTRUCTIONS
from covey.tools.call_context import Caller
from covey.tools.registry import OperationRegistry

Context = ServerRequestContext[Any, Any]


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        # The SDK's transports call this themselves, with no way to pass options.
        return super().create_initialization_options(NotificationOptions(tools_changed=True))


class SdkServer:
    """Holds the SDK `server` of one agent, and its subscriptions."""

    def __init__(
        self, operations: OperationRegistry, get_caller: Callable[[], Caller], on_mail: MailCallback
    ) -> None:
        self._agent_server = AgentServer(
            operations, get_caller, on_mail, self._notify_tools_changed, self._notify_resource_updated
        )
        self._bus = InMemorySubscriptionBus()
        self._listen_handler = ListenHandler(self._bus)
        self._subscriptions: dict[str, ServerSession] = {}
        self._session: ServerSession | None = None
        self.server: Server[Any] = _Server(
            SERVER_INFO["name"],
            version=SERVER_INFO["version"],
            instructions=INSTRUCTIONS,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_list_resources=self._list_resources,
            on_list_resource_templates=self._list_templates,
            on_read_resource=self._read_resource,
            on_subscribe_resource=self._subscribe_resource,
            on_unsubscribe_resource=self._unsubscribe_resource,
            on_subscriptions_listen=self._listen_for_events,
        )
        # Remove the only default middleware, OpenTelemetry.
        self.server.middleware.clear()
        self.server.add_notification_handler(
            "notifications/initialized", types.NotificationParams, self._on_initialized
        )

    def close(self) -> None:
        self._agent_server.close()

    async def _on_initialized(self, ctx: Context, params: object) -> None:
        self._session = ctx.session
        self._agent_server.report_optional_tools()

    async def _list_tools(self, ctx: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult.model_validate(self._agent_server.list_tools())

    async def _call_tool(self, ctx: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        result = await self._agent_server.call_tool(ctx.request_id, params.name, params.arguments or {})
        return types.CallToolResult.model_validate(result)

    async def _list_resources(self, ctx: Context, params: object) -> types.ListResourcesResult:
        return types.ListResourcesResult.model_validate(self._agent_server.list_resources())

    async def _list_templates(self, ctx: Context, params: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=[])

    async def _read_resource(
        self, ctx: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        with _convert_rpc_errors():
            return types.ReadResourceResult.model_validate(await self._agent_server.read_resource(params.uri))

    async def _subscribe_resource(
        self, ctx: Context, params: types.SubscribeRequestParams
    ) -> types.EmptyResult:
        with _convert_rpc_errors():
            check_resource_uri(params.uri)
        self._subscriptions[params.uri] = ctx.session
        self._agent_server.start_watching()
        return types.EmptyResult()

    async def _unsubscribe_resource(
        self, ctx: Context, params: types.UnsubscribeRequestParams
    ) -> types.EmptyResult:
        self._subscriptions.pop(params.uri, None)
        return types.EmptyResult()

    async def _listen_for_events(
        self, ctx: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        self._agent_server.start_watching()
        self._agent_server.report_optional_tools()
        return await self._listen_handler(ctx, params)

    async def _notify_tools_changed(self) -> None:
        await self._bus.publish(ToolsListChanged())
        if self._session is not None:
            await self._session.send_tool_list_changed()

    async def _notify_resource_updated(self, uri: str) -> None:
        await self._bus.publish(ResourceUpdated(uri=uri))
        if session := self._subscriptions.get(uri):
            await session.send_resource_updated(uri)


@contextlib.contextmanager
def _convert_rpc_errors() -> Iterator[None]:
    try:
        yield
    except RpcError as error:
        raise MCPError(code=error.code, message=str(error)) from None
