"""Serves a connection on which `covey` forwards a short command."""

import asyncio
import contextlib
import logging
import queue
import threading

from covey.config import endpoint
from covey.config.state_directory import StateDirectory
from covey.daemon.rpc.connection import ClientConnection, ClientHello

log = logging.getLogger(__name__)


async def serve_command(
    state_directory: StateDirectory, hello: ClientHello, connection: ClientConnection
) -> None:
    """Run the command in a thread, which calls the node over its socket as the command's process would."""
    if not (request := await connection.read_line()):
        return
    loop, replies = asyncio.get_running_loop(), queue.Queue[bytes]()

    def exchange(lines: bytes) -> None:
        loop.call_soon_threadsafe(connection.write, lines)
        replies.get()

    def run_command() -> None:
        try:
            from covey.cli.forwarded import run_forwarded_command

            lines = run_forwarded_command(state_directory, hello, request, exchange)
        except queue.ShutDown:
            return
        # As after an upgrade under a running node. The client repeats what is safe to repeat.
        except Exception:
            log.exception("A forwarded command failed", extra={"action": "forward_command"})
            lines = endpoint.STOPPING_LINE
        # The node may have stopped meanwhile.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(connection.write, lines)

    # Not the default executor: a command may wait for any time on a reader such as a pager.
    threading.Thread(target=run_command, daemon=True).start()
    try:
        while line := await connection.read_line():
            replies.put(line)
    finally:
        replies.shutdown()
