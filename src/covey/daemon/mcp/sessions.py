"""An MCP session on the local socket, in either family of protocol versions.

The SDK would add about 50 MB and 0.7 s of CPU time to a node, for protocol features that Covey does not use.
The tests compare these sessions with the SDK's server, and drive them with its client.
"""

import abc
import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import msgspec

from covey.daemon.mcp.dispatcher import SocketDispatcher
from covey.daemon.mcp.jsonrpc import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    RequestId,
    RpcError,
    RpcMessage,
    parse_params,
)
from covey.daemon.mcp.roots import apply_roots, needs_roots
from covey.daemon.mcp.server import AgentServer, MailCallback, check_resource_uri
from covey.operations import mcp
from covey.operations.mcp import JsonObject
from covey.tools.call_context import Caller
from covey.tools.registry import OperationRegistry

META_PREFIX = "io.modelcontextprotocol/"

_UNSUPPORTED_PROTOCOL_VERSION = -32022
_ROOTS_TIMEOUT_SECONDS = 5


class _InitializeParams(msgspec.Struct, rename="camel"):
    protocol_version: str
    capabilities: JsonObject


class _ToolCallParams(msgspec.Struct):
    name: str
    arguments: JsonObject | None = None


class _ResourceParams(msgspec.Struct):
    uri: str


class _SubscriptionFilter(msgspec.Struct, rename="camel", omit_defaults=True):
    tools_list_changed: bool | None = None
    resources_list_changed: bool | None = None
    resource_subscriptions: list[str] | None = None


class _ListenParams(msgspec.Struct):
    notifications: _SubscriptionFilter


class _RequestMeta(msgspec.Struct):
    version: str = msgspec.field(name=f"{META_PREFIX}protocolVersion")
    capabilities: JsonObject = msgspec.field(name=f"{META_PREFIX}clientCapabilities")


class _StatelessParams(msgspec.Struct):
    meta: _RequestMeta = msgspec.field(name="_meta")
    input_responses: JsonObject | None = msgspec.field(name="inputResponses", default=None)


class McpSession(abc.ABC):
    """Routes one client's messages to its `AgentServer`."""

    def __init__(
        self,
        operations: OperationRegistry,
        dispatcher: SocketDispatcher,
        get_caller: Callable[[], Caller],
        on_mail: MailCallback,
    ) -> None:
        self._dispatcher = dispatcher
        self._caller = get_caller()
        self._needs_roots = needs_roots(self._caller)
        self._server = AgentServer(
            operations, get_caller, on_mail, self._notify_tools_changed, self._notify_resource_updated
        )

    async def run(self) -> None:
        with contextlib.closing(self._server):
            await self._dispatcher.run(self._handle_request, self._handle_notification)

    @abc.abstractmethod
    async def _handle_request(self, request_id: RequestId, request: RpcMessage) -> JsonObject: ...

    @abc.abstractmethod
    def _handle_notification(self, notification: RpcMessage) -> None: ...

    @abc.abstractmethod
    async def _notify_tools_changed(self) -> None: ...

    @abc.abstractmethod
    async def _notify_resource_updated(self, uri: str) -> None: ...

    async def _call_common_method(self, request_id: RequestId, request: RpcMessage) -> JsonObject:
        match request.method:
            case "tools/call":
                call = parse_params(request, _ToolCallParams)
                return await self._server.call_tool(request_id, call.name, call.arguments or {})
            case "tools/list":
                return self._server.list_tools()
            case "resources/list":
                return self._server.list_resources()
            case "resources/templates/list":
                return {"resourceTemplates": []}
            case "resources/read":
                return await self._server.read_resource(parse_params(request, _ResourceParams).uri)
        raise RpcError(METHOD_NOT_FOUND, "Method not found", request.method)


