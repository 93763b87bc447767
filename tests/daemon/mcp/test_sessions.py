"""The sessions on the local socket, compared with the MCP SDK's server, which the HTTP transport runs."""

import asyncio
import contextlib
import json
from pathlib import Path

import anyio
import mcp_types
import psutil
import pytest
from mcp.server.runner import serve_dual_era_loop
from mcp.shared.message import SessionMessage
from mcp_types import version

from covey.daemon.mcp.sdk_server import SdkServer
from covey.daemon.mcp.socket_transport import serve_mcp
from covey.daemon.rpc.connection import ClientConnection, ClientHello
from covey.operations import mcp
from covey.operations.base import Operation
from covey.operations.results import Result
from covey.tools.call_context import Reply
from tests.support.raw_mcp import RawMcpClient
from tests.support.virtual_time import anyio_backend  # noqa: F401

CLIENT_INFO = {"name": "test", "version": "1"}
EVENTS = {"uri": "covey://events"}
COMMON_REQUESTS = [
    ("tools/list", {}),
    ("tools/call", {"name": "list_claims"}),
    ("tools/call", {"name": "list_claims", "arguments": None}),
    ("tools/call", {"name": "pull_context", "arguments": {"unknown": 1}}),
    ("tools/call", {"name": "absent"}),
    ("tools/call", {"name": "list_claims", "arguments": []}),
    ("tools/call", {}),
    ("resources/list", {}),
    ("resources/templates/list", {}),
    ("resources/read", EVENTS),
    ("resources/read", {"uri": "covey://absent"}),
    ("resources/read", {}),
    ("resources/subscribe", EVENTS),
    ("resources/subscribe", {"uri": "covey://absent"}),
    ("resources/unsubscribe", EVENTS),
    ("server/discover", {}),
    ("prompts/list", {}),
    ("logging/setLevel", {"level": "info"}),
    ("ping", {}),
    ("absent", {}),
]


class Greet(Operation[Result]):
    """Say hello."""

    operation_name = "greet"


async def handle_greet(node, caller, call):
    return Reply(Result(), "Hello.")


class QueueWriter:
    """Stands in for the socket's `StreamWriter`, which the virtual-time event loop cannot provide."""

    def __init__(self):
        self.messages = asyncio.Queue()

    def write(self, data):
        for line in data.splitlines():
            if not line.startswith(b"#"):
                self.messages.put_nowait(json.loads(line))

    def is_closing(self):
        return False

    async def drain(self):
        pass


@contextlib.asynccontextmanager
async def open_socket_session(member):
    """Yield the coroutine functions that send a message to the session and receive one from it."""
    reader, writer = asyncio.StreamReader(), QueueWriter()
    connection = ClientConnection(member.operations.node, ClientHello("", "mcp"), reader, writer)

    async def send_message(message):
        reader.feed_data(json.dumps(message).encode() + b"\n")

    server_task = asyncio.create_task(serve_mcp(member.operations, connection))
    yield send_message, writer.messages.get
    reader.feed_eof()
    await server_task


@contextlib.asynccontextmanager
async def open_sdk_session(member):
    caller = member.create_agent().caller
    to_server, server_input = anyio.create_memory_object_stream(100)
    server_output, from_server = anyio.create_memory_object_stream(100)

    async def send_message(message):
        await to_server.send(SessionMessage(mcp_types.jsonrpc_message_adapter.validate_python(message)))

    async def receive_message():
        message = (await from_server.receive()).message
        return message.model_dump(mode="json", by_alias=True, exclude_none=True)

    server = SdkServer(member.operations, lambda: caller, lambda *_: None)
    with contextlib.closing(server), from_server, server_input:
        server_task = asyncio.create_task(
            serve_dual_era_loop(server.server, server_input, server_output, lifespan_state={})
        )
        with to_server:
            yield send_message, receive_message
        await server_task


