"""Serves a hub over HTTP."""

import asyncio
import os
import socket

import uvicorn

from covey.errors import CoveyError
from covey.hub.admin import presence, retention
from covey.hub.api.http_protocol import HubHttpProtocol
from covey.hub.core.hub import Hub
from covey.hub.llm.executor import check_settings
from covey.hub.server.app import create_app
from covey.hub.web import auth
from covey.system.rlimits import raise_open_file_limit


class HubServer(uvicorn.Server):
    """Binds its socket on construction, so that `url` is known and early connections are queued."""

    def __init__(self, hub: Hub) -> None:
        check_settings(hub.settings)
        retention.claim_blob_namespace(hub)
        hub.run_transaction(retention.schedule_recurring_jobs)
        super().__init__(
            uvicorn.Config(
                create_app(hub),
                log_config=None,
                access_log=False,
                server_header=False,
                http=HubHttpProtocol,
                ws="none",
                lifespan="on",
                timeout_keep_alive=75,
                timeout_lame_duck=hub.settings.hub_drain_seconds,
                # psycopg cannot listen on Windows' default loop.
                loop="asyncio:SelectorEventLoop"
                if os.name == "nt" and not hub.database.is_sqlite
                else "auto",
                timeout_graceful_shutdown=10,
            )
        )
        self._hub = hub
        host, port = hub.settings.hub_host, hub.settings.hub_port
        try:
            self._listener = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            raise CoveyError(
                f"Cannot listen on {host} port {port}: {error.strerror}.",
                code="listen_failed",
                hint="Try --host or --port.",
            ) from None
        hub.run_transaction(auth.delete_loopback_sessions)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._listener.getsockname()[1]}"

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        raise_open_file_limit()
        with presence.hold_serving_lock(self._hub):
            await super().serve([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._hub.is_stopping = True
        asyncio.get_running_loop().call_later(self._hub.settings.hub_drain_seconds, self._hub.notifier.close)
        await super().shutdown(sockets)