class HandshakeSession(McpSession):
    """A session that starts with `initialize`, and in which the server may send requests."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._client_capabilities: JsonObject | None = None
        self._is_initialized = False
        self._subscribed_uris: set[str] = set()
        self._roots_settled = asyncio.Event()
        self._roots_settled.set()

    async def _handle_request(self, request_id: RequestId, request: RpcMessage) -> JsonObject:
        match request.method:
            case "initialize":
                params = parse_params(request, _InitializeParams)
                self._client_capabilities = params.capabilities
                return mcp.build_initialize_result(params.protocol_version)
            case "ping":
                return {}
            case "server/discover":
                raise RpcError(METHOD_NOT_FOUND, "Method not found", request.method)
            case _ if self._client_capabilities is None:
                raise RpcError(INVALID_PARAMS, "Received request before initialization was complete")
            case "resources/subscribe":
                check_resource_uri(uri := parse_params(request, _ResourceParams).uri)
                self._subscribed_uris.add(uri)
                self._server.start_watching()
                return {}
            case "resources/unsubscribe":
                self._subscribed_uris.discard(parse_params(request, _ResourceParams).uri)
                return {}
            case "tools/call" if not self._roots_settled.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._roots_settled.wait(), _ROOTS_TIMEOUT_SECONDS)
                self._roots_settled.set()
        return await self._call_common_method(request_id, request)

    def _handle_notification(self, notification: RpcMessage) -> None:
        if self._client_capabilities is None:
            return
        if notification.method == "notifications/initialized":
            self._is_initialized = True
            self._server.report_optional_tools()
        elif notification.method != "notifications/roots/list_changed":
            return
        if self._needs_roots and "roots" in self._client_capabilities:
            self._roots_settled.clear()
            self._dispatcher.send_request("roots/list", self._on_roots)

    def _on_roots(self, result: object) -> None:
        apply_roots(self._caller, result)
        self._roots_settled.set()

    async def _notify_tools_changed(self) -> None:
        if self._is_initialized:
            await self._dispatcher.send_notification("notifications/tools/list_changed")

    async def _notify_resource_updated(self, uri: str) -> None:
        if uri in self._subscribed_uris:
            await self._dispatcher.send_notification("notifications/resources/updated", {"uri": uri})


class StatelessSession(McpSession):
    """A session in which each request names its protocol version and the client's capabilities."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._filters: dict[RequestId, _SubscriptionFilter] = {}

    async def _handle_request(self, request_id: RequestId, request: RpcMessage) -> JsonObject:
        params = parse_params(request, _StatelessParams)
        if params.meta.version not in mcp.STATELESS_VERSIONS:
            versions = {"supported": mcp.STATELESS_VERSIONS, "requested": params.meta.version}
            raise RpcError(_UNSUPPORTED_PROTOCOL_VERSION, "Unsupported protocol version", versions)
        envelope = {"resultType": "complete", "_meta": {f"{META_PREFIX}serverInfo": mcp.SERVER_INFO}}
        cache_hint = {"ttlMs": 0, "cacheScope": "private"}
        match request.method:
            case "server/discover":
                return mcp.build_discovery_result() | cache_hint | envelope
            case "subscriptions/listen":
                await self._listen_until_cancelled(request_id, parse_params(request, _ListenParams))
            case "tools/call" if self._needs_roots and "roots" in params.meta.capabilities:
                # The client repeats the call with its roots. Asking only once tolerates one that cannot.
                self._needs_roots = False
                input_requests = {"roots": {"method": "roots/list"}}
                return envelope | {"resultType": "input_required", "inputRequests": input_requests}
            case "tools/call":
                if params.input_responses:
                    apply_roots(self._caller, params.input_responses.get("roots"))
                return await self._call_common_method(request_id, request) | envelope
        return await self._call_common_method(request_id, request) | cache_hint | envelope

    def _handle_notification(self, notification: RpcMessage) -> None:
        """These versions define no notification that Covey acts on, apart from a cancellation."""

    async def _listen_until_cancelled(self, request_id: RequestId, params: _ListenParams) -> None:
        self._filters[request_id] = params.notifications
        try:
            self._server.start_watching()
            self._server.report_optional_tools()
            await self._notify_listener(
                request_id, "notifications/subscriptions/acknowledged", notifications=params.notifications
            )
            await asyncio.Future()
        finally:
            self._filters.pop(request_id, None)

    async def _notify_tools_changed(self) -> None:
        for request_id, subscription_filter in list(self._filters.items()):
            if subscription_filter.tools_list_changed:
                await self._notify_listener(request_id, "notifications/tools/list_changed")

    async def _notify_resource_updated(self, uri: str) -> None:
        for request_id, subscription_filter in list(self._filters.items()):
            if uri in (subscription_filter.resource_subscriptions or ()):
                await self._notify_listener(request_id, "notifications/resources/updated", uri=uri)

    async def _notify_listener(self, request_id: RequestId, method: str, **params: object) -> None:
        meta = {f"{META_PREFIX}subscriptionId": request_id}
        await self._dispatcher.send_notification(method, {"_meta": meta, **params})
