"""Handles the hub membership commands and peers' tunnel requests. Imports `hub_membership` on first use."""

import asyncio
import functools
import os
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, cast

from covey.config.state_directory import MEMBERSHIP_FILE
from covey.daemon.context import ServiceContext
from covey.operations import hub

if TYPE_CHECKING:
    from covey.daemon.hub_membership import HubMembership
    from covey.net.iroh_transport import IrohStream

NOT_JOINED = "No hub is joined. A user can start one with `covey up --hub`, or use `covey hub join`."


def start_hub_service(context: ServiceContext) -> Coroutine[Any, Any, None]:
    return HubService(context).run()


class HubService:
    """Registers the hub operations and accepts tunnel streams from peers connected over iroh."""

    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        self._is_loaded = False
        self._accept_tasks: dict[object, asyncio.Task[None]] = {}
        context.operations.register_handler(hub.JoinHub, lambda call: self._membership.join_hub(call))
        context.operations.register_handler(hub.LeaveHub, lambda _: self._membership.leave_hub())
        context.operations.register_handler(
            hub.ShareHub, lambda call: self._membership.set_shared(call.shared)
        )
        context.operations.register_handler(hub.ShowHub, self._show_hub)
        context.node.replication.peer_manager.on_change.append(self._watch_new_peers)
        context.operations.unregister_tools(hub.TOOLS, NOT_JOINED)
        if os.path.exists(context.state_directory.get_path(MEMBERSHIP_FILE)):
            self._membership.resume_membership()

    async def run(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            for task in self._accept_tasks.values():
                task.cancel()
            if self._is_loaded:
                await self._membership.close()

    @functools.cached_property
    def _membership(self) -> HubMembership:
        from covey.daemon.hub_membership import HubMembership

        self._is_loaded = True
        return HubMembership(self._context, NOT_JOINED)

    async def _show_hub(self, _: hub.ShowHub) -> hub.HubReport:
        return await self._membership.get_report() if self._is_loaded else hub.HubReport()

    def _watch_new_peers(self) -> None:
        for session in self._context.node.replication.peer_manager.sessions.values():
            peer_stream = session.connection.stream
            if peer_stream.transport == "iroh" and peer_stream not in self._accept_tasks:
                self._accept_tasks[peer_stream] = asyncio.create_task(
                    self._accept_tunnels(cast("IrohStream", peer_stream))
                )

    async def _accept_tunnels(self, peer_stream: IrohStream) -> None:
        try:
            while stream := await peer_stream.accept_stream():
                self._membership.accept_tunnel(peer_stream.peer_key, stream)
        finally:
            del self._accept_tasks[peer_stream]
