"""End-to-end tests with the official MCP client and real processes."""

import asyncio
import socket

import pytest

from tests.support.tool_client import ToolError
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.anyio


@pytest.fixture
def paired_machines(machine):
    # Use the default settings if the tests run in an isolated network namespace.
    network = None if [name for _, name in socket.if_nameindex()] == ["lo"] else "local"
    laptop, desktop = machine("laptop", network=network), machine("desktop", network=network)
    laptop.pair_with(desktop)
    return laptop, desktop


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_paired_nodes_share_state_tasks_and_messages(paired_machines, mode):
    laptop, desktop = paired_machines
    async with laptop.connect_agent("ada", mode=mode) as ada:
        async with desktop.connect_agent("bob", mode=mode) as bob:
            await ada.announce_self(role="planner")
            await bob.announce_self(role="builder", capabilities=["python"])
            await ada.wait_for_event("presence", role="builder")
            (builder,) = (await ada.list_agents(capability="python"))["agents"]
            assert (builder["role"], builder["live"], builder["isSelf"]) == ("builder", True, False)

            await ada.push_context(key="plan", value={"steps": 2})
            await bob.set_add(key="findings", value="slow query")
            await bob.wait_for_event("state", keys=["plan"])
            await ada.wait_for_event("state", keys=["findings"])
            assert (
                await ada.get_document()
                == await bob.get_document()
                == {"findings": ["slow query"], "plan": {"steps": 2}}
            )

            for name in (f"race-{number}" for number in range(10)):
                outcomes = await asyncio.gather(
                    ada.claim_task(task_id=name), bob.claim_task(task_id=name), return_exceptions=True
                )
                assert sorted(type(outcome).__name__ for outcome in outcomes) == ["ToolError", "str"]
                assert "is held by" in str(next(o for o in outcomes if isinstance(o, ToolError)))

            await ada.create_task(title="Port auth", task_id="port", needs=["python"])
            await ada.create_task(title="Write notes", task_id="notes", deps=["port"])
            assert "1 blocked" in await ada.next_task()
            assignment = await bob.next_task(wait_seconds=30)
            assert (assignment["taskId"], assignment["lease"]["confirmed"]) == ("port", True)
            waiting = asyncio.create_task(
                ada.wait_for_event("task_done", (await ada.sync_health())["latestEventSeq"])
            )
            assert "Unblocked: notes" in await bob.complete_task(task_id="port", result={"files": 6})
            assert (await waiting)["text"] == '{"files":6}'
            assert (await ada.next_task())["dependencies"][0]["result"] == {"files": 6}

            corr = (await ada.ask_peer(node_id="bob", question="Which files?"))["corr"]
            question = await bob.wait_for_event("message", intent="ask")
            await bob.reply_to_peer(to=question["from"], corr=question["corr"], answer="auth.py")
            assert (await ada.wait_for_event("message", corr=corr))["text"] == "auth.py"

        desktop.stop_node()
        await wait_until_async(lambda: not laptop.get_status().peers[0].connected)
        assert "Queued" in await ada.send_peer_message(message="See you tomorrow", node_id=builder["nodeId"])
        assert (await ada.outbox_status())["pending"] == 1

        async with desktop.connect_agent("bob", mode=mode) as bob:
            assert [e["text"] for e in (await bob.await_peer_event(mail_only=True))["events"]] == [
                "See you tomorrow"
            ]

            async def is_acknowledged():
                return (await ada.outbox_status())["pending"] == 0

            await wait_until_async(is_acknowledged)
        desktop.run_command("start")
        desktop.wait_for_peers()
        async with desktop.connect_agent("bob", mode=mode) as bob:
            assert await bob.read_messages() == []
            texts = [event.get("text") for event in (await bob.recent_peer_events(limit=100))["events"]]
            assert texts.count("See you tomorrow") == 1


def test_pairing_and_removal_take_effect_without_restart(machine):
    laptop, desktop = machine("laptop").start_node(), machine("desktop").start_node()
    initial_status = laptop.get_status()
    assert initial_status.port is None, "a node with no peers binds no network socket"

    laptop.pair_with(desktop)
    laptop.wait_for_peers(1)
    assert "connected over iroh" in laptop.run_command("peers").stdout

    laptop.run_command("peers", "remove", "desktop")
    assert laptop.get_status().peers == []
    desktop.wait_for_peers(0)
    assert laptop.get_status().pid == initial_status.pid
