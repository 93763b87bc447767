"""The state machine of one connection. Inputs are bytes and the time; outputs are the negotiated protocol,
frames and closure.

greeting --hello, another valid frame, or 5 s--> open --bye, an error, or idle timeout--> closed
"""

from collections.abc import Iterator
from typing import Literal

import msgspec

from covey.protocol.canonical_json import get_wire_size, parse_json
from covey.protocol.frames import (
    MAX_FRAME_SIZE,
    OLDEST_VERSION,
    VERSION,
    ByeFrame,
    Frame,
    HelloFrame,
    V4Frame,
    decode_frame,
)
from covey.protocol.hlc import SECOND_MS
from covey.protocol.identity import derive_node_id
from covey.protocol.labels import to_single_line
from covey.protocol.rate_limit import TokenBucket
from covey.protocol.validation import MalformedError

COVEY_CAPABILITY = "covey1"
BUNDLE_CAPABILITY = "bundle1"
CAPABILITIES = ("sig", "chunk", "addr", "presence", "task", COVEY_CAPABILITY, BUNDLE_CAPABILITY)

HELLO_TIMEOUT_MS = 5 * SECOND_MS
PING_INTERVAL_MS = 3 * SECOND_MS
IDLE_TIMEOUT_MS = 10 * SECOND_MS
# A UTF-16 unit takes up to three bytes of UTF-8.
_MAX_LINE_BYTES = 3 * MAX_FRAME_SIZE


class ProtocolSupport(msgspec.Struct, frozen=True):
    """The version range and capabilities that one side supports."""

    min: int = OLDEST_VERSION
    max: int = VERSION
    caps: tuple[str, ...] = CAPABILITIES


class NegotiatedProtocol(msgspec.Struct, frozen=True):
    """The version and capabilities that both sides use."""

    version: int
    caps: frozenset[str]
    epoch: str = ""

    @property
    def is_covey(self) -> bool:
        return COVEY_CAPABILITY in self.caps


class ConnectionClosed(msgspec.Struct, frozen=True):
    """The connection has ended for `reason`."""

    reason: str
    by_peer: bool = False


def negotiate_protocol(local: ProtocolSupport, remote: ProtocolSupport) -> NegotiatedProtocol | None:
    """Return what both `local` and `remote` support, or None if they share no version."""
    version = min(local.max, remote.max)
    if remote.min < 1 or remote.max < remote.min or version < max(local.min, remote.min):
        return None
    return NegotiatedProtocol(version, frozenset(local.caps) & frozenset(remote.caps))


def build_hello(own_node_id: str, epoch: str) -> HelloFrame:
    # Send no digest: equal digests can hide different timestamps and tags, and would make P2PA skip its
    # snapshot.
    return HelloFrame(min=OLDEST_VERSION, max=VERSION, node=own_node_id, caps=CAPABILITIES, epoch=epoch)


class ProtocolConnection:
    """Parses and validates one peer's byte stream. It performs no I/O."""

    def __init__(self, peer_key: str, now: int) -> None:
        self.state: Literal["greeting", "open", "closed"] = "greeting"
        self.negotiated = NegotiatedProtocol(OLDEST_VERSION, frozenset())
        self.invalid_line_count = 0
        self._peer_id = derive_node_id(peer_key)
        self._opened_at = self._last_received_at = now
        self._partial_line = bytearray()
        # Only invalid lines are rate-limited. Valid frames get backpressure: they are read no faster than
        # they commit.
        self._invalid_line_bucket = TokenBucket(600, per_second=100, now=now)
        self._invalid_byte_bucket = TokenBucket(8 * MAX_FRAME_SIZE, per_second=MAX_FRAME_SIZE, now=now)

    def receive_data(self, data: bytes, now: int) -> Iterator[NegotiatedProtocol | Frame | ConnectionClosed]:
        self._last_received_at = now
        start = 0
        while self.state != "closed" and (end := data.find(b"\n", start)) >= 0:
            line = data[start:end]
            if self._partial_line:
                line, self._partial_line = bytes(self._partial_line) + line, bytearray()
            start = end + 1
            yield from self._receive_line(line, now)
        if self.state != "closed":
            self._partial_line += data[start:]
            if len(self._partial_line) > _MAX_LINE_BYTES:
                yield self._mark_closed("oversized")

    def build_bye(self, reason: str, detail: str = "") -> ByeFrame:
        return ByeFrame(v=self.negotiated.version, reason=reason, detail=detail or msgspec.UNSET)

    def reset_idle_timer(self, now: int) -> None:
        """Reset the idle timer. The peer is not idle while its frames are still being processed."""
        self._last_received_at = now

    def check_timeouts(self, now: int) -> NegotiatedProtocol | ConnectionClosed | None:
        # A clock that is set back must not postpone these deadlines.
        self._opened_at, self._last_received_at = min(self._opened_at, now), min(self._last_received_at, now)
        if self.state == "greeting" and now - self._opened_at >= HELLO_TIMEOUT_MS:
            self.state = "open"
            return self.negotiated
        if (
            self.state == "open"
            and self.negotiated.is_covey
            and now - self._last_received_at > IDLE_TIMEOUT_MS
        ):
            return self._mark_closed("timeout")
        return None

    def _receive_line(self, line: bytes, now: int) -> Iterator[NegotiatedProtocol | Frame | ConnectionClosed]:
        if len(line) > MAX_FRAME_SIZE and get_wire_size(line.strip()) > MAX_FRAME_SIZE:
            yield self._mark_closed("oversized")
            return
        try:
            fields = parse_json(line)
            version = fields.get("v") if isinstance(fields, dict) else None
            if isinstance(version, int | float) and version > VERSION:
                yield self._mark_closed("version-mismatch")
                return
            frame = decode_frame(fields)
        except ValueError, MalformedError:
            self.invalid_line_count += bool(line.strip())
            frame = None
        if isinstance(frame, ByeFrame):
            yield self._mark_closed(to_single_line(frame.reason), by_peer=True)
        elif isinstance(frame, HelloFrame) and self.state == "greeting":
            yield self._handle_hello(frame)
        elif frame is not None and self._is_expected(frame):
            if self.state == "greeting":
                self.state = "open"
                yield self.negotiated
            yield frame
        elif not (
            self._invalid_line_bucket.try_consume(1, now)
            and self._invalid_byte_bucket.try_consume(len(line), now)
        ):
            yield self._mark_closed("rate-limit")

    def _is_expected(self, frame: Frame) -> bool:
        return not isinstance(frame, HelloFrame) and (self.negotiated.is_covey or isinstance(frame, V4Frame))

    def _handle_hello(self, hello: HelloFrame) -> NegotiatedProtocol | ConnectionClosed:
        if hello.node != self._peer_id:
            return self._mark_closed("malformed")
        negotiated = negotiate_protocol(ProtocolSupport(), ProtocolSupport(hello.min, hello.max, hello.caps))
        if negotiated is None:
            return self._mark_closed("version-mismatch")
        self.state = "open"
        self.negotiated = msgspec.structs.replace(negotiated, epoch=hello.epoch or "")
        return self.negotiated

    def _mark_closed(self, reason: str, by_peer: bool = False) -> ConnectionClosed:
        self.state = "closed"
        self._partial_line = bytearray()
        return ConnectionClosed(reason, by_peer)
