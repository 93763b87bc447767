"""One local client's connection: its seat and its line-based I/O."""

import asyncio
import contextlib
import os
from contextvars import ContextVar

import msgspec

from covey.config import endpoint
from covey.errors import CoveyError
from covey.git.checkout import find_checkout
from covey.node.agents.seats import Attachment, normalize_seat_name
from covey.node.node import Node
from covey.operations.codex import build_discovery_rejection, extract_thread_id
from covey.protocol.ops import Actor
from covey.tools.call_context import MODEL_PAGE_BYTES, UNLIMITED_BYTES, Caller
from covey.tools.mail import acknowledge_messages
from covey.tools.report_redaction import ReportRedactor


class ClientHello(msgspec.Struct):
    """The first line that a client sends on the local socket."""

    secret: str
    mode: str
    pid: int = 0
    seat: str = ""
    working_directory: str = msgspec.field(default="", name="folder")
    environment: str = ""
    """See `endpoint.encode_environment`. It is held only in memory."""
    attach: bool = False
    is_user: bool = msgspec.field(default=False, name="person")
    worker: bool = False
    command: bool = False
    """True for a `covey` command, whose advice names commands instead of tools."""
    guest: bool = False
    """True for a worker's child process. It acts as the named seat, to which the worker itself is attached.
    """


current_connection: ContextVar[ClientConnection] = ContextVar("current_connection")
"""The connection whose call is being handled."""


class ClientConnection:
    """An authenticated local client. Control lines are handled here, and the rest are returned by
    `read_line`.
    """

    def __init__(
        self,
        node: Node,
        hello: ClientHello,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._node = node
        self._hello = hello
        self._requested_seat = hello.seat and normalize_seat_name(hello.seat)
        self._reader = reader
        self._writer = writer
        self._caller: Caller | None = None
        self._is_guest = hello.guest and bool(hello.seat)
        self._should_attach = (hello.attach or hello.mode == "mcp") and not self._is_guest
        self._tracked_mail: list[int] = []
        current_connection.set(self)

    @property
    def pid(self) -> int:
        return self._hello.pid

    @property
    def working_directory(self) -> str:
        return self._hello.working_directory

    @property
    def worker_seat(self) -> str:
        return self._requested_seat if self._is_guest else ""

    def track_mail(self, caller: Caller, seqs: list[int]) -> None:
        """Mark the mail in `seqs` as in flight to a hook. Mail that is unconfirmed at disconnect is delivered
        again.
        """
        self._caller = caller
        self._tracked_mail += seqs
        caller.unacknowledged_seqs.update(seqs)

    def get_caller(self, client_name: str = "") -> Caller:
        """Return the client's identity. The first call assigns its seat, with `client_name` as the basis of a
        default name.
        """
        if self._caller is None:
            self._caller = self._assign_seat(client_name)
        return self._caller

    async def read_line(self) -> bytes:
        """Return the client's next line, or b"" once it has disconnected."""
        with contextlib.suppress(ConnectionError, ValueError):
            line = await self._reader.readline()
            while self._handle_control_line(line):
                line = await self._reader.readline()
            return line if line.endswith(b"\n") else b""
        return b""

    def write(self, lines: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(lines)

    async def drain(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._writer.drain()

    def release_seat(self) -> None:
        if self._caller is not None and self._caller.unacknowledged_seqs.intersection(self._tracked_mail):
            self._caller.unacknowledged_seqs.difference_update(self._tracked_mail)
            self._node.state.journal.notifier.notify_all()
        if self._caller is not None and self._should_attach:
            with contextlib.suppress(CoveyError):
                self._node.agents.seats.detach_seat(self._caller.seat)

    def _handle_control_line(self, line: bytes) -> bool:
        """Handle `line` and return True if it is a control line that the server must not see."""
        if line.startswith(endpoint.MAIL_LINE_PREFIX):
            with contextlib.suppress(CoveyError, msgspec.DecodeError):
                seqs = msgspec.json.decode(line.removeprefix(endpoint.MAIL_LINE_PREFIX), type=list[int])
                acknowledge_messages(self._node, self.get_caller(), seqs)
            return True
        if self._hello.mode != "mcp":
            return False
        if self._caller is None and (rejection := build_discovery_rejection(line)):
            self.write(rejection)
            return True
        if self._caller is not None and self._should_attach and (thread_id := extract_thread_id(line)):
            with contextlib.suppress(CoveyError):
                self._node.agents.seats.record_thread(self._caller.seat, thread_id)
        return False

    def _assign_seat(self, client_name: str) -> Caller:
        hello, seats = self._hello, self._node.agents.seats
        checkout = find_checkout(hello.working_directory)
        name = self._requested_seat or seats.generate_name(
            client_name, str(checkout.root) if checkout else hello.working_directory
        )
        attachment = Attachment(hello.pid, hello.working_directory, hello.worker, client_name)
        if self._should_attach:
            name = seats.attach_seat(name, attachment).name
        self.write(endpoint.SEAT_LINE_PREFIX + name.encode() + b"\n")
        return Caller(
            actor=Actor(self._node.id, name),
            working_directory=hello.working_directory,
            checkout=checkout,
            pid=hello.pid,
            is_user=hello.is_user,
            is_worker=hello.worker or self._is_guest,
            is_command=hello.command,
            page_bytes=MODEL_PAGE_BYTES if hello.mode == "mcp" else UNLIMITED_BYTES,
            redactor=ReportRedactor(
                endpoint.decode_environment(hello.environment),
                filter(None, [hello.working_directory, str(checkout.root) if checkout else ""]),
            ),
            unacknowledged_seqs=attachment.mail_in_flight,
            on_directory_changed=self._on_directory_changed,
        )

    def _on_directory_changed(self, directory: str) -> None:
        if self._should_attach:
            self._node.agents.seats.set_working_directory(self.get_caller().seat, directory)
        if self._hello.mode == "mcp":
            self.write(endpoint.DIRECTORY_LINE_PREFIX + os.fsencode(directory).hex().encode() + b"\n")
