"""`covey mcp`: copies lines between an MCP client's pipes and the node, and reconnects when the node
restarts.

Every agent runs one, so it imports almost nothing and defers parsing until it needs the session state.
"""

import _thread
import os
import sys
import time

from covey.client.connection import NodeConnection, NodeNotRunning
from covey.config import endpoint
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.system import convert_uri_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from covey.client.mcp_state import McpState

_CODEX_CLIENT_NAME = b'"codex-mcp-client"'
_MAX_UNPARSED_LINES = 64
_RECONNECT_TIMEOUT_SECONDS = 5
_DRAIN_TIMEOUT_SECONDS = 2


def run_mcp_proxy(seat: str | None) -> NoReturn:
    """Proxy stdio to the node as `seat` (by default $COVEY_AGENT) until stdin closes, then exit."""
    try:
        McpProxy(StateDirectory.from_environment(), seat or os.environ.get("COVEY_AGENT", "")).run()
    except (CoveyError, OSError) as error:
        print(f"covey error: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    except KeyboardInterrupt:
        os._exit(130)


class McpProxy:
    """Forwards one client's MCP session, with one thread for each direction."""

    def __init__(self, state_directory: StateDirectory, seat: str) -> None:
        self._state_directory = state_directory
        working_directory = convert_uri_path(os.environ.get("CLAUDE_PROJECT_DIR") or os.getcwd())
        self._hello = {"mode": "mcp", "seat": seat, "folder": working_directory}
        self._hello["environment"] = endpoint.encode_environment()
        if os.environ.get("COVEY_WORKER") == "1" and seat == os.environ.get("COVEY_AGENT"):
            # The worker that started this agent already holds the seat, and its restrictions apply.
            self._hello |= {"guest": "1", "worker": "1"}
        self._connection: NodeConnection | None = None
        self._send_lock = _thread.allocate_lock()
        self._stdout_lock = _thread.allocate_lock()
        self._parse_lock = _thread.allocate_lock()
        self._queued_lines: list[bytes] = []
        """Lines received from the client while the node was disconnected."""
        self._unparsed_lines: list[tuple[bool, bytes]] = []
        self._state: McpState | None = None
        self._is_first_start = True
        """True until the first connection to the node."""
        self._is_codex = False

    def run(self) -> NoReturn:
        try:
            connection = self._connection = NodeConnection(self._state_directory, self._hello)
            self._is_first_start = False
        except NodeNotRunning:
            pass
        _thread.start_new_thread(self._copy_from_client, ())
        if self._is_first_start:
            connection = NodeConnection.connect_or_start(self._state_directory, self._hello)
            self._resume_session(connection)
        while True:
            was_stopped = self._copy_from_node(connection)
            self._connection = None
            with self._send_lock:
                connection.close()
            connection = self._reconnect(was_stopped)

    def _copy_from_client(self) -> None:
        try:
            while line := sys.stdin.buffer.readline(endpoint.MAX_LINE_BYTES):
                if len(line) == endpoint.MAX_LINE_BYTES:
                    self._reject_oversized_line(line)
                    continue
                with self._send_lock:
                    self._send_to_node(line if line.endswith(b"\n") else line + b"\n")
                if len(self._unparsed_lines) > _MAX_UNPARSED_LINES:
                    self._update_state()
            self._drain_pending_calls()
        finally:
            os._exit(0)

    def _copy_from_node(self, connection: NodeConnection) -> bool:
        """Copy until the node disconnects. Return True if it was stopped, and False if it crashed."""
        while line := connection.receive_line():
            if line == endpoint.STOPPING_LINE:
                return True
            if line.startswith(endpoint.SEAT_LINE_PREFIX):
                self._hello["seat"] = line.removeprefix(endpoint.SEAT_LINE_PREFIX).decode().strip()
            elif line.startswith(endpoint.DIRECTORY_LINE_PREFIX):
                directory = bytes.fromhex(line.removeprefix(endpoint.DIRECTORY_LINE_PREFIX).decode())
                self._hello["folder"] = os.fsdecode(directory)
            elif line.startswith(endpoint.MAIL_LINE_PREFIX):
                with self._send_lock:
                    _try_send(connection, line)
            elif not (self._state and self._state.is_replay_response(line)):
                self._write_to_client(line)
        return False

    def _send_to_node(self, line: bytes) -> None:
        if (connection := self._connection) is not None:
            self._unparsed_lines.append(entry := (True, line))
            if _try_send(connection, line):
                return
            with self._parse_lock:
                self._unparsed_lines = [other for other in self._unparsed_lines if other is not entry]
        elif self._is_first_start and not self._queued_lines and self._answer_during_startup(line):
            return
        self._queued_lines.append(line)

    def _answer_during_startup(self, line: bytes) -> bool:
        """Answer `line` without the node if the client would not wait for it, and return whether it did."""
        self._is_codex = self._is_codex or _CODEX_CLIENT_NAME in line
        if not self._is_codex:
            return False
        from covey.client.mcp_startup import build_startup_response

        if (response := build_startup_response(line, self._state_directory)) is None:
            return False
        self._unparsed_lines.append((True, line))
        if response:
            self._write_to_client(response)
        return True

    def _write_to_client(self, line: bytes) -> None:
        with self._stdout_lock:
            try:
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
            # The client has closed the pipe.
            except OSError:
                os._exit(0)
        self._unparsed_lines.append((False, line))

    def _update_state(self) -> McpState:
        from covey.client.mcp_state import McpState

        with self._parse_lock:
            state = self._state = self._state or McpState()
            while self._unparsed_lines:
                state.record_line(*self._unparsed_lines.pop(0))
        return state

    def _reconnect(self, was_stopped: bool) -> NodeConnection:
        """Restart a crashed node at once, and a stopped one only when the next request arrives."""
        self._write_responses(self._update_state().reject_non_idempotent(was_stopped))
        must_start, deadline = not was_stopped, time.monotonic() + _RECONNECT_TIMEOUT_SECONDS
        while True:
            has_queued_request = any(b'"id"' in line for line in self._queued_lines)
            try:
                connect = (
                    NodeConnection.connect_or_start if must_start or has_queued_request else NodeConnection
                )
                connection = connect(self._state_directory, self._hello)
            except (CoveyError, OSError) as error:
                must_start = False
                if not isinstance(error, NodeNotRunning) or time.monotonic() > deadline:
                    self._reject_pending_requests(
                        str(error), include_queued=not isinstance(error, NodeNotRunning)
                    )
                time.sleep(0.05 if time.monotonic() < deadline else 0.25)
                continue
            self._resume_session(connection)
            return connection

    def _resume_session(self, connection: NodeConnection) -> None:
        """Replay the session's setup on `connection`, and then send the lines that were queued."""
        with self._send_lock:
            if self._state or self._unparsed_lines:
                for line in self._update_state().build_replay():
                    _try_send(connection, line)
            self._connection = connection
            for line in self._queued_lines[:]:
                self._send_to_node(line)
                del self._queued_lines[0]
            self._is_first_start = False

    def _reject_pending_requests(self, reason: str, *, include_queued: bool) -> None:
        if include_queued:
            with self._send_lock:
                self._unparsed_lines += [(True, line) for line in self._queued_lines]
                self._queued_lines = []
        self._write_responses(self._update_state().reject_all(reason))

    def _write_responses(self, lines: list[bytes]) -> None:
        for line in lines:
            self._write_to_client(line)

    def _reject_oversized_line(self, head: bytes) -> None:
        from covey.client.mcp_state import reject_oversized_line

        tail = head
        while tail and not tail.endswith(b"\n"):
            tail = sys.stdin.buffer.readline(endpoint.MAX_LINE_BYTES)
        self._write_to_client(reject_oversized_line(head, tail))

    def _drain_pending_calls(self) -> None:
        """Wait briefly for responses, since a script may pipe in its calls and close stdin at once."""
        while self._is_first_start:
            time.sleep(0.005)
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        while (self._queued_lines or self._update_state().has_pending_call()) and time.monotonic() < deadline:
            time.sleep(0.005)
        # Allow time to send the acknowledgement of any messages in the last response.
        time.sleep(0.005)


def _try_send(connection: NodeConnection, line: bytes) -> bool:
    try:
        connection.send_line(line)
    except OSError:
        return False
    return True
