"""Runs, inside the node, a command that `covey.client.command_forwarding` sent."""

import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, override

import click

from covey.cli.invocation import Invocation, LocalProcessRequired, current_invocation
from covey.cli.main import load_command
from covey.cli.output import format_error
from covey.client.command_forwarding import describe_time_zone, is_forwardable
from covey.client.connection import NodeNotRunning
from covey.client.rpc import ForwardedProcess, NodeGone
from covey.config import endpoint
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

    from covey.daemon.rpc.connection import ClientHello

_MAX_BUFFERED_BYTES = 256 * 1024


class _Output:
    """The lines for the client, in order. `exchange` sends some, and waits for the client's reply."""

    def __init__(self, exchange: Callable[[bytes], None]) -> None:
        self.lines = bytearray()
        self._exchange = exchange

    def open_stream(self, name: bytes, *, is_terminal: bool) -> io.TextIOWrapper:
        buffer = io.BufferedWriter(_Stream(self, name, is_terminal))
        return io.TextIOWrapper(buffer, encoding="utf-8", errors="replace")

    def wait_until_printed(self) -> None:
        self._exchange(bytes(self.lines) + b"#flush\n")
        self.lines.clear()


class _Stream(io.RawIOBase):
    def __init__(self, output: _Output, name: bytes, is_terminal: bool) -> None:
        self._output = output
        self._name = name
        self._is_terminal = is_terminal

    @override
    def writable(self) -> bool:
        return True

    @override
    def isatty(self) -> bool:
        return self._is_terminal

    @override
    def write(self, data: ReadableBuffer) -> int:
        content = bytes(data)
        self._output.lines += b"#%b %b\n" % (self._name, content.hex().encode())
        if len(self._output.lines) > _MAX_BUFFERED_BYTES:
            self._output.wait_until_printed()
        return len(content)


def run_forwarded_command(
    state_directory: StateDirectory, hello: ClientHello, request: bytes, exchange: Callable[[bytes], None]
) -> bytes:
    """Run the command in `request`, in a thread of its own. Return its last lines for the client."""
    nonce, time_zone, columns, terminal_flags, *arguments = os.fsdecode(
        bytes.fromhex(request.decode())
    ).split("\0")
    if time_zone != describe_time_zone() or not is_forwardable(arguments):
        return b"#local\n"
    output = _Output(exchange)
    invocation = Invocation(
        environment=endpoint.decode_environment(hello.environment),
        stdout=output.open_stream(b"stdout", is_terminal=terminal_flags[0] == "1"),
        stderr=output.open_stream(b"stderr", is_terminal=terminal_flags[1] == "1"),
        terminal_columns=int(columns),
        nonce=nonce,
        forwarded_process=ForwardedProcess(
            state_directory, hello.pid, hello.working_directory, hello.environment
        ),
        wait_until_printed=output.wait_until_printed,
    )
    current_invocation.set(invocation)
    name, *options = arguments
    try:
        command = load_command(name)
        # Without a help option, `--help` is a usage error too, which only the command's own process prints.
        with command.make_context(name, options, help_option_names=[]) as context:
            status = command.invoke(context) or 0
    except LocalProcessRequired, click.ClickException:
        return b"#local\n"
    except NodeGone, NodeNotRunning:
        return endpoint.STOPPING_LINE
    except CoveyError as error:
        click.echo(format_error(error), invocation.stderr)
        status = 1
    return bytes(output.lines) + b"#exit %d\n" % status