async def record_transcript(open_session, member, steps):
    """Run `steps`, each a request, a notification or a function, and return the messages after each."""
    transcript = []
    async with open_session(member) as (send_message, receive_message):
        for request_id, step in enumerate(steps):
            if callable(step):
                await step(member)
            else:
                id_field = {} if step[0].startswith("notifications/") else {"id": request_id}
                await send_message({"jsonrpc": "2.0", "method": step[0], "params": step[1], **id_field})
            with contextlib.suppress(TimeoutError):
                while message := await asyncio.wait_for(receive_message(), 1):
                    # The wording of an error is free.
                    transcript.append((request_id, message.get("error", {}).get("code") or message))
    return transcript


async def assert_same_transcripts(cluster, steps):
    expected = await record_transcript(open_sdk_session, cluster.add_member("sdk"), steps)
    actual = await record_transcript(open_socket_session, cluster.add_member("socket"), steps)
    assert actual == expected
    return [message["method"] for _, message in actual if isinstance(message, dict) and "method" in message]


async def add_tool(member):
    member.operations.register_tools({Greet: handle_greet})


async def write_value(member):
    await member.create_agent("writer").push_context(key="news", value=1)


def build_meta(protocol_version):
    return {
        "_meta": {
            mcp_types.PROTOCOL_VERSION_META_KEY: protocol_version,
            mcp_types.CLIENT_CAPABILITIES_META_KEY: {},
            mcp_types.CLIENT_INFO_META_KEY: CLIENT_INFO,
        }
    }


def test_protocol_versions_are_those_of_sdk():
    assert mcp.HANDSHAKE_VERSIONS == version.HANDSHAKE_PROTOCOL_VERSIONS
    assert mcp.STATELESS_VERSIONS == version.MODERN_PROTOCOL_VERSIONS


@pytest.mark.anyio
@pytest.mark.parametrize("protocol_version", [*mcp.HANDSHAKE_VERSIONS, "2099-01-01"])
async def test_handshake_session_matches_sdk(cluster, protocol_version):
    steps = [
        ("ping", {}),
        ("tools/list", {}),
        ("initialize", {}),
        ("initialize", {"protocolVersion": protocol_version, "capabilities": {}, "clientInfo": CLIENT_INFO}),
        ("notifications/initialized", {}),
        *COMMON_REQUESTS,
        ("resources/subscribe", EVENTS),
        write_value,
        add_tool,
        ("tools/list", {}),
    ]
    assert await assert_same_transcripts(cluster, steps) == [
        "notifications/resources/updated",
        "notifications/tools/list_changed",
    ]


@pytest.mark.anyio
@pytest.mark.parametrize("protocol_version", mcp.STATELESS_VERSIONS)
async def test_stateless_session_matches_sdk(cluster, protocol_version):
    meta = build_meta(protocol_version)
    subscription_filter = {"toolsListChanged": True, "resourceSubscriptions": [EVENTS["uri"]]}
    steps = [
        ("subscriptions/listen", {"notifications": subscription_filter} | meta),
        *((method, params | meta) for method, params in COMMON_REQUESTS),
        ("tools/list", build_meta("2099-01-01")),
        ("tools/list", {}),
        ("subscriptions/listen", meta),
        write_value,
        add_tool,
        ("notifications/cancelled", {"requestId": 0}),
        write_value,
    ]
    assert await assert_same_transcripts(cluster, steps) == [
        "notifications/subscriptions/acknowledged",
        "notifications/resources/updated",
        "notifications/tools/list_changed",
    ]


@pytest.mark.skipif(not psutil.LINUX, reason="lists the node's shared libraries")
def test_node_serves_stdio_client_without_loading_sdk(machine):
    laptop = machine()
    with RawMcpClient(laptop) as client:
        assert client.get_seat()
        libraries = psutil.Process(laptop.get_status().pid).memory_maps()
    packages = {Path(library.path).parent.name for library in libraries}
    assert {"msgspec", "pydantic_core"} & packages == {"msgspec"}
