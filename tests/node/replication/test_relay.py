"""Ops reach every node once, in any topology."""

import asyncio
import itertools

import pytest

from tests.support.cluster import MemoryStream

pytestmark = pytest.mark.anyio

TOPOLOGIES = {
    "line": [(0, 1), (1, 2), (2, 3), (3, 4)],
    "star": [(1, 0), (1, 2), (1, 3), (1, 4)],
    "ring": [(0, 1), (1, 2), (2, 3), (3, 4), (4, 0)],
    "triangles": [(0, 1), (0, 2), (1, 2), (2, 3), (1, 3), (3, 4), (2, 4)],
}


def count_ops_received(member):
    return sum(
        session.connection.ops_received for session in member.node.replication.peer_manager.sessions.values()
    )


@pytest.mark.parametrize("topology", TOPOLOGIES)
async def test_writes_reach_every_node_immediately_with_signatures(cluster, topology):
    members = [cluster.add_member(f"n{number}") for number in range(5)]
    for one, other in TOPOLOGIES[topology]:
        await cluster.connect(members[one], members[other])
    first, last = members[0].create_agent(), members[-1].create_agent()
    await first.push_context(key="plan", value="ship")
    await first.set_add(key="names", value="first")
    await last.set_add(key="names", value="last")
    await first.create_task(title="Port it", task_id="port")
    # Long enough for a few hops, but too short for a tick to repair anything.
    await cluster.advance_time(0.02)
    await last.complete_task(task_id="port", result=7)
    await cluster.advance_time(0.02)
    for node in (member.node for member in members):
        assert node.state.document.get("plan") == b'"ship"'
        assert sorted(node.state.replica.get_cell("names").members.get_values()) == [b'"first"', b'"last"']
        assert (node.tasks.backlog.get_task("port").status, node.tasks.backlog.get_task("port").result) == (
            "done",
            7,
        )
        for key in ("names", "@task/port"):
            assert {op.entry.by for op in node.state.replica.get_cell(key).ops} == {
                members[0].key,
                members[-1].key,
            }


async def test_full_mesh_delivers_each_op_once(cluster):
    members = await cluster.add_connected_members(*"abcdef")
    for number, member in itertools.product(range(10), members):
        member.node.state.document.put_values({f"{member.name}{number}": number}, "agent")
        await cluster.advance_time(0.05)
    await cluster.advance_time(3)
    assert [(member.node.state.document.size, count_ops_received(member)) for member in members] == [
        (60, 50)
    ] * 6


async def test_new_node_fetches_each_op_once_when_every_peer_offers_it(cluster):
    members = await cluster.add_connected_members(*"abc")
    members[0].node.state.document.put_values({f"k{number}": number for number in range(300)}, "agent")
    await cluster.advance_time()
    new_member = cluster.add_member("new")
    await asyncio.gather(*(cluster.connect(new_member, member) for member in members))
    await cluster.advance_time(3)
    assert (new_member.node.state.document.size, count_ops_received(new_member)) == (300, 300)
    assert [count_ops_received(member) for member in members] == [0, 300, 300]


async def test_op_undelivered_by_author_arrives_through_another_peer(cluster):
    a, _, c = await cluster.add_connected_members(*"abc")
    cluster.streams[a, c].writable.clear()
    a.node.state.document.put_values({"plan": 1}, "agent")
    await cluster.advance_time(1.1)
    assert c.node.state.document.get("plan") == b"1"


async def test_burst_of_20000_writes_disconnects_no_peer(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    sessions = [dict(member.node.replication.peer_manager.sessions) for member in (a, b)]
    a.node.state.document.put_values({f"k{number}": number for number in range(20_000)}, "agent")
    await cluster.advance_time(12)
    assert (b.node.state.document.size, count_ops_received(b)) == (20_000, 20_000)
    assert [member.node.replication.peer_manager.sessions for member in (a, b)] == sessions


async def test_slow_reader_gets_backpressure_in_bounded_memory(cluster, monkeypatch):
    monkeypatch.setattr("covey.node.replication.connection._HIGH_WATER_BYTES", 5_000)
    monkeypatch.setattr("covey.node.replication.connection._MAX_QUEUED_BYTES", 50_000)
    a, b = await cluster.add_connected_members(*"ab")
    connection = a.node.replication.peer_manager.sessions[b.key].connection
    cluster.streams[a, b].writable.clear()
    # Far more than a connection queues.
    for number in range(300):
        a.node.state.document.put_values({f"k{number}": "x" * 500}, "agent")
        await cluster.advance_time(0.01)
    cluster.streams[a, b].writable.set()
    await cluster.advance_time()
    assert (b.node.state.document.size, connection.close_reason) == (300, None)


@pytest.mark.parametrize("slow_ends", list(itertools.product([0, 1], repeat=2)))
async def test_simultaneous_dials_leave_one_connection_in_any_hello_order(cluster, slow_ends):
    a, b = cluster.add_member("a"), cluster.add_member("b")
    a.trust_peer("b")
    b.trust_peer("a")
    (a_out, b_in), (b_out, a_in) = (
        MemoryStream.create_pair(a.key, b.key),
        MemoryStream.create_pair(b.key, a.key),
    )
    for member, ends, slow in zip((a, b), [(a_out, a_in), (b_in, b_out)], slow_ends, strict=True):
        ends[slow].writable.clear()
        asyncio.get_running_loop().call_later(0.1, ends[slow].writable.set)
        for end in ends:
            member.serve(end)
    await cluster.advance_time()
    surviving_stream = a.node.replication.peer_manager.sessions[b.key].connection.stream
    assert surviving_stream.other is b.node.replication.peer_manager.sessions[a.key].connection.stream
    assert (surviving_stream.dialled, a_out.closed + a_in.closed) == (a.id < b.id, 1)
    assert (await a.create_agent().claim_task(task_id="t")).endswith("Confirmed.")


async def test_restarted_peer_replaces_its_stale_connection(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    stale = a.node.replication.peer_manager.sessions[b.key].connection
    # Node a does not see b disconnect.
    cluster.streams[b, a].other = MemoryStream(b.key, dialled=False)
    await b.restart()
    await cluster.connect(b, a)
    assert (stale.close_reason, a.node.replication.peer_manager.sessions[b.key].is_caught_up) == (
        "duplicate",
        True,
    )
