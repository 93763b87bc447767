"""MCP over Streamable HTTP. It is disabled until `mcp_http_port` is set, binds only loopback and requires a
token.
"""

import asyncio
import errno
import importlib
import logging
import os
import secrets
import socket
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from covey.config.config_file import replace_file
from covey.daemon.context import ServiceContext
from covey.errors import CoveyError

TOKEN_FILE = "mcp-http.token"

_MIN_TOKEN_LENGTH = 32
_RETRY_INTERVAL_SECONDS = 2

log = logging.getLogger(__name__)


def start_http_service(context: ServiceContext) -> Coroutine[Any, Any, None] | None:
    return HttpService(context).run() if context.node.settings.mcp_http_port else None


class HttpService:
    """Binds the MCP port, retrying while it is in use, and then runs the HTTP server."""

    def __init__(self, context: ServiceContext) -> None:
        self._operations, self._state_directory = context.operations, context.state_directory
        self._port = context.node.settings.mcp_http_port
        self._last_error = ""
        context.admin.problem_sources.append(lambda: [self._last_error])
        # Open immediately, so that the port and the token exist by the time the node serves its first call.
        self._listener_and_token = self._open_listener()

    async def run(self) -> None:
        # The MCP SDK takes longer to import than the rest of the node, which keeps serving meanwhile.
        await asyncio.to_thread(importlib.import_module, "covey.daemon.mcp.http_server")
        from covey.daemon.mcp.http_server import serve_http

        while self._listener_and_token is None:
            await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
            self._listener_and_token = self._open_listener()
        await serve_http(self._operations, *self._listener_and_token)

    def _open_listener(self) -> tuple[socket.socket, str] | None:
        try:
            token = self._load_or_create_token()
            listener = socket.create_server(("127.0.0.1", self._port), backlog=512)
        except (CoveyError, OSError) as error:
            is_port_in_use = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
            port_in_use_message = (
                f"another program has TCP port {self._port}. "
                "End it, or choose another with `covey config set mcp_http_port PORT`."
            )
            error_message = f"MCP over HTTP is off: {port_in_use_message if is_port_in_use else error}"
            if error_message != self._last_error:
                log.warning("%s", error_message, extra={"action": "mcp_http"})
            self._last_error = error_message
            return None
        self._last_error = ""
        return listener, token

    def _load_or_create_token(self) -> str:
        path = self._state_directory.get_path(TOKEN_FILE)
        if not os.path.exists(path):
            replace_file(path, secrets.token_urlsafe(32).encode() + b"\n")
        token = Path(path).read_text("utf-8-sig", "replace").strip()
        if len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
            raise CoveyError(
                f"{path} must hold one line of {_MIN_TOKEN_LENGTH} or more ASCII characters.",
                code="invalid_token",
                hint="Delete it to get a new token.",
            )
        return token
