"""A line-delimited connection to the local node, which can be started on demand."""

# Importing the `socket` wrapper would add a third to the MCP proxy's start-up time.
import _socket
import io
import os
import sys
import time

from covey.config import endpoint
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CALL_TIMEOUT_SECONDS = 180
"""Longer than any wait that the node allows."""

_START_TIMEOUT_SECONDS = 60
_MAX_LOG_BYTES = 4 * 1024 * 1024


class NodeNotRunning(CoveyError):
    """No node is running in the state directory."""

    code = "node_not_running"


class _SocketReader(io.RawIOBase):
    def __init__(self, socket: _socket.socket) -> None:
        self._socket = socket

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        return self._socket.recv_into(buffer)


class NodeConnection:
    """An authenticated connection to the node's local socket."""

    def __init__(self, state_directory: StateDirectory, hello: dict[str, str]) -> None:
        """Connect to a running node, and send the `hello` fields. Raise NodeNotRunning if there is none."""
        not_running = NodeNotRunning("The node is not running.", hint="Start it with `covey up`.")
        # A copied endpoint file leads to the original directory's node.
        if endpoint.find_original_directory(state_directory) is not None:
            raise not_running
        try:
            address, secret = endpoint.read_endpoint(state_directory)
        except FileNotFoundError, NotADirectoryError:
            raise not_running from None
        try:
            self._socket = _socket.socket(_get_address_family(address))
        except PermissionError as error:
            raise _make_access_error(error) from None
        self._reader = io.BufferedReader(_SocketReader(self._socket), 256 * 1024)
        try:
            self._socket.connect(address)
            self.send_line(endpoint.encode_client_hello({"secret": secret, "pid": str(os.getpid()), **hello}))
        except FileNotFoundError, ConnectionError:
            self.close()
            raise not_running from None
        except PermissionError as error:
            self.close()
            raise _make_access_error(error) from None

    @classmethod
    def connect_or_start(cls, state_directory: StateDirectory, hello: dict[str, str]) -> NodeConnection:
        """Connect to the node in `state_directory`, and start it first if it is not running."""
        attempt, service_start, deadline = None, None, time.monotonic() + _START_TIMEOUT_SECONDS
        while True:
            try:
                return cls(state_directory, hello)
            except NodeNotRunning:
                if time.monotonic() > deadline:
                    raise CoveyError(
                        "The node did not start.",
                        code="node_start_failed",
                        hint=f"See {state_directory.get_path(endpoint.LOG_FILE)}.",
                    ) from None
            if service_start is None and os.path.isdir(state_directory.get_path(endpoint.SERVICES_DIRECTORY)):
                from covey.client.service_start import ServiceStart

                service_start = ServiceStart(state_directory)
            is_service_starting = service_start is not None and service_start.poll()
            if not is_service_starting and (attempt is None or attempt.should_retry()):
                attempt = _StartAttempt(state_directory)
            time.sleep(0.005)

    def send_line(self, line: bytes) -> None:
        self._socket.sendall(line)

    def receive_line(self, timeout: float | None = None) -> bytes:
        """Return the next complete line, or b"" once the node has disconnected."""
        if self._socket.gettimeout() != timeout:
            self._socket.settimeout(timeout)
        try:
            line = self._reader.readline()
        except ConnectionError:
            return b""
        if line.startswith(endpoint.REJECTED_LINE_PREFIX):
            raise CoveyError(
                line.removeprefix(endpoint.REJECTED_LINE_PREFIX).decode().strip(), code="connection_rejected"
            )
        return line if line.endswith(b"\n") else b""

    def close(self) -> None:
        self._socket.close()


class _StartAttempt:
    """One attempt to start the node. Of several concurrent attempts, one takes the lock and the rest exit."""

    def __init__(self, state_directory: StateDirectory) -> None:
        import threading

        from covey.system import start_detached

        state_directory.ensure_exists()
        self._log_path = state_directory.get_path(endpoint.LOG_FILE)
        if os.path.exists(self._log_path) and os.path.getsize(self._log_path) > _MAX_LOG_BYTES:
            try:  # noqa: SIM105 - importing contextlib would slow every hook
                os.replace(self._log_path, f"{self._log_path}.old")
            # Another client has moved it or, on Windows, has it open.
            except FileNotFoundError, PermissionError:
                pass
        with open(os.open(self._log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
            self._log_offset = log.tell()
            self._process = start_detached(
                [sys.executable, "-P", "-m", "covey.daemon", state_directory.path], state_directory.path, log
            )
        self._started_at = time.monotonic()
        # Reap the child, so that it leaves no zombie.
        threading.Thread(target=self._process.wait, daemon=True).start()

    def should_retry(self) -> bool:
        """Return whether to start another process. Raise CoveyError if this one failed."""
        exit_status = self._process.returncode
        if exit_status is None:
            return False
        # The node that held the lock may have been shutting down.
        if exit_status in (0, endpoint.EXIT_ALREADY_RUNNING):
            return time.monotonic() - self._started_at > 1
        with open(self._log_path, "rb") as log:
            log.seek(self._log_offset)
            log_lines = log.read().decode(errors="replace").strip().splitlines()
        fallback_reason = log_lines[-1] if log_lines else f"it ended with status {exit_status}"
        reason = find_startup_error(log_lines) or fallback_reason
        import shutil

        # The disk is too full for the node to have logged the cause.
        if shutil.disk_usage(state_directory := os.path.dirname(self._log_path)).free < 100_000:
            reason = f"the disk that holds {state_directory} is full. Free some space."
        raise CoveyError(f"The node could not start: {reason}", code="node_start_failed")


def make_timeout_error() -> CoveyError:
    message = f"The node has not answered in {CALL_TIMEOUT_SECONDS} s."
    return CoveyError(message, code="node_timeout", hint="Is its process suspended?")


def _get_address_family(address: str | tuple[str, int]) -> int:
    if sys.platform != "win32" and isinstance(address, str):
        return _socket.AF_UNIX
    return _socket.AF_INET


def _make_access_error(error: PermissionError) -> CoveyError:
    return CoveyError(
        f"This process may not connect to the node's socket ({error.strerror}). A sandbox such as Codex's "
        "forbids that.",
        code="socket_denied",
        hint="Use Covey's MCP tools, which run outside the sandbox, or run this command outside it.",
    )


def find_startup_error(log_lines: list[str]) -> str:
    """Return the error in the last startup failure record of `log_lines`, or "" if there is none."""
    import json

    for line in reversed(log_lines):
        try:
            return str(json.loads(line)[endpoint.STARTUP_ERROR_FIELD])
        except ValueError, TypeError, KeyError:
            continue
    return ""
