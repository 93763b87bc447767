"""Starting, running and stopping one node."""

import asyncio
import contextlib
import gc
import logging
import os
import random
import time
from collections.abc import Callable

from covey.config.endpoint import DATABASE_FILE
from covey.config.peers import initialize_node
from covey.config.state_directory import StateDirectory
from covey.daemon.admin import NodeAdmin
from covey.daemon.allowlist import AllowlistFile
from covey.daemon.context import ServiceContext
from covey.daemon.directory_owner import claim_state_directory
from covey.daemon.mcp.socket_transport import serve_mcp
from covey.daemon.rpc.server import LocalServer
from covey.daemon.services import SERVICES
from covey.node.node import TICK_SECONDS, Node
from covey.node.report.writer import ReportWriter
from covey.node.storage.database import Store
from covey.node.storage.integrity import check_database
from covey.protocol.identity import Identity
from covey.system import add_termination_handler, is_process_running, new_event_loop
from covey.tools.registry import OperationRegistry

log = logging.getLogger(__name__)


def run_node(state_directory: StateDirectory, release_lock: Callable[[], None]) -> None:
    """Run the node in `state_directory` until it is stopped. `release_lock` is called after the database
    closes.
    """
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve_node(state_directory, release_lock))


async def _serve_node(state_directory: StateDirectory, release_lock: Callable[[], None]) -> None:
    claim_state_directory(state_directory)
    node = _load_node(state_directory)
    store = node.store
    stopping = asyncio.Event()
    add_termination_handler(stopping.set)
    allowlist, report_writer = AllowlistFile(state_directory, node), ReportWriter(node, state_directory)
    allowlist.reload()
    operations = OperationRegistry(node)
    admin = NodeAdmin(operations, allowlist, stopping.set)
    services = [
        coroutine
        for start_service in SERVICES
        if (coroutine := start_service(ServiceContext(node, state_directory, operations, admin)))
    ]
    local_server = LocalServer(operations, state_directory, serve_mcp)
    try:
        await local_server.start_listening()
    except OSError:
        for coroutine in services:
            coroutine.close()
        raise
    gc.freeze()
    # The default threshold would traverse each page of a listing, and each frame of ops, while it is built.
    gc.set_threshold(50_000)
    gc.enable()
    log.info("Node %s started as process %d", node.id, os.getpid(), extra={"action": "start"})
    try:
        async with asyncio.TaskGroup() as task_group:
            maintenance_tasks = [
                task_group.create_task(coroutine)
                for coroutine in (_run_tick_loop(node, allowlist, stopping), report_writer.run())
            ]
            service_tasks = [task_group.create_task(coroutine) for coroutine in services]
            await stopping.wait()
            for maintenance_task in maintenance_tasks:
                maintenance_task.cancel()
            await local_server.stop_serving()
            await node.close()
            # Cancel the services last, because the `bye` frames need the transports.
            for service_task in service_tasks:
                service_task.cancel()
        await report_writer.write_report()
    finally:
        store.close()
        release_lock()
        # Close last, so that the client that requested the stop can start a new node immediately.
        local_server.close_connections()
    log.info("Node stopped", extra={"action": "stop"})


def _load_node(state_directory: StateDirectory) -> Node:
    saved_identity, settings = initialize_node(state_directory)
    store = Store.open(database_path := state_directory.get_path(DATABASE_FILE))
    try:
        return Node(
            store,
            Identity(saved_identity.seed),
            saved_identity.label,
            settings,
            now=_get_time_ms,
            rng=random.Random(),
            is_running=is_process_running,
        )
    except Exception:
        # Report damage as the cause, whichever error it produced.
        check_database(database_path)
        raise


async def _run_tick_loop(node: Node, allowlist: AllowlistFile, stopping: asyncio.Event) -> None:
    while True:
        await asyncio.sleep(TICK_SECONDS)
        if not allowlist.state_directory_exists():
            stopping.set()
        try:
            allowlist.reload_if_changed()
            node.tick()
        except Exception as error:
            with contextlib.suppress(Exception):
                node.store.roll_back(error)


def _get_time_ms() -> int:
    return time.time_ns() // 1_000_000
