import pytest

from tests.support.p2pa_peer import ScriptedPeer
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio

MINUTE, HOUR = 60, 3600


@pytest.fixture(params=["one node", "two nodes"])
async def competing_agents(request, cluster):
    """Two agents on one node or on two. Leases must behave the same in both cases."""
    first_member, second_member = await cluster.add_connected_members("one", "other")
    agents = (
        first_member.create_agent("ada"),
        (first_member if request.param == "one node" else second_member).create_agent("bob"),
    )
    await cluster.advance_time()
    return agents


async def get_lease_holders(agent):
    result = await agent.list_claims()
    return {claim["taskId"]: claim["seat"] for claim in result["claims"]} if isinstance(result, dict) else {}


async def test_lease_is_exclusive_until_released(cluster, competing_agents):
    ada, bob = competing_agents
    assert "Confirmed" in await ada.claim_task(task_id="deploy", note="rolling out")
    with pytest.raises(ToolError, match=f'held by {ada.address} until 20.*"rolling out"'):
        await bob.claim_task(task_id="deploy")
    with pytest.raises(ToolError, match="only they can release"):
        await bob.release_task(task_id="deploy")
    await ada.release_task(task_id="deploy")
    with pytest.raises(ToolError, match="already ended"):
        await ada.release_task(task_id="deploy")
    await cluster.advance_time()
    assert "generation 1" in await bob.claim_task(task_id="deploy")
    assert (await ada.wait_for_event("claim", taskId="deploy"))["address"] == bob.address


async def test_lease_renews_without_events_until_agent_is_idle_for_an_hour(cluster, competing_agents):
    ada, bob = competing_agents
    await ada.claim_task(task_id="long")
    await cluster.advance_time()
    initial_event_seq = (await bob.sync_health())["latestEventSeq"]
    await cluster.advance_time(50 * MINUTE)
    await ada.outbox_status()
    await cluster.advance_time(50 * MINUTE)
    assert await get_lease_holders(bob) == {"long": "ada"}
    assert (await bob.sync_health())["latestEventSeq"] == initial_event_seq, "no event and no audit entry"

    await cluster.advance_time(11 * MINUTE)
    assert await get_lease_holders(bob) == {}
    assert [message["kind"] for message in await ada.read_messages()] == ["lease_lost"]


async def test_explicit_ttl_expires_with_one_event_and_no_write(cluster, competing_agents):
    ada, bob = competing_agents
    await bob.create_task(title="Short", task_id="short")
    await cluster.advance_time()
    await ada.next_task(ttl_seconds=10)
    initial_op_seq = bob.member.node.state.replica.last_seq
    await cluster.advance_time(60)
    assert bob.member.node.state.replica.last_seq == initial_op_seq
    await bob.member.restart()
    await cluster.advance_time(5)
    events = (await bob.recent_peer_events())["events"]
    assert [(e["holder"], e["peer"]) for e in events if e["kind"] == "task_abandoned"] == [
        (ada.member.id, None)
    ]
    assert (await bob.next_task()).get("attempts", 0) == 0


async def test_client_restart_keeps_lease_but_disconnect_costs_an_attempt(cluster, competing_agents):
    ada, bob = competing_agents
    await ada.create_task(title="Work", task_id="work")
    await ada.next_task()
    ada.detach_seat()
    await cluster.advance_time(MINUTE)
    ada = ada.member.create_agent("ada")
    await cluster.advance_time(10 * MINUTE)
    assert await get_lease_holders(bob) == {"work": "ada"}

    ada.detach_seat()
    await cluster.advance_time(2 * MINUTE + 2)
    assignment = await bob.next_task()
    assert (assignment["attempts"], assignment["lastError"]) == (
        1,
        f"{ada.address} went away while holding it",
    )


async def test_worker_disconnect_releases_task_immediately(cluster):
    member = cluster.add_member("solo")
    worker, ada = member.create_agent("worker", is_worker=True), member.create_agent("ada")
    await ada.create_task(title="Work", task_id="work")
    await worker.next_task()
    await cluster.advance_time(2 * HOUR)
    assert await get_lease_holders(ada) == {"work": "worker"}, "a worker's command may be silent for hours"
    worker.detach_seat()
    assert (await ada.next_task(wait_seconds=2))["attempts"] == 1


