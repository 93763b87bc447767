"""Speaks HTTP on the connections that `service` accepts."""

import asyncio
import socket
from collections.abc import Callable, Mapping

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from covey.daemon.context import ServiceContext
from covey.daemon.ui.app import UiApp
from covey.daemon.ui.page_context import SharedState
from covey.daemon.ui.sessions import SessionStore
from covey.daemon.ui.templating import templates
from covey.operations.work import ListWork

_FIRST_TEMPLATES = {
    f"{name}.html"
    for name in (
        "sign_in",
        "document",
        "ui",
        "icons",
        "work",
        "attention",
        "attention_card",
        "layout",
        "sidebar",
    )
}


class HttpServer:
    """Runs uvicorn's protocol without its `Server`, which would wake an idle node ten times a second."""

    def __init__(
        self,
        context: ServiceContext,
        sessions: SessionStore,
        get_environment: Callable[[], Mapping[str, str]],
    ) -> None:
        shared = SharedState(context, get_environment)
        self._app, self._operations = UiApp(shared, sessions), context.operations
        # Reading every attempt would delay the first view of the usage page.
        self._preload_task = asyncio.create_task(shared.usage_index.refresh())
        self._config = uvicorn.Config(
            self._app,
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
        )
        self._state = ServerState()

    async def serve_connection(self, connection: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(self._create_protocol, connection)

    async def preload_pages(self) -> None:
        """Index the backlog and compile every template, so that no first view of a page has to."""
        await self._operations.call_admin_operation(ListWork.get_name(), {"limit": 0})
        for name in sorted(templates.list_templates(), key=lambda name: name not in _FIRST_TEMPLATES):
            await asyncio.to_thread(templates.get_template, name)

    async def close(self) -> None:
        self._preload_task.cancel()
        for connection in list(self._state.connections):
            connection.transport.abort()
        # Each request sees the disconnection and ends. uvicorn would log a cancellation as an error.
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=1)

    def _create_protocol(self) -> H11Protocol:
        protocol = H11Protocol(self._config, self._state, {})
        protocol.access_log = False
        return protocol
