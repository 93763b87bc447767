"""When a claim is confirmed, and each reason for it to be unconfirmed."""

import asyncio

import pytest

from covey.node.replication.barrier import UNCONFIRMED_WAIT_SECONDS
from covey.protocol.hlc import MINUTE_MS
from covey.protocol.validation import MAX_GENERATION
from tests.support.cluster import LATENCY_SECONDS
from tests.support.covey_peer import ScriptedCoveyPeer
from tests.support.p2pa_peer import ScriptedPeer
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio


async def time_claim(member, name="t"):
    """Claim `name`, and return the reason that the claim is unconfirmed and the seconds it took."""
    clock, agent = asyncio.get_running_loop().time, member.create_agent()
    started_at = clock()
    grant = await member.node.tasks.scheduler.claim_lease(agent.caller.actor, name, None, None)
    return grant.unconfirmed_reason, pytest.approx(clock() - started_at)


async def gather_outcomes(*calls):
    return [str(outcome) for outcome in await asyncio.gather(*calls, return_exceptions=True)]


async def test_single_node_confirms_immediately(cluster):
    assert await time_claim(cluster.add_member("a")) == ("", 0)


async def test_full_mesh_confirms_in_one_round_trip(cluster):
    a, *_ = await cluster.add_connected_members(*"abc")
    unconfirmed_reason, seconds = await time_claim(a)
    # The presence record may be sent just before the barrier.
    assert (unconfirmed_reason, seconds) in [("", 2 * LATENCY_SECONDS), ("", 3 * LATENCY_SECONDS)]


@pytest.mark.parametrize("offsets", [(0, 0, 0), (4000, -4000, 0)])
async def test_exactly_one_concurrent_claim_is_confirmed(cluster, offsets):
    members = await cluster.add_connected_members(*"abc")
    for member, offset in zip(members, offsets, strict=True):
        member.clock_offset_ms = offset
    replies = await gather_outcomes(*(member.create_agent().claim_task(task_id="t") for member in members))
    assert sorted("held by" in text for text in replies) == [False, True, True]
    assert sum(text.endswith("Confirmed.") for text in replies) == 1


