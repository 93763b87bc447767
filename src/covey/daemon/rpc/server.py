"""The local socket server, and the RPC protocol that commands, hooks and the Python API use on it."""

import asyncio
import contextlib
import hmac
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from covey.config import endpoint
from covey.config.config_file import replace_file
from covey.config.state_directory import StateDirectory
from covey.daemon.rpc.commands import serve_command
from covey.daemon.rpc.connection import ClientConnection, ClientHello
from covey.errors import CoveyError
from covey.operations.rpc import ErrorBody, Request, Response
from covey.protocol.canonical_json import encode_compact, parse_json_as
from covey.system import HAS_UNIX_SOCKETS
from covey.tools.mail import format_unread_notice
from covey.tools.registry import OperationRegistry

_SOCKET_FILE = "node.sock"
_HELLO_TIMEOUT_SECONDS = 10


async def serve_calls(operations: OperationRegistry, connection: ClientConnection) -> None:
    """Serve the RPC requests on `connection` in order, with untruncated results, until it closes."""
    # Keep reading during a call, so that a blocking call is cancelled when its client disconnects.
    async with asyncio.TaskGroup() as group:
        request_queue: asyncio.Queue[bytes] = asyncio.Queue()
        processing_task = group.create_task(_process_requests(operations, connection, request_queue))
        while line := await connection.read_line():
            request_queue.put_nowait(line)
        processing_task.cancel()


async def _process_requests(
    operations: OperationRegistry, connection: ClientConnection, request_queue: asyncio.Queue[bytes]
) -> None:
    while True:
        line = await request_queue.get()
        try:
            response = await _handle_request(operations, connection, line)
        except CoveyError as error:
            response = Response(error=ErrorBody.from_error(error))
        connection.write(encode_compact(response) + b"\n")
        await connection.drain()


async def _handle_request(
    operations: OperationRegistry, connection: ClientConnection, line: bytes
) -> Response:
    try:
        request = parse_json_as(line, Request)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CoveyError(f"The call cannot be read: {error}.", code="invalid_argument") from None
    if operations.is_admin_operation(request.operation):
        return Response(await operations.call_admin_operation(request.operation, request.arguments))
    caller = connection.get_caller("script")
    if request.environment is not None:
        caller.redactor.set_environment(endpoint.decode_environment(request.environment))
    if request.max_list_bytes is not None:
        caller = msgspec.structs.replace(caller, max_list_bytes=request.max_list_bytes)
    reply = await operations.call_tool(caller, request.operation, request.arguments, is_program=True)
    reply.result.unread = format_unread_notice(operations.node, caller)
    return Response(reply.result, reply.text if reply.data is None else "", mail=reply.message_seqs)


class LocalServer:
    """Accepts and authenticates connections from this machine's agents and commands."""

    def __init__(
        self,
        operations: OperationRegistry,
        state_directory: StateDirectory,
        serve_mcp: Callable[[OperationRegistry, ClientConnection], Awaitable[None]],
    ) -> None:
        """`serve_mcp` serves each connection that asks for MCP instead of RPC."""
        self._serve_mcp = serve_mcp
        self._node = operations.node
        self._state_directory = state_directory
        self._operations = operations
        self._secret = secrets.token_hex(32)
        self._server: asyncio.Server | None = None
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._writers_to_close: list[asyncio.StreamWriter] = []
        self._is_stopping = False
        self._cleanup = contextlib.ExitStack()

    async def start_listening(self) -> None:
        """Bind a Unix socket, or a loopback TCP port where there are none, and write the endpoint file."""
        address: str | int
        if not HAS_UNIX_SOCKETS:
            self._server = await asyncio.start_server(
                self._accept_connection, "127.0.0.1", 0, limit=endpoint.MAX_LINE_BYTES
            )
            address = self._server.sockets[0].getsockname()[1]
        else:
            try:
                address = await self._listen_in_directory(self._state_directory.path)
            # Socket paths are limited to about 100 bytes, and some file systems do not support sockets.
            except OSError:
                fallback_directory = tempfile.mkdtemp(prefix="covey-", dir="/tmp")
                self._cleanup.callback(shutil.rmtree, fallback_directory, ignore_errors=True)
                address = await self._listen_in_directory(fallback_directory)
        path = Path(self._state_directory.get_path(endpoint.ENDPOINT_FILE))
        replace_file(path, endpoint.encode_endpoint(address, self._secret), durable=False)
        self._cleanup.callback(path.unlink, missing_ok=True)
        self._save_optional_tool_names()
        self._operations.change_listeners.append(self._save_optional_tool_names)
        self._cleanup.callback(self._operations.change_listeners.remove, self._save_optional_tool_names)

    async def stop_serving(self) -> None:
        """Stop accepting calls. Seats stay attached, so that their agents resume them after a restart."""
        self._is_stopping = True
        if self._server is not None:
            self._server.close()
        self._cleanup.close()
        await self._node.store.wait_for_commit()
        # Let the responses to committed calls be sent.
        await asyncio.sleep(0.02)
        self._writers_to_close = list(self._connections.values())
        for task, writer in self._connections.items():
            # Send this before cancelling, so that an MCP proxy ignores the resulting errors and retries.
            if not writer.is_closing():
                writer.write(endpoint.STOPPING_LINE)
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def close_connections(self) -> None:
        for client in self._writers_to_close:
            client.close()

    def _save_optional_tool_names(self) -> None:
        names = [operation.get_name() for operation in self._operations.list_optional_tools()]
        if names != endpoint.read_optional_tool_names(self._state_directory):
            path = Path(self._state_directory.get_path(endpoint.OPTIONAL_TOOLS_FILE))
            with contextlib.suppress(OSError):
                replace_file(path, "\n".join(names).encode(), durable=False)

    async def _listen_in_directory(self, directory: str) -> str:
        if sys.platform == "win32":
            raise NotImplementedError("asyncio has no Unix sockets on Windows")
        path = os.path.join(directory, _SOCKET_FILE)
        Path(path).unlink(missing_ok=True)  # noqa: ASYNC240 - left by a node that was killed
        self._server = await asyncio.start_unix_server(
            self._accept_connection, path, limit=endpoint.MAX_LINE_BYTES, backlog=512
        )
        self._cleanup.callback(Path(path).unlink, missing_ok=True)
        return path

    def _accept_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve_connection(reader, writer))
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = None
        try:
            if hello := await self._read_hello(reader):
                connection = ClientConnection(self._node, hello, reader, writer)
                if hello.mode == "mcp":
                    await self._serve_mcp(self._operations, connection)
                elif hello.mode == "command":
                    await serve_command(self._state_directory, hello, connection)
                else:
                    await serve_calls(self._operations, connection)
        except CoveyError as error:
            writer.write(endpoint.REJECTED_LINE_PREFIX + str(error).encode(errors="replace") + b"\n")
        finally:
            if not self._is_stopping:
                if connection is not None:
                    connection.release_seat()
                writer.close()

    async def _read_hello(self, reader: asyncio.StreamReader) -> ClientHello | None:
        try:
            line = await asyncio.wait_for(reader.readline(), _HELLO_TIMEOUT_SECONDS)
            hello = msgspec.convert(endpoint.decode_client_hello(line), ClientHello, strict=False)
        except OSError, ValueError, msgspec.ValidationError:
            return None
        return hello if hmac.compare_digest(os.fsencode(hello.secret), self._secret.encode()) else None
