import asyncio
import contextlib

import pytest
from mcp import Client

from covey.daemon.mcp.sdk_server import SdkServer
from covey.operations.base import Operation
from covey.operations.results import Result
from covey.tools.call_context import Reply

pytestmark = pytest.mark.anyio


class Greet(Operation[Result]):
    """Say hello."""

    operation_name = "greet"

    whom: str


async def handle_greet(node, caller, call):
    return Reply(Result(), f"Hello, {call.whom}.")


@contextlib.asynccontextmanager
async def connect_client(member, **options):
    caller = member.create_agent().caller
    with contextlib.closing(SdkServer(member.operations, lambda: caller, lambda *_: None)) as agent:
        async with Client(agent.server, **options) as client:
            yield client


async def list_tool_names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


async def test_client_is_notified_when_tool_list_changes(cluster):
    member, notifications = cluster.add_member("laptop"), asyncio.Queue()
    tools = member.operations
    async with (
        connect_client(member, mode="legacy", message_handler=notifications.put) as client,
        asyncio.timeout(10),
    ):
        assert client.server_capabilities.tools.list_changed
        assert "greet" not in await list_tool_names(client)

        tools.register_tools({Greet: handle_greet})
        assert (await notifications.get()).method == "notifications/tools/list_changed"
        assert (await list_tool_names(client))[-1] == "greet"
        assert (await client.call_tool("greet", {"whom": "Ada"})).content[0].text == "Hello, Ada."

        tools.unregister_tools([Greet], "Greeting is off.")
        assert (await notifications.get()).method == "notifications/tools/list_changed"
        assert "greet" not in await list_tool_names(client)
        result = await client.call_tool("greet", {"whom": "Ada"})
        assert (result.is_error, result.content[0].text) == (True, "Greeting is off.")
    assert tools.change_listeners == []


async def test_stateless_client_is_notified_on_listen_stream(cluster):
    member = cluster.add_member("laptop")
    async with connect_client(member) as client, client.listen(tools_list_changed=True) as changes:
        member.operations.register_tools({Greet: handle_greet})
        await asyncio.wait_for(anext(aiter(changes)), 10)
        assert "greet" in await list_tool_names(client)


async def test_optional_tools_are_per_node(cluster):
    cluster.add_member("one").operations.register_tools({Greet: handle_greet})
    async with connect_client(cluster.add_member("other")) as client:
        assert "greet" not in await list_tool_names(client)
