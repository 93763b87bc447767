"""Listens for browsers on loopback, from the first `covey ui` until the last session expires."""

import asyncio
import contextlib
import importlib
import logging
import os
import socket
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from covey.config import endpoint
from covey.daemon.context import ServiceContext
from covey.daemon.rpc.connection import current_connection
from covey.daemon.ui.loopback import bind_loopback_addresses
from covey.daemon.ui.sessions import SessionStore
from covey.errors import CoveyError
from covey.git.checkout import find_checkout
from covey.operations.ui import CreateSignInLink
from covey.tools.user_check import require_user_process

if TYPE_CHECKING:
    from covey.daemon.ui.http_server import HttpServer

_ACCEPT_RETRY_SECONDS = 1

log = logging.getLogger(__name__)


def start_ui_service(context: ServiceContext) -> Coroutine[Any, Any, None]:
    return UiService(context).run()


class UiService:
    """Owns the port. After a restart it binds the same one, so that open pages find the node."""

    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        self._sessions = SessionStore(context.state_directory, context.node.identity.seed, context.node.now)
        self._listeners: list[socket.socket] = []
        self._is_listening = asyncio.Event()
        self._server: HttpServer | None = None
        self._server_lock = asyncio.Lock()
        self._has_created_link = asyncio.Event()
        self._environment = dict(os.environ)
        context.operations.register_handler(CreateSignInLink, self._create_link)
        if self._sessions.has_sessions:
            try:
                self._listen(self._sessions.port)
            except OSError as error:
                log.warning("The pages' port cannot be bound: %s", error, extra={"action": "ui"})
                # Whatever has the port could relay this node's signatures to an open page, and get its key.
                self._sessions.revoke_sessions()

    async def run(self) -> None:
        try:
            await self._is_listening.wait()
            async with asyncio.TaskGroup() as task_group:
                for listener in self._listeners:
                    task_group.create_task(self._accept_connections(listener))
                # Load the pages while the browser starts.
                await self._has_created_link.wait()
                # A page that needs what failed here reports the error.
                with contextlib.suppress(CoveyError):
                    await (await self._load_server()).preload_pages()
        finally:
            for listener in self._listeners:
                listener.close()
            if self._server:
                await self._server.close()

    async def _accept_connections(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                await (await self._load_server()).serve_connection(connection)
            # The client has gone, or the process is out of file descriptors.
            except OSError:
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)

    async def _load_server(self) -> HttpServer:
        async with self._server_lock:
            if self._server is None:
                # The node keeps serving during the import.
                await asyncio.to_thread(importlib.import_module, "covey.daemon.ui.http_server")
                from covey.daemon.ui.http_server import HttpServer

                self._server = HttpServer(self._context, self._sessions, lambda: self._environment)
            return self._server

    async def _create_link(self, call: CreateSignInLink) -> str:
        node, connection = self._context.node, current_connection.get()
        require_user_process(node, connection.pid, "open the pages")
        # This offers the repository in which `covey ui` runs for new tasks.
        await node.tasks.projects.resolve_project(find_checkout(connection.working_directory))
        self._environment = endpoint.decode_environment(call.environment) or self._environment
        if not self._listeners:
            self._listen(0)
        self._has_created_link.set()
        return self._sessions.create_link()

    def _listen(self, port: int) -> None:
        self._listeners = bind_loopback_addresses(port)
        self._sessions.port = self._listeners[0].getsockname()[1]
        self._is_listening.set()