async def test_unresponsive_peer_leaves_claims_unconfirmed_and_delays_only_first(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    cluster.streams[b, a].writable.clear()
    assert (await time_claim(a))[0] == f"{b.id} did not answer"
    assert await time_claim(a, "next") == (f"{b.id} did not answer", UNCONFIRMED_WAIT_SECONDS)
    cluster.streams[b, a].writable.set()
    await cluster.advance_time()
    assert (await time_claim(a, "later"))[0] == ""


async def test_p2pa_peer_leaves_claim_unconfirmed(cluster):
    p2pa_peer = await ScriptedPeer(a := cluster.add_member("a")).connect()
    assert await time_claim(a) == (
        f"{p2pa_peer.id} runs P2PA, which cannot confirm",
        UNCONFIRMED_WAIT_SECONDS,
    )


async def test_indirectly_connected_node_leaves_claim_unconfirmed(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    await cluster.connect(b, c := cluster.add_member("c"))
    assert await time_claim(a) == (f"{c.id} is not directly connected", UNCONFIRMED_WAIT_SECONDS)
    assert (await time_claim(b, "middle"))[0] == ""


async def test_disconnected_node_leaves_claim_unconfirmed_until_stale(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    b.create_agent()
    await cluster.advance_time(1)
    await cluster.disconnect(a, b)
    assert (await time_claim(a))[0] == f"{b.id} is not directly connected"
    a.clock_offset_ms = 6 * MINUTE_MS
    assert (await time_claim(a, "later"))[0] == ""


async def test_claim_is_confirmed_after_peer_shuts_down_cleanly(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    b.create_agent()
    await cluster.advance_time(1)
    await b.stop()
    assert (await time_claim(a))[0] == ""


@pytest.mark.parametrize(
    ("offset", "is_confirmed"), [(9500, True), (-9500, True), (12_500, False), (-12_500, False)]
)
async def test_clocks_must_agree_within_ten_seconds(cluster, offset, is_confirmed):
    a, b = cluster.add_member("a"), cluster.add_member("b")
    b.clock_offset_ms = offset
    await cluster.connect(a, b)
    assert (await time_claim(a))[0] == ("" if is_confirmed else f"the clock of {b.id} is 12 s off ours")


async def test_rejection_leaves_only_that_claim_unconfirmed(cluster, monkeypatch):
    a, b = await cluster.add_connected_members(*"ab")
    with monkeypatch.context() as patch:
        patch.setattr("covey.node.limits.PEER_LIMIT_FACTOR", 0)
        assert await time_claim(a) == (f"{b.id} refused it", UNCONFIRMED_WAIT_SECONDS)
    assert (await time_claim(a, "next"))[0] == ""


async def test_future_stamped_competing_claim_from_p2pa_leaves_claim_unconfirmed(cluster):
    peer = ScriptedPeer(a := cluster.add_member("a"))
    await peer.connect(snapshot=[peer.make_signed_op("@claim/t", "claim", gen=0, ttl=1000, at=5 * MINUTE_MS)])
    await peer.stream.close()
    await cluster.advance_time()
    assert (await time_claim(a))[0] == "a competing write is stamped in the future"
    assert (await time_claim(a, "t2"))[0] == ""


async def test_barrier_answer_flushes_deferred_competing_claim(cluster):
    a, b, c = await cluster.add_connected_members(*"abc")
    cluster.streams[c, a].writable.clear()
    competing_claim = asyncio.create_task(time_claim(c))
    await cluster.advance_time(0.01)
    assert a.node.tasks.leases.get_active("t") is None
    barrier = asyncio.create_task(a.node.replication.peer_manager.run_barrier(["@claim/t"]))
    await cluster.advance_time(0.01)
    assert a.node.tasks.leases.get_active("t") == b.node.tasks.leases.get_active("t") is not None
    await asyncio.gather(competing_claim, barrier)


async def test_claim_waits_for_new_connection_to_catch_up(cluster):
    a, b = cluster.add_member("a"), cluster.add_member("b")
    await cluster.advance_time(1)
    await time_claim(b)
    connecting = asyncio.create_task(cluster.connect(a, b))
    await cluster.advance_time(0.001)
    with pytest.raises(ToolError, match="held by"):
        await a.create_agent().claim_task(task_id="t")
    await connecting


async def test_duplicate_lease_holder_receives_lease_lost_after_partition_heals(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    await cluster.disconnect(a, b)
    first, second = a.create_agent(), b.create_agent()
    await first.claim_task(task_id="t")
    await cluster.advance_time()
    await second.claim_task(task_id="t")
    await cluster.connect(a, b)
    assert (await first.read_messages(), [mail["kind"] for mail in await second.read_messages()]) == (
        [],
        ["lease_lost"],
    )


async def test_cancelled_duplicate_call_does_not_release_granted_lease(cluster):
    a, _ = await cluster.add_connected_members(*"ab")
    agent = a.create_agent()
    first = asyncio.create_task(agent.claim_task(task_id="t"))
    await cluster.advance_time(1.5 * LATENCY_SECONDS)
    duplicate = asyncio.create_task(agent.claim_task(task_id="t"))
    await first
    assert duplicate.cancel()
    await cluster.advance_time()
    assert a.node.tasks.leases.get_active("t")


async def test_lease_at_max_generation_does_not_block_other_tasks(cluster):
    a = cluster.add_member("a", lease_seconds=3)
    agent, peer = a.create_agent(), await ScriptedCoveyPeer(a).complete_handshake()
    for name in ("spent", "last", "fine"):
        await agent.create_task(title=name, task_id=name)
    for name, generation in [("spent", MAX_GENERATION), ("last", MAX_GENERATION - 1)]:
        await peer.send_ops(
            peer.make_signed_op(f"@claim/{name}", "claim", gen=generation, ttl=1000, released=True)
        )
    assert [(await agent.next_task())["taskId"] for _ in range(2)] == ["last", "fine"]
    await cluster.advance_time(6)
    assert a.node.tasks.leases.get_active("fine")


async def test_concurrent_duplicate_reservations_by_one_seat_keep_file_reserved(cluster):
    a, _ = await cluster.add_connected_members(*"ab")
    agent = a.create_agent()
    await asyncio.gather(*(agent.reserve_files(paths=["a.py"]) for _ in range(2)))
    assert [
        reservation.record.patterns
        for reservation in a.node.reservations.manager.list_seat_reservations("agent")
    ] == [("a.py",)]


async def test_node_with_fast_clock_cannot_take_active_reservation(cluster):
    a, b = await cluster.add_connected_members(*"ab", lease_seconds=5)
    b.clock_offset_ms = 8000
    await a.create_agent(attached=False).reserve_files(paths=["a.py"])
    with pytest.raises(ToolError, match="reserved by"):
        await b.create_agent().reserve_files(paths=["*.py"])


async def test_duplicate_reservations_from_partition_are_resolved_after_restart(cluster):
    a, b = cluster.add_member("a"), cluster.add_member("b")
    for member in (a, b):
        await member.create_agent().reserve_files(paths=["a.py"])
        await cluster.advance_time()
    await cluster.connect(a, b)
    await b.restart()
    second = b.create_agent()
    await cluster.advance_time(4)
    assert [mail["kind"] for mail in await second.read_messages()] == ["files_conflict"]
    assert [reservation.holder.node for reservation in b.node.reservations.index.list_active()] == [a.id]


async def test_only_one_concurrent_claim_on_tasks_with_same_files_succeeds(cluster):
    members = await cluster.add_connected_members(*"ab")
    agents = [member.create_agent() for member in members]
    for member in members:
        await agents[0].create_task(title="t", task_id=member.name, files=["a.py"])
    await cluster.advance_time()
    replies = await gather_outcomes(*(agent.claim_task(task_id=agent.member.name) for agent in agents))
    assert sorted("reserved by" in text for text in replies) == [False, True]


async def test_competing_claim_rejected_for_capacity_leaves_claim_unconfirmed(cluster, monkeypatch):
    a, b = await cluster.add_connected_members("a", "b")
    with monkeypatch.context() as patch:
        patch.setattr("covey.node.limits.PEER_LIMIT_FACTOR", 0)
        await time_claim(b)
    await cluster.advance_time()
    assert (await time_claim(a))[0] == f"this node could not take all that {b.id} wrote"
