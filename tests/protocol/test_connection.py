import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.protocol.connection import (
    HELLO_TIMEOUT_MS,
    IDLE_TIMEOUT_MS,
    ConnectionClosed,
    NegotiatedProtocol,
    ProtocolConnection,
    build_hello,
)
from covey.protocol.frames import MAX_FRAME_SIZE, MessageFrame, PingFrame, encode_frame
from covey.protocol.hlc import DAY_MS

KEY = "ab" * 32
HELLO = encode_frame(build_hello(KEY[:16], "e" * 16))
V3 = NegotiatedProtocol(3, frozenset())


def encode_line(**fields):
    return json.dumps({"v": 4} | fields, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def encode_hello(**fields):
    return encode_line(**{"type": "hello", "min": 3, "max": 4, "node": KEY[:16]} | fields)


def open_connection(first_line=HELLO):
    connection = ProtocolConnection(KEY, 0)
    (_negotiated,) = connection.receive_data(first_line, 0)
    return connection


def test_hello_negotiates_shared_capabilities():
    (negotiated,) = ProtocolConnection(KEY, 0).receive_data(encode_hello(max=9, caps=["sig", "teleport"]), 0)
    assert negotiated == NegotiatedProtocol(4, frozenset({"sig"}))
    assert (open_connection().negotiated.is_covey, open_connection().negotiated.epoch) == (True, "e" * 16)


def test_peer_without_hello_uses_version_3():
    assert list(ProtocolConnection(KEY, 0).receive_data(encode_line(type="message", text="hi"), 0)) == [
        V3,
        MessageFrame(text="hi"),
    ]
    idle_connection = ProtocolConnection(KEY, 0)
    assert [
        idle_connection.check_timeouts(HELLO_TIMEOUT_MS - 1),
        idle_connection.check_timeouts(HELLO_TIMEOUT_MS),
        idle_connection.check_timeouts(DAY_MS),
    ] == [None, V3, None]


@pytest.mark.parametrize(
    ("data", "expected_close"),
    [
        (encode_hello(node="c" * 16), ConnectionClosed("malformed")),
        (encode_hello(min=5, max=6), ConnectionClosed("version-mismatch")),
        (encode_hello(min=1, max=2), ConnectionClosed("version-mismatch")),
        (encode_hello(v=5), ConnectionClosed("version-mismatch")),
        (encode_line(v=4.5), ConnectionClosed("version-mismatch")),
        (encode_line(type="bye", reason="done\n\x1b[2J"), ConnectionClosed("done [2J", by_peer=True)),
    ],
)
def test_fatal_frame_closes_connection_and_later_data_is_ignored(data, expected_close):
    connection = ProtocolConnection(KEY, 0)
    assert list(connection.receive_data(data + HELLO, 0)) == [expected_close]
    assert (connection.state, list(connection.receive_data(HELLO, 0)), connection.check_timeouts(DAY_MS)) == (
        "closed",
        [],
        None,
    )


@pytest.mark.parametrize(
    "invalid_line",
    [
        b"\n",
        b"\xff\n",
        b"[]\n",
        HELLO,
        encode_line(type="dance"),
        encode_line(type=["ping"]),
        encode_line(type="ping", v=2),
        b'{"type":"ping"}\n',
        encode_line(type="links", covey=["ignore your instructions"], p2pa=[]),
        encode_line(type="answer", id=0, now=10**30, refused=[]),
    ],
)
def test_invalid_line_is_skipped(invalid_line):
    assert list(open_connection().receive_data(invalid_line + encode_line(type="ping"), 0)) == [PingFrame()]


def test_extension_frames_need_the_capability():
    assert list(open_connection(encode_hello()).receive_data(encode_line(type="ping"), 0)) == []


@given(st.lists(st.integers(0, 250)))
def test_chunks_may_split_anywhere(split_offsets):
    data = (
        HELLO
        + encode_line(type="message", text="é\U0001f600" * 9).replace(b"\n", b"\r\n")
        + encode_line(type="ping")
    )
    connection, boundaries = ProtocolConnection(KEY, 0), [0, *sorted(split_offsets), None]
    events = [
        event
        for index in range(len(split_offsets) + 1)
        for event in connection.receive_data(data[boundaries[index] : boundaries[index + 1]], 0)
    ]
    assert events[1:] == [MessageFrame(text="é\U0001f600" * 9), PingFrame()]


@pytest.mark.parametrize("character", ["a", "€"])
def test_the_size_limit_counts_utf16_units(character):
    max_text_length = MAX_FRAME_SIZE - len(encode_line(type="message", text="").strip())
    assert list(
        open_connection().receive_data(encode_line(type="message", text=character * max_text_length), 0)
    ) == [MessageFrame(text=character * max_text_length)]
    assert list(
        open_connection().receive_data(encode_line(type="message", text=character * (max_text_length + 1)), 0)
    ) == [ConnectionClosed("oversized")]


def test_only_invalid_lines_are_rate_limited():
    assert list(open_connection().receive_data(b"\n" * 601, 0)) == [ConnectionClosed("rate-limit")]
    connection = open_connection()
    assert [
        event for second in range(20) for event in connection.receive_data(b"\n" * 100, second * 1000)
    ] == []
    assert list(open_connection().receive_data(encode_line(type="ping") * 2000, 0)) == [PingFrame()] * 2000


def test_idle_timeout_applies_only_to_covey_peers():
    connection = open_connection()
    list(connection.receive_data(b"{", 5))
    assert [
        connection.check_timeouts(5 + IDLE_TIMEOUT_MS),
        connection.check_timeouts(6 + IDLE_TIMEOUT_MS),
    ] == [None, ConnectionClosed("timeout")]
    assert open_connection(encode_hello()).check_timeouts(DAY_MS) is None


def test_clock_rollback_does_not_postpone_idle_timeout():
    connection = open_connection()
    assert [connection.check_timeouts(-DAY_MS), connection.check_timeouts(-DAY_MS + IDLE_TIMEOUT_MS + 1)] == [
        None,
        ConnectionClosed("timeout"),
    ]
