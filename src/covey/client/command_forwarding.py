"""Has the running node execute a short command, so that this process imports neither click nor msgspec.

Those two imports take three times as long as Python's own start. `covey.cli.forwarded` is the other end.
"""

import os
import sys
import time

from covey.client.connection import CALL_TIMEOUT_SECONDS, NodeConnection, make_timeout_error
from covey.config import endpoint
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.system.streams import get_terminal_columns, writes_utf8

_FORWARDABLE_COMMANDS = ("get", "set", "say", "inbox", "task add", "task show", "task list")
"""Each of these uses its process only through `covey.cli.invocation`."""


def is_forwardable(arguments: list[str]) -> bool:
    return any(arguments[: len(words)] == words for words in map(str.split, _FORWARDABLE_COMMANDS))


def describe_time_zone() -> str:
    """Return a value that differs between two processes that would print different local times."""
    return f"{time.timezone} {time.altzone} {time.tzname}"


def forward_command(arguments: list[str]) -> str:
    """Exit with the command's status if the node runs it. Otherwise this process must run it.

    Return "" if the command has had no effect. If the node stopped during it, return the nonce of its ids.
    """
    if not (is_forwardable(arguments) and writes_utf8()):
        return ""
    try:
        hello = {"mode": "command", "folder": os.getcwd(), "environment": endpoint.encode_environment()}
        connection = NodeConnection(StateDirectory.from_environment(), hello)
    except CoveyError, OSError:
        return ""
    nonce, terminal_flags = os.urandom(4).hex(), f"{sys.stdout.isatty():d}{sys.stderr.isatty():d}"
    fields = [nonce, describe_time_zone(), str(get_terminal_columns()), terminal_flags, *arguments]
    try:
        _send_line(connection, os.fsencode("\0".join(fields)).hex().encode())
        return nonce if _relay_output(connection) else ""
    except TimeoutError:
        sys.exit(f"covey error: {make_timeout_error()}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # A normal exit would report the error again, when it flushes the stream.
        os._exit(1)
    except (CoveyError, OSError) as error:
        sys.exit(f"covey error: {error}")
    finally:
        connection.close()


def _relay_output(connection: NodeConnection) -> bool:
    """Print the output and exit. If the node gives neither, return whether it may have begun the command."""
    has_printed = False
    while True:
        line = connection.receive_line(CALL_TIMEOUT_SECONDS)
        kind, _, payload = line.rstrip().partition(b" ")
        if kind in (b"#stdout", b"#stderr"):
            stream = (sys.stdout if kind == b"#stdout" else sys.stderr).buffer
            stream.write(bytes.fromhex(payload.decode()))
            stream.flush()
            has_printed = True
        elif kind == b"#flush":
            _send_line(connection, b"")
        elif kind == b"#exit":
            sys.exit(int(payload))
        elif has_printed:
            raise CoveyError("The node stopped before the command had finished.")
        else:
            return line in (b"", endpoint.STOPPING_LINE)


def _send_line(connection: NodeConnection, line: bytes) -> None:
    try:  # noqa: SIM105 - importing contextlib would slow every command
        connection.send_line(line + b"\n")
    # The next read reports that the node has disconnected.
    except ConnectionError:
        pass
