"""Discovery of the running node, and the local client handshake. Imports little, because the MCP proxy loads
it.

The node writes its address and a secret to a file that only its owner can read. A client's first line repeats
the secret and identifies the client. After that, lines that start with `#` are control lines, and all others
are MCP or RPC messages.
"""

import os

from covey.config.state_directory import StateDirectory

ENDPOINT_FILE = "node.endpoint"
OWNER_FILE = "node.directory"
"""Holds the path of the directory in which the node last ran. In a copy, that is the original's path."""
OPTIONAL_TOOLS_FILE = "node.tools"
"""Lists the optional tools that the node last offered, for a proxy that answers while it starts."""
DATABASE_FILE = "covey.db"
LOCK_FILE = "node.lock"
LOG_FILE = "node.log"
SERVICES_DIRECTORY = "services"
"""Has a subdirectory for each service that `covey service` installed."""
STARTUP_ERROR_FIELD = "startup_error"
"""A node that cannot start logs a JSON line with the cause in this field, for the client that started it."""
EXIT_ALREADY_RUNNING = 75
"""The exit status of a node that found another node running in its state directory."""

MAX_LINE_BYTES = 64 * 1024 * 1024

SEAT_LINE_PREFIX = b"#seat "
"""Sent by the node: the seat assigned to this client, which it requests again after a restart."""
DIRECTORY_LINE_PREFIX = b"#directory "
"""Sent by the node: the client's new working directory in hex, which it also gives again after a restart."""
MAIL_LINE_PREFIX = b"#mail "
"""Sent by the node after a result that contains messages. The client echoes it once the agent has the result.
"""
STOPPING_LINE = b"#stopping\n"
REJECTED_LINE_PREFIX = b"#refused "

_HELLO_MAGIC = b"covey1"


def find_original_directory(state_directory: StateDirectory) -> str | None:
    """Return the path that `state_directory` was copied or moved from since a node last ran in it, if any."""
    try:
        with open(state_directory.get_path(OWNER_FILE), "rb") as file:
            path = os.fsdecode(file.read())
    except FileNotFoundError, NotADirectoryError:
        return None
    is_same = path == state_directory.path or (
        os.path.isdir(path) and os.path.samefile(path, state_directory.path)
    )
    return None if is_same else path


def read_endpoint(state_directory: StateDirectory) -> tuple[str | tuple[str, int], str]:
    """Return the node's socket path or loopback address, and its secret."""
    with open(state_directory.get_path(ENDPOINT_FILE), "rb") as file:
        secret, _, address = os.fsdecode(file.read()).partition("\n")
    return ("127.0.0.1", int(address)) if address.isdigit() else address, secret


def read_optional_tool_names(state_directory: StateDirectory) -> list[str]:
    try:
        with open(state_directory.get_path(OPTIONAL_TOOLS_FILE), encoding="ascii", errors="replace") as file:
            return file.read().split()
    except OSError:
        return []


def encode_endpoint(address: str | int, secret: str) -> bytes:
    return os.fsencode(f"{secret}\n{address}")


def encode_environment() -> str:
    """Return this process's environment as one string, from which the node learns what to redact."""
    return "\0".join(map("=".join, os.environ.items()))


def decode_environment(encoded: str) -> dict[str, str]:
    return {name: value for name, _, value in (entry.partition("=") for entry in encoded.split("\0")) if name}


def encode_client_hello(fields: dict[str, str]) -> bytes:
    pairs = (f"{name}={os.fsencode(value).hex()}".encode() for name, value in fields.items() if value)
    return b" ".join([_HELLO_MAGIC, *pairs]) + b"\n"


def decode_client_hello(line: bytes) -> dict[str, str]:
    """Return the fields of a client's first line. Raise ValueError if `line` is not a client hello."""
    magic, *pairs = line.split()
    if magic != _HELLO_MAGIC:
        raise ValueError("not a Covey client")
    return {name: os.fsdecode(bytes.fromhex(value)) for name, value in (p.decode().split("=") for p in pairs)}
