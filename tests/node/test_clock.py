"""Sleep and clock jumps cause no lasting refusal, divergence or loss."""

import sqlite3

import pytest

from covey.node.storage.migrations import MIGRATIONS
from covey.protocol.canonical_json import encode_canonical
from covey.protocol.hlc import DAY_MS, MINUTE_MS
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio

YEAR_MS = 365 * DAY_MS
HOUR_MS = 60 * MINUTE_MS


@pytest.fixture
async def agents(cluster):
    a, b = await cluster.add_connected_members("a", "b")
    return a.create_agent("ada"), b.create_agent("bob")


async def correct_clock(cluster, agent, other, *, restart=False):
    await cluster.advance_time(3)
    agent.member.clock_offset_ms = 0
    if restart:
        await agent.member.restart()
        agent.member.create_agent(agent.caller.seat)
    await cluster.advance_time(1)
    await cluster.connect(agent.member, other.member)
    await cluster.advance_time(2)


async def summarize_state(agent):
    health = await agent.sync_health()
    return health["stateHash"], health["tasksHash"], health["claimsHeldHere"] + health["claimsHeldByPeers"]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("offset_ms", [YEAR_MS, -YEAR_MS, 2 * HOUR_MS])
async def test_nodes_converge_and_accept_writes_after_clock_jump(cluster, agents, offset_ms, restart):
    ada, bob = agents
    await ada.push_context(key="k", value="before")
    ada.member.clock_offset_ms = offset_ms
    await ada.push_context(key="k", value="during")
    await ada.set_add(key="s", value=1)
    await ada.create_task(title="Task", task_id="t")
    await ada.announce_self(role="builder")
    await ada.claim_task(task_id="t")
    await ada.release_task(task_id="t")
    await correct_clock(cluster, ada, bob, restart=restart)
    assert await summarize_state(ada) == await summarize_state(bob)
    assert (await bob.get_document())["k"] == "during"

    for agent in agents:
        await agent.push_context(key="k", value=agent.address)
        await agent.update_task(task_id="t", title=agent.address)
        await cluster.advance_time()
    await ada.announce_self(role="reviewer")
    await bob.set_remove(key="s", value=1)
    assert (await bob.next_task())["lease"]["confirmed"]
    await bob.complete_task(task_id="t", result="done")
    await cluster.advance_time()
    document, task = await ada.get_document(), await ada.get_task("t")
    assert (document["k"], document["s"], task["title"], task["result"]) == (
        bob.address,
        [],
        bob.address,
        "done",
    )
    assert [
        info.profile.role for info in bob.member.node.agents.registry.list_node_agents(ada.member.id)
    ] == ["reviewer"]
    assert await summarize_state(ada) == await summarize_state(bob)


@pytest.mark.parametrize("is_author_stopped", [False, True])
async def test_lease_reservation_and_retry_delay_from_fast_clock_end(cluster, agents, is_author_stopped):
    ada, bob = agents
    script = ada.member.create_agent("script", attached=False)
    ada.member.clock_offset_ms = YEAR_MS
    await script.claim_task(task_id="lock", ttl_seconds=60)
    await script.reserve_files(paths=["a.py"])
    await script.create_task(title="Task", task_id="t")
    await script.fail_task(task_id="t", reason="flaky", retry_delay_seconds=10)
    await correct_clock(cluster, ada, bob)
    with pytest.raises(ToolError, match="held by"):
        await bob.claim_task(task_id="lock")
    if is_author_stopped:
        await ada.member.stop()
    await cluster.advance_time(320)
    assert "Claimed" in await bob.claim_task(task_id="lock")
    assert "Reserved" in await bob.reserve_files(paths=["a.py"])
    assert (await bob.next_task())["taskId"] == "t"


async def test_renewed_lease_is_restamped_once_clock_is_corrected(cluster, agents):
    ada, bob = agents
    await ada.claim_task(task_id="lock")
    ada.member.clock_offset_ms = YEAR_MS
    await correct_clock(cluster, ada, bob)
    lease = bob.member.node.tasks.leases.get_active("lock")
    assert (lease.holder, lease.claim.hlc.w <= bob.member.now()) == (ada.caller.actor, True)
    assert await ada.read_messages() == []


async def test_lease_received_under_slow_clock_is_honored_once_it_is_corrected(cluster, agents):
    ada, bob = agents
    ada.member.clock_offset_ms = -YEAR_MS
    await cluster.advance_time(2)
    await bob.claim_task(task_id="lock")
    ada.member.clock_offset_ms = 0
    with pytest.raises(ToolError, match="held by"):
        await ada.claim_task(task_id="lock")


async def test_brief_clock_jump_drops_no_queued_message_or_finished_task(cluster, agents):
    ada, bob = agents
    await cluster.disconnect(ada.member, bob.member)
    await ada.send_peer_message(message="Hello", node_id="b")
    await ada.create_task(title="Task", task_id="t")
    await ada.complete_task(task_id="t")
    ada.member.clock_offset_ms = YEAR_MS
    await correct_clock(cluster, ada, bob)
    assert [mail["text"] for mail in await bob.read_messages()] == ["Hello"]
    assert (await ada.list_tasks(status="done"))["counts"]["done"] == 1


async def test_ops_that_release_set_aside_are_merged_after_upgrade(cluster):
    author = cluster.add_member("author")
    author.clock_offset_ms = YEAR_MS
    op = author.node.state.replica.create_value_op("k", "from the future")
    database = sqlite3.connect(cluster.directory / "upgraded.db")
    database.executescript(f"{MIGRATIONS[0]}; PRAGMA user_version=1")
    row = op.key, op.id, op.entry.hlc.w - DAY_MS, encode_canonical(op)
    database.execute("INSERT INTO early_ops VALUES (?, ?, ?, ?)", row)
    database.commit()
    database.close()
    upgraded = cluster.add_member("upgraded")
    await cluster.advance_time(2)
    assert upgraded.node.state.document.get("k") == b'"from the future"'


async def test_sleep_is_not_idleness_or_absence(cluster):
    member = cluster.add_member("laptop")
    ada, bob = member.create_agent("ada"), member.create_agent("bob")
    for agent in (ada, bob):
        await agent.create_task(title="Task", task_id=agent.caller.seat)
        await agent.claim_task(task_id=agent.caller.seat)
    await ada.reserve_files(paths=["a.py"])
    bob.detach_seat()
    member.clock_offset_ms = 8 * HOUR_MS
    await cluster.advance_time(5)
    assert {lease.task_id for lease in member.node.tasks.leases.list_active()} == {"ada", "bob"}
    assert len(member.node.reservations.index.list_active()) == 1
    assert member.node.agents.inbox.count_unread("ada") == 0

    await cluster.advance_time(3600)
    assert member.node.tasks.leases.list_active() == []


@pytest.mark.parametrize("is_task_reservation", [False, True])
@pytest.mark.parametrize("is_same_node", [False, True])
async def test_holder_of_expired_reservation_is_notified_before_another_is_confirmed(
    cluster, agents, is_same_node, is_task_reservation
):
    ada, bob = agents
    if is_task_reservation:
        await ada.create_task(title="Task", files=["a.py"])
        await ada.next_task()
    else:
        await ada.reserve_files(paths=["a.py"])
    competitor = ada.member.create_agent("eve") if is_same_node else bob
    await cluster.advance_time(0.1)
    ada.member.clock_offset_ms = bob.member.clock_offset_ms = HOUR_MS
    assert "Confirmed" in await competitor.reserve_files(paths=["a.py"])
    assert [mail["kind"] for mail in await ada.read_messages()] == ["files_conflict"]
