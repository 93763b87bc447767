"""An RPC client that calls operations on the node without MCP."""

import contextlib
import os
from types import TracebackType
from typing import Any, Self, cast

import msgspec

from covey.client.connection import NodeConnection
from covey.config import endpoint
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.base import Operation
from covey.operations.rpc import Request, Response
from covey.protocol.canonical_json import encode_compact, parse_json_as


class NodeGone(CoveyError):
    """The node stopped during a call, which may or may not have taken effect."""

    code = "node_gone"

    def __init__(self, *, call_was_sent: bool = True, was_stopped: bool = False) -> None:
        super().__init__("The node stopped during the call, which may or may not have taken effect.")
        self.call_was_sent = call_was_sent
        self.was_stopped = was_stopped
        """True if the node shut down on request, and False if it crashed."""


class ForwardedProcess(msgspec.Struct):
    """A process for which the node runs a command. `environment` is from `endpoint.encode_environment`."""

    state_directory: StateDirectory
    pid: int
    working_directory: str
    environment: str


class RpcReply[Outcome](msgspec.Struct):
    """An operation's result, its text form, and the sequence numbers of the messages that it delivers."""

    result: Outcome
    text: str
    message_seqs: list[int]


class RpcClient:
    """One RPC connection to the node. Not thread-safe."""

    def __init__(
        self,
        state_directory: StateDirectory,
        seat: str = "",
        *,
        attach: bool = False,
        is_user: bool = False,
        is_worker: bool = False,
        is_command: bool = False,
        working_directory: str | None = None,
        forwarded_process: ForwardedProcess | None = None,
        start_node: bool = True,
    ) -> None:
        self.seat = seat
        """The seat's name. The first response updates it if the node added a numeric suffix."""
        self._forwarded_process = forwarded_process
        self._is_user = is_user
        self._sent_environment = ""
        flags = {"attach": attach, "person": is_user, "worker": is_worker, "command": is_command}
        hello = {"mode": "calls", "seat": seat, "folder": working_directory or os.getcwd()}
        hello |= {name: "1" for name, is_set in flags.items() if is_set}
        if forwarded_process:
            hello["pid"] = str(forwarded_process.pid)
        self._connection = (NodeConnection.connect_or_start if start_node else NodeConnection)(
            state_directory, hello
        )

    def call[Outcome](self, operation: Operation[Outcome], timeout: float | None = None) -> Outcome:
        """Run `operation`, mark the messages that it delivers as read, and return its result."""
        reply = self.send_request(operation, timeout)
        self.acknowledge_reply(reply)
        return reply.result

    def send_request[Outcome](
        self, operation: Operation[Outcome], timeout: float | None = None, max_list_bytes: int | None = None
    ) -> RpcReply[Outcome]:
        """Like `call`, but messages in the reply stay unread until `acknowledge_reply`."""
        request = Request(operation.get_name(), msgspec.to_builtins(operation), max_list_bytes)
        if operation.redacted_fields or (operation.agent_redacted_fields and not self._is_user):
            process = self._forwarded_process
            environment = process.environment if process else endpoint.encode_environment()
            request.environment = environment if environment != self._sent_environment else None
        line = encode_compact(request) + b"\n"
        if len(line) >= endpoint.MAX_LINE_BYTES:
            raise CoveyError(
                f"The call is over {endpoint.MAX_LINE_BYTES // 2**20} MiB and was not made.",
                code="limit_exceeded",
                details={"limit": endpoint.MAX_LINE_BYTES},
            )
        was_sent = False
        # If the node has disconnected, the lines that it sent before that are read below.
        with contextlib.suppress(ConnectionError):
            self._connection.send_line(line)
            was_sent = True
        while (line := self._connection.receive_line(timeout)).startswith(endpoint.SEAT_LINE_PREFIX):
            self.seat = line.removeprefix(endpoint.SEAT_LINE_PREFIX).decode().strip()
        if line in (b"", endpoint.STOPPING_LINE):
            raise NodeGone(call_was_sent=was_sent, was_stopped=bool(line))
        response: Response[Outcome] = parse_json_as(line, cast(Any, Response)[operation.get_result_type()])
        if response.error:
            raise response.error.to_error()
        self._sent_environment = request.environment or self._sent_environment
        return RpcReply(cast(Outcome, response.result), response.text, response.mail)

    def acknowledge_reply[Outcome](self, reply: RpcReply[Outcome]) -> None:
        self.mark_read(reply.message_seqs)

    def mark_read(self, message_seqs: list[int]) -> None:
        if message_seqs:
            # On failure the messages stay unread, and are delivered again.
            with contextlib.suppress(ConnectionError):
                self._connection.send_line(endpoint.MAIL_LINE_PREFIX + encode_compact(message_seqs) + b"\n")

    def wait_for_disconnect(self, timeout: float) -> None:
        while self._connection.receive_line(timeout):
            pass

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, exception_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
