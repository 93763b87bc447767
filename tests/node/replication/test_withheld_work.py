"""A node hands out no work while a reachable peer's history is still arriving."""

import asyncio

import pytest

from covey.node.replication import sender
from covey.node.replication.catch_up import STALL_TIMEOUT_MS, WAKE_DIAL_TIMEOUT_MS
from covey.protocol.hlc import DAY_MS, SECOND_MS
from tests.support import cluster as cluster_module
from tests.support.covey_peer import COVEY_CAPABILITY
from tests.support.p2pa_peer import P2PA_CAPABILITIES, ScriptedPeer
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio

FINISHED_COUNT = 40


@pytest.fixture
async def veteran(cluster, monkeypatch):
    """A node with finished tasks and one open task, whose history takes about 20 s to send."""
    member = cluster.add_member("veteran")
    agent = member.create_agent()
    for number in range(FINISHED_COUNT):
        await agent.create_task(title="Finished", task_id=f"t{number}")
    for number in range(FINISHED_COUNT):
        await agent.complete_task(task_id=f"t{number}", result=number)
    await agent.create_task(title="Open", task_id="open")
    monkeypatch.setattr(sender, "MAX_OFFER_OPS", 2)
    monkeypatch.setattr(cluster_module, "LATENCY_SECONDS", 0.25)
    return member


async def request_work(agent, **arguments):
    return (await agent.member.operations.call_tool(agent.caller, "next_task", arguments)).result


async def test_joiner_gets_no_task_before_catch_up_is_complete(cluster, veteran):
    agent = cluster.add_member("joiner").create_agent()
    await cluster.connect(agent.member, veteran)
    assert list((await request_work(agent)).withheld) == ["catching_up"]
    assert "catching up" in await agent.next_task()
    with pytest.raises(ToolError, match="still receiving"):
        await agent.claim_task(task_id="t0")
    assert (await request_work(agent, wait_seconds=45)).task.task_id == "open"


async def test_node_behind_joiner_waits_too(cluster, veteran):
    relay, leaf = await cluster.add_connected_members("relay", "leaf")
    await cluster.advance_time(5)
    await cluster.connect(relay, veteran)
    assert (await request_work(leaf.create_agent(), wait_seconds=60)).task.task_id == "open"


async def test_joiner_does_not_delay_established_nodes(cluster, veteran):
    await cluster.connect(veteran, other := cluster.add_member("other"))
    await cluster.advance_time(30)
    joiner = cluster.add_member("joiner")
    for member in (veteran, other):
        await cluster.connect(joiner, member)
    await cluster.advance_time(3)
    assert (await request_work(other.create_agent())).task.task_id == "open"
    assert joiner.node.replication.peer_manager.is_awaiting_history()


@pytest.mark.parametrize("restart", [False, True])
async def test_interrupted_catch_up_withholds_work_until_peer_returns(cluster, veteran, restart):
    agent = cluster.add_member("joiner").create_agent()
    await cluster.connect(agent.member, veteran)
    await cluster.advance_time(5)
    await cluster.disconnect(agent.member, veteran)
    if restart:
        await agent.member.restart()
    request = asyncio.create_task(request_work(agent, wait_seconds=60))
    await cluster.advance_time(10)
    await cluster.connect(agent.member, veteran)
    assert (await request).task.task_id == "open"


async def test_node_that_slept_waits_for_its_peers(cluster):
    laptop, desktop = await cluster.add_connected_members("laptop", "desktop")
    agent, other = laptop.create_agent(), desktop.create_agent()
    await agent.create_task(title="Task", task_id="t")
    await cluster.advance_time(5)
    await cluster.disconnect(laptop, desktop)
    await other.complete_task(task_id="t")
    laptop.clock_offset_ms = desktop.clock_offset_ms = DAY_MS
    assert (await request_work(agent)).withheld == {"catching_up": 1}
    await cluster.connect(laptop, desktop)
    assert (await request_work(agent)).withheld == {}


async def test_unreachable_peer_delays_work_only_briefly(cluster):
    member = cluster.add_member("a")
    member.trust_peer("offline")
    agent = member.create_agent()
    for task_id in ("first", "second"):
        await agent.create_task(title="Task", task_id=task_id)
    assert (await request_work(agent)).task.task_id == "first"
    member.clock_offset_ms = DAY_MS
    wait_seconds = WAKE_DIAL_TIMEOUT_MS // SECOND_MS + 1
    assert (await request_work(agent, wait_seconds=wait_seconds)).task.task_id == "second"


async def test_stalled_peer_stops_withholding_work(cluster):
    member = cluster.add_member("a")
    agent = member.create_agent()
    await agent.create_task(title="Task", task_id="t")
    peer = await ScriptedPeer(member).connect([*P2PA_CAPABILITIES, COVEY_CAPABILITY], None, epoch="e" * 16)
    request = asyncio.create_task(request_work(agent, wait_seconds=60))
    started_at = member.now()
    while not request.done():
        await peer.send_frame(type="ping")
    assert request.result().task.task_id == "t"
    assert member.now() - started_at == pytest.approx(STALL_TIMEOUT_MS, abs=2 * SECOND_MS)
