import asyncio
import contextlib
import socket

import httpx2
import psutil
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from covey.operations.table import ListAgents, SendPeerMessage
from tests.support.machines import Machine, McpAgent
from tests.support.waiting import wait_until, wait_until_async

pytestmark = pytest.mark.anyio

INITIALIZE_PARAMS = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "curl", "version": "1"},
}
INITIALIZE = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": INITIALIZE_PARAMS}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("http"), "laptop", mcp_http_port=find_free_port())
    yield machine.start_node()
    machine.stop_node()


def create_http_client(laptop):
    token = (laptop.path / "mcp-http.token").read_text().strip()
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    return httpx2.AsyncClient(base_url=get_base_url(laptop), headers=headers, timeout=30, verify=False)


def get_base_url(laptop):
    return f"http://127.0.0.1:{laptop.env['COVEY_MCP_HTTP_PORT']}"


@contextlib.asynccontextmanager
async def connect_agent(laptop, path, **options):
    async with (
        create_http_client(laptop) as http,
        Client(streamable_http_client(get_base_url(laptop) + path, http_client=http), **options) as client,
    ):
        yield McpAgent(client)


async def open_session(http, path):
    http.headers["Mcp-Session-Id"] = (await http.post(path, json=INITIALIZE)).headers["mcp-session-id"]
    await http.post(path, json={"jsonrpc": "2.0", "method": "notifications/initialized"})


async def call_tool(http, path, request_id, tool, **arguments):
    request = {"jsonrpc": "2.0", "id": request_id, "method": "tools/call"}
    response = await http.post(path, json=request | {"params": {"name": tool, "arguments": arguments}})
    return response.json()["result"]["content"][0]["text"]


async def get_seat(agent):
    return (await agent.sync_health())["address"].partition("/")[2]


def list_tcp_listeners(machine):
    connections = psutil.Process(machine.get_status().pid).net_connections("tcp")
    return [connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_agents_have_separate_seats_tasks_and_mail(laptop, mode):
    async with (
        connect_agent(laptop, f"/mcp/ada-{mode}", mode=mode) as ada,
        connect_agent(laptop, f"/mcp/bob-{mode}", mode=mode) as bob,
    ):
        assert [await get_seat(ada), await get_seat(bob)] == [f"ada-{mode}", f"bob-{mode}"]
        await ada.create_task(title="Write it", task_id=mode)
        assert (await bob.next_task())["taskId"] == mode
        assert isinstance(await ada.next_task(), str)
        await bob.complete_task(task_id=mode, result="x" * 5_000_000)

        await ada.send_peer_message(node_id=f"bob-{mode}", message="Thanks")
        assert [mail["text"] for mail in await bob.read_messages()] == ["Thanks"]
        assert "unread" not in await bob.sync_health()


async def test_clients_sharing_url_get_separate_seats_and_release_them(laptop):
    async with connect_agent(laptop, "/mcp") as one, connect_agent(laptop, "/mcp") as other:
        seats = {await get_seat(one), await get_seat(other)}
        assert len(seats) == 2
    await wait_until_async(lambda: not seats & set(laptop.get_status().seats))


async def test_seat_is_reused_after_crash_but_not_while_in_use(laptop):
    async with (
        create_http_client(laptop) as crashed,
        create_http_client(laptop) as restarted,
        create_http_client(laptop) as duplicate,
    ):
        await open_session(crashed, "/mcp/cy")
        await open_session(restarted, "/mcp/cy")
        assert '/cy"' in await call_tool(restarted, "/mcp/cy", 1, "sync_health")
        async with restarted.stream("GET", "/mcp/cy"):
            await open_session(duplicate, "/mcp/cy")
            assert '/cy-2"' in await call_tool(duplicate, "/mcp/cy", 1, "sync_health")


async def test_mail_stays_unread_after_disconnect_or_cancellation(laptop):
    async with create_http_client(laptop) as http:
        await open_session(http, "/mcp/di")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call_tool(http, "/mcp/di", 1, "await_peer_event", mail_only=True), 0.3)
        await call_tool(http, "/mcp/di", 2, "sync_health")
        with laptop.open_client() as script:
            script.call(SendPeerMessage(node_id="di", message="Still here"))
        assert "Still here" in await call_tool(http, "/mcp/di", 3, "await_peer_event", mail_only=True)

        cancelled = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 3}}
        await http.post("/mcp/di", json=cancelled)
        assert "Still here" in await call_tool(http, "/mcp/di", 4, "await_peer_event", timeout_seconds=0)
        assert "No events" in await call_tool(http, "/mcp/di", 5, "await_peer_event", timeout_seconds=0)


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/mcp/eve", {"Authorization": ""}, 401),
        ("/mcp/eve", {"Authorization": "Bearer " + "x" * 43}, 401),
        ("/mcp/eve", {"Host": "rebound.example"}, 421),
        ("/mcp/eve", {"Origin": "https://page.example"}, 403),
        ("/mcp/eve", {"Origin": "null"}, 403),
        ("/mcp/eve", {"Content-Type": "text/plain"}, 400),
        ("/mcp/eve", {"Mcp-Session-Id": "from-before-a-restart"}, 404),
        ("/mcp/eve?folder=relative", {}, 400),
        ("/mcp/%00", {}, 400),
        ("/mcp", {"MCP-Protocol-Version": "2026-07-28"}, 400),
        ("/", {}, 404),
    ],
)
async def test_rejected_request_attaches_no_seat(laptop, path, headers, status):
    before = set(laptop.get_status().seats)
    async with create_http_client(laptop) as http:
        assert (await http.post(path, json=INITIALIZE, headers=headers)).status_code == status
    assert set(laptop.get_status().seats) <= before


def test_server_binds_only_loopback_and_token_file_is_private(laptop):
    assert [address.ip for address in list_tcp_listeners(laptop)] == ["127.0.0.1"]
    assert (laptop.path / "mcp-http.token").stat().st_mode & 0o077 == 0


async def test_server_is_opt_in_retries_busy_port_and_detaches_idle_agents(machine):
    desktop = machine("desktop", lease_idle_seconds=1).start_node()
    assert not (desktop.path / "mcp-http.token").exists()
    assert list_tcp_listeners(desktop) == []
    with socket.create_server(("127.0.0.1", 0)) as blocking_socket:
        desktop.env["COVEY_MCP_HTTP_PORT"] = port = str(blocking_socket.getsockname()[1])
        assert f"another program has TCP port {port}" in desktop.run_command("start").stderr
    wait_until(lambda: not desktop.get_status().problems)

    async with create_http_client(desktop) as http:
        await open_session(http, "/mcp/ada")
        await call_tool(http, "/mcp/ada", 1, "announce_self", role="builder")
        await wait_until_async(lambda: desktop.get_status().seats == [])
        with desktop.open_client() as script:
            assert not any(agent.live for agent in script.call(ListAgents()).agents)

        del http.headers["Mcp-Session-Id"]
        await open_session(http, "/mcp/ada")
        async with http.stream("GET", "/mcp/ada"):
            desktop.stop_node()
    log = (desktop.path / "node.log").read_text()
    assert "ERROR" not in log
    assert "Traceback" not in log


async def test_request_with_upgrade_header_keeps_its_body(laptop):
    async with create_http_client(laptop) as http:
        upgrade_headers = {"connection": "Upgrade", "upgrade": "h2c"}
        assert (
            "serverInfo" in (await http.post("/mcp/offering", json=INITIALIZE, headers=upgrade_headers)).text
        )
