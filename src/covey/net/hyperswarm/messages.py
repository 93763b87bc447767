"""The protocol between the node and bridge.cjs: a header, then a body that is JSON except in DATA."""

import enum
import struct

import msgspec

HEADER = struct.Struct(">BII")
"""The kind, the stream (0 for none) and the body's length."""

WINDOW_BYTES = 1024 * 1024
"""Bytes that either side may send on a stream ahead of the other's CREDIT."""

EXIT_NOT_INSTALLED = 3
"""The bridge's exit status when Node.js cannot resolve version 4 of `hyperswarm`."""


class MessageKind(enum.IntEnum):
    """The first byte of a message's header."""

    # To the bridge.
    START = 0
    POLICY = 1
    DIAL = 2
    LOOK_UP = 3
    # From the bridge.
    OPENED = 4
    FOUND = 5
    REFUSED = 6
    ONLINE = 7
    FAULT = 8
    # Either way, for one stream.
    DATA = 9
    CREDIT = 10
    CLOSE = 11


class StartMessage(msgspec.Struct, frozen=True):
    """The bridge's identity and DHT configuration."""

    seed: str
    discovery_key: str
    bootstrap: tuple[str, ...] | None
    """None for the public DHT."""
    host: str


class PolicyMessage(msgspec.Struct, frozen=True):
    """Which peers the bridge accepts."""

    allowed: frozenset[str]
    open: bool
    announce: bool
    """Whether to be listed under the discovery key."""


class OpenedMessage(msgspec.Struct, frozen=True):
    """Reports a new stream and its peer's key."""

    key: str
    dialled: bool


def encode_message(kind: MessageKind, stream_id: int = 0, value: object = None) -> bytes:
    body = value if isinstance(value, bytes) else msgspec.json.encode(value)
    return HEADER.pack(kind, stream_id, len(body)) + body