async def test_node_restart_keeps_leases_of_returning_seats_and_costs_no_attempt(cluster):
    member = cluster.add_member("solo")
    for name in ("ada", "bob"):
        agent = member.create_agent(name)
        await agent.create_task(title=name, task_id=name)
        await agent.next_task()
    await member.restart()
    ada = member.create_agent("ada")
    await cluster.advance_time(20 * MINUTE)
    assert await get_lease_holders(ada) == {"ada": "ada"}
    assert "attempts" not in await ada.get_task("bob")


async def test_suspended_node_keeps_lease_unless_taken_over(cluster):
    laptop, server = await cluster.add_connected_members("laptop", "server")
    ada, bob = laptop.create_agent("ada"), server.create_agent("bob")
    for name in ("taken", "untouched"):
        await ada.create_task(title=name, task_id=name)
        await ada.next_task()
    await cluster.disconnect(laptop, server)
    server.clock_offset_ms = 20 * MINUTE * 1000
    assert "attempts" not in await bob.next_task(wait_seconds=45)
    laptop.clock_offset_ms = server.clock_offset_ms
    await cluster.advance_time(2)
    await cluster.connect(laptop, server)
    assert (
        await get_lease_holders(ada) == await get_lease_holders(bob) == {"taken": "bob", "untouched": "ada"}
    )

    (lost,) = await ada.read_messages()
    assert (lost["kind"], lost["taskId"], lost["address"]) == ("lease_lost", "taken", bob.address)
    with pytest.raises(ToolError, match="Your result was kept"):
        await ada.complete_task(task_id="taken", result="half of it")
    await cluster.advance_time()
    record = await bob.get_task("taken")
    assert (record["status"], record["lateResults"]) == (
        "open",
        [{"result": "half of it", "completedBy": ada.address}],
    )


async def test_duplicate_lease_holder_receives_lease_lost_after_partition_heals(cluster):
    first_member, second_member = await cluster.add_connected_members("one", "other")
    ada, bob = first_member.create_agent("ada"), second_member.create_agent("bob")
    await cluster.advance_time()
    await cluster.disconnect(first_member, second_member)
    assert "Unconfirmed" in await ada.claim_task(task_id="job")
    await cluster.advance_time(1)
    assert "Unconfirmed" in await bob.claim_task(task_id="job")
    await cluster.connect(first_member, second_member)
    assert await get_lease_holders(ada) == await get_lease_holders(bob) == {"job": "ada"}
    assert "1 unread message" in (await bob.sync_health())["unread"]
    assert [message["kind"] for message in await bob.read_messages()] == ["lease_lost"]


async def test_stale_generation_cannot_complete_task(cluster):
    member = cluster.add_member("solo")
    old = member.create_agent("worker", is_worker=True)
    await old.create_task(title="Work", task_id="work")
    first = (await old.next_task())["lease"]["generation"]
    old.detach_seat()
    await cluster.advance_time(2)
    new = member.create_agent("worker", is_worker=True)
    second = (await new.next_task())["lease"]["generation"]
    await cluster.advance_time(10 * MINUTE)
    with pytest.raises(ToolError, match="handed out again"):
        await old.complete_task(task_id="work", result="stale", generation=first)
    await new.complete_task(task_id="work", result="fresh", generation=second)
    assert (await new.get_task("work"))["result"] == "fresh"


async def test_peer_clock_skew_does_not_invalidate_local_leases(cluster):
    first_member, second_member = await cluster.add_connected_members("one", "other")
    ada, bob = first_member.create_agent("ada"), second_member.create_agent("bob")
    skewed_peer = await ScriptedPeer(first_member).connect()
    await skewed_peer.send_frame(type="update", ops=[skewed_peer.make_signed_op("k", value=1, at=120_000)])
    await ada.push_context(key="k", value=2)
    await ada.claim_task(task_id="job")
    assert await get_lease_holders(bob) == {"job": "ada"}
    assert await bob.get_document() == {"k": 2}


async def test_claim_beyond_max_generation_is_rejected(cluster):
    member = cluster.add_member("solo")
    peer = await ScriptedPeer(member).connect()
    last = peer.make_signed_op("@claim/job", "claim", gen=999_000_000, ttl=1000, released=True)
    await peer.send_frame(type="update", ops=[last])
    with pytest.raises(ToolError, match="generation"):
        await member.create_agent().claim_task(task_id="job")
    assert member.node.tasks.leases.recent["job"].claim.gen == 999_000_000
