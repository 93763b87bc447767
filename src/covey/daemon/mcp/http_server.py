"""The HTTP server for MCP: authenticates each request and routes it to its agent."""

import asyncio
import contextlib
import hmac
import os
import socket
from typing import Any

import msgspec
import uvicorn
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from mcp_types import INVALID_REQUEST
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from covey.config.endpoint import MAX_LINE_BYTES
from covey.daemon.mcp.http_session import HttpAgent, RpcEnvelope
from covey.errors import CoveyError
from covey.git.checkout import find_checkout
from covey.node.agents.seats import normalize_seat_name
from covey.tools.registry import OperationRegistry

MAX_AGENTS = 500


class _RequestRejectedError(Exception):
    """Carries the HTTP error response for a rejected request."""

    def __init__(self, status: int, reason: str) -> None:
        error = {"jsonrpc": "2.0", "id": None, "error": {"code": INVALID_REQUEST, "message": reason}}
        self.response = JSONResponse(error, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        # The node handles signals itself.
        return contextlib.nullcontext()


async def serve_http(operations: OperationRegistry, listener: socket.socket, token: str) -> None:
    async with asyncio.TaskGroup() as task_group:
        app = McpHttpApp(operations, listener.getsockname()[1], token, task_group)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            # httptools drops the body of a request that offers an upgrade, as Java's HTTP client does.
            http="h11",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
        )
        server = _Server(config)
        try:
            await server.serve([listener])
        finally:
            for socket_server in getattr(server, "servers", ()):
                socket_server.close()
            for connection in list(server.server_state.connections):
                connection.transport.close()


class McpHttpApp:
    """ASGI application that checks the host, origin and bearer token, then routes the request to an
    `HttpAgent`.
    """

    def __init__(
        self, operations: OperationRegistry, port: int, token: str, task_group: asyncio.TaskGroup
    ) -> None:
        hosts = [f"127.0.0.1:{port}", f"localhost:{port}"]
        security_settings = TransportSecuritySettings(
            allowed_hosts=hosts, allowed_origins=[f"http://{h}" for h in hosts]
        )
        self._transport_security = TransportSecurityMiddleware(security_settings)
        self._operations = operations
        self._token = token.encode()
        self._task_group = task_group
        self._agents: list[HttpAgent] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if error_response := await self._transport_security.validate_request(request):
            return await error_response(scope, receive, send)
        try:
            self._check_token(request)
            body = await _read_body(request)
            message = RpcEnvelope.from_bytes(body)
            agent = self._resolve_agent(request, message)
        except _RequestRejectedError as rejection:
            return await rejection.response(scope, receive, send)
        except CoveyError as error:
            return await _RequestRejectedError(400, str(error)).response(scope, receive, send)
        except ClientDisconnect:
            return None
        return await agent.handle_request(request, body, message, send)

    def _check_token(self, request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._token):
            raise _RequestRejectedError(
                401,
                "Send `Authorization: Bearer TOKEN`, with the token in the state directory's mcp-http.token.",
            )

    def _resolve_agent(self, request: Request, message: RpcEnvelope) -> HttpAgent:
        root, _, name = request.scope["path"].strip("/").partition("/")
        if root != "mcp":
            raise _RequestRejectedError(404, "Use /mcp/NAME, where NAME is the agent's seat.")
        self._agents = [agent for agent in self._agents if not agent.is_detached]
        version = request.headers.get("mcp-protocol-version")
        has_sessions = version is None or version in HANDSHAKE_PROTOCOL_VERSIONS
        if has_sessions and (session := request.headers.get("mcp-session-id")):
            if agent := next((agent for agent in self._agents if session in agent.sessions), None):
                return agent
            raise _RequestRejectedError(404, "That session has ended. Initialize a new one.")
        if has_sessions and message.method != "initialize":
            raise _RequestRejectedError(
                400, "Initialize first, then send the Mcp-Session-Id that comes back."
            )
        if not has_sessions and not name:
            raise _RequestRejectedError(
                400, "Without sessions only the URL tells agents apart. Use /mcp/NAME."
            )

        working_directory, requested_seat = (
            _get_working_directory(request),
            name and normalize_seat_name(name),
        )
        for agent in self._agents:
            # A crashed client does not end its session, so only an open request shows that its seat is in
            # use.
            is_same = requested_seat and (agent.requested_seat, agent.requested_directory) == (
                requested_seat,
                working_directory,
            )
            if is_same and not (agent.is_busy and (has_sessions or agent.sessions)):
                return agent
        return self._attach_agent(requested_seat, working_directory, message)

    def _attach_agent(self, requested_seat: str, working_directory: str, message: RpcEnvelope) -> HttpAgent:
        if len(self._agents) >= MAX_AGENTS:
            raise _RequestRejectedError(
                503, f"{MAX_AGENTS} agents are attached over HTTP, which is the limit."
            )
        checkout = find_checkout(working_directory) if working_directory else None
        project_root = str(checkout.root) if checkout else working_directory
        seat = requested_seat or self._operations.node.agents.seats.generate_name(
            _get_client_name(message), project_root
        )
        agent = HttpAgent(self._operations, requested_seat, seat, working_directory, checkout)
        self._agents.append(agent)
        self._task_group.create_task(agent.run_until_detached())
        return agent


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_LINE_BYTES:
            raise _RequestRejectedError(
                413, f"The call is over {MAX_LINE_BYTES // 2**20} MiB and was not made."
            )
    return bytes(body)


def _get_working_directory(request: Request) -> str:
    working_directory = request.query_params.get("folder", "")
    if working_directory and not (os.path.isabs(working_directory) and os.path.isdir(working_directory)):
        raise _RequestRejectedError(
            400,
            f"folder={working_directory[:200]!r} is not the absolute path of a directory on this machine.",
        )
    return working_directory


def _get_client_name(message: RpcEnvelope) -> str:
    try:
        return str(msgspec.json.decode(message.params)["clientInfo"]["name"])
    except msgspec.DecodeError, LookupError, TypeError:
        return ""
