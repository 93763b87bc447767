"""Clients that start `covey mcp` outside the user's repository, as VS Code and Claude Desktop do."""

import json

import pytest
from mcp_types import ErrorData, ListRootsResult, Root

from covey.operations.table import CreateTask
from tests.support.raw_mcp import RawMcpClient
from tests.support.repositories import create_repository
from tests.support.tool_client import ToolError

each_protocol = pytest.mark.parametrize("mode", ["legacy", "auto"])


@pytest.fixture
def laptop(machine, tmp_path):
    """A node with one task in each of two repositories. A task's id is its repository's name."""
    laptop = machine().start_node()
    for name, directory in (("app", "my app"), ("library", "library")):
        repository = create_repository(tmp_path / directory)
        with laptop.open_client(working_directory=str(repository)) as client:
            client.call(CreateTask(title=name, task_id=name))
    return laptop


def create_roots_callback(*directories):
    async def list_roots(context):
        return ListRootsResult(roots=[Root(uri=directory.as_uri()) for directory in directories])

    return list_roots


async def lease_next_task(agent):
    text = await agent.call_tool("next_task")
    return None if text.startswith("No work") else json.loads(text)["taskId"]


@pytest.mark.anyio
@each_protocol
async def test_agent_is_offered_tasks_of_first_root_that_is_in_repository(laptop, tmp_path, mode):
    list_roots = create_roots_callback(
        tmp_path / "absent", tmp_path, tmp_path / "my app", tmp_path / "library"
    )
    async with laptop.connect_agent(mode=mode, list_roots_callback=list_roots) as agent:
        assert [await lease_next_task(agent), await lease_next_task(agent)] == ["app", None]


@pytest.mark.anyio
@each_protocol
async def test_roots_do_not_override_repository_in_which_server_started(laptop, tmp_path, mode):
    list_roots = create_roots_callback(tmp_path / "my app")
    async with laptop.connect_agent(
        cwd=tmp_path / "library", mode=mode, list_roots_callback=list_roots
    ) as agent:
        assert await lease_next_task(agent) == "library"


@pytest.mark.anyio
async def test_call_succeeds_if_client_fails_to_list_roots(laptop):
    async def list_roots(context):
        return ErrorData(code=-32603, message="No workspace")

    async with laptop.connect_agent(mode="legacy", list_roots_callback=list_roots) as agent:
        assert "You are in no repository" in await agent.call_tool("next_task")


def test_agent_follows_changed_roots(laptop, tmp_path):
    def answer_roots_request(directory):
        request = client.read_message()
        assert request["method"] == "roots/list"
        roots = [{"uri": "vscode-remote://host/src"}, {"uri": directory.as_uri()}]
        client.write_message({"jsonrpc": "2.0", "id": request["id"], "result": {"roots": roots}})

    with RawMcpClient(laptop, capabilities={"roots": {"listChanged": True}}) as client:
        # The call arrives before the roots, and must wait for them.
        client.start_call("next_task")
        answer_roots_request(tmp_path / "my app")
        assert json.loads(client.read_text())["taskId"] == "app"
        client.send_notification("notifications/roots/list_changed")
        answer_roots_request(tmp_path / "library")
        assert json.loads(client.call_tool("next_task"))["taskId"] == "library"


@pytest.mark.anyio
async def test_agent_names_its_checkout_and_keeps_it_across_node_restart(laptop, tmp_path):
    async with laptop.connect_agent() as agent:
        assert "announce_self(role, directory=" in await agent.call_tool("next_task")
        with pytest.raises(ToolError, match="not a directory on this machine"):
            await agent.call_tool("announce_self", role="coder", directory="main")
        await agent.call_tool("announce_self", role="coder", directory=str(tmp_path / "library"))
        laptop.stop_node()
        assert await lease_next_task(agent) == "library"
