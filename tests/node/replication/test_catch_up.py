"""Reconnecting, after a pause, a wipe or a restore."""

import shutil

import pytest

from covey.protocol.hlc import DAY_MS
from tests.support.p2pa_peer import ScriptedPeer

pytestmark = pytest.mark.anyio


def write_keys(member, prefix, count):
    member.node.state.document.put_values({f"{prefix}{number}": number for number in range(count)}, "agent")


def count_bytes_sent(cluster, one, other):
    return sum(map(len, cluster.streams[one, other].written + cluster.streams[other, one].written))


async def copy_database(member, source, target):
    await member.stop()
    shutil.copy(source, target)
    member.start()


async def test_reconnect_traffic_is_proportional_to_changes(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    write_keys(a, "old", 1500)
    await cluster.advance_time(2)
    for changed in (0, 1, 100):
        await b.restart()
        write_keys(a, "old", changed)
        await cluster.connect(a, b)
        await cluster.advance_time(1.5)
        assert a.node.state.document.get_digest() == b.node.state.document.get_digest()
        assert b.node.replication.peer_manager.sessions[a.key].connection.ops_received == changed
        assert count_bytes_sent(cluster, a, b) < 1500 + 450 * changed


async def test_wiped_node_recovers_all_state_including_own_writes(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    agent = a.create_agent()
    await agent.push_context(key="mine", value=1)
    await agent.set_add(key="names", value="a")
    await agent.create_task(title="Port it", task_id="port", files=["src/"])
    await agent.claim_task(task_id="port")
    write_keys(b, "theirs", 3)
    await cluster.advance_time(2)
    await a.stop()
    a.database.unlink()
    a.start()
    # Its new stream extends past the cursor that b has saved.
    write_keys(a, "after", 10)
    await cluster.connect(a, b)
    assert (a.node.state.document.size, a.node.state.document.get_digest()) == (
        15,
        b.node.state.document.get_digest(),
    )
    assert a.node.tasks.backlog.get_task("port").spec.files == ("src/**",)
    assert str(a.node.tasks.leases.get_active("port").holder) == agent.address


async def test_restored_node_recovers_lost_ops_and_replicates_new_writes(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    write_keys(a, "saved", 50)
    await cluster.advance_time(2)
    await copy_database(a, a.database, backup := cluster.directory / "backup")
    await cluster.connect(a, b)
    write_keys(a, "lost", 5)
    await cluster.advance_time(2)
    await copy_database(a, backup, a.database)
    # These reuse the sequence numbers of the lost ops.
    write_keys(a, "new", 8)
    await cluster.connect(a, b)
    assert (a.node.state.document.size, a.node.state.document.get_digest()) == (
        63,
        b.node.state.document.get_digest(),
    )
    received = [
        one.node.replication.peer_manager.sessions[other.key].connection.ops_received
        for one, other in [(a, b), (b, a)]
    ]
    assert received == [5, 8]


async def test_restore_of_mid_epoch_backup_invalidates_later_cursors(cluster):
    a, b = await cluster.add_connected_members(*"ab")
    write_keys(a, "saved", 2)
    await cluster.advance_time(2)
    a.node.store.read("VACUUM INTO ?", str(backup := cluster.directory / "backup"))
    write_keys(a, "lost", 5)
    await cluster.advance_time(2)
    await copy_database(a, backup, a.database)
    write_keys(a, "new", 8)
    await cluster.connect(a, b)
    assert (a.node.state.document.size, b.node.state.document.size) == (15, 15)


async def test_future_stamped_op_from_p2pa_is_deferred_across_restart(cluster):
    peer = ScriptedPeer(b := cluster.add_member("b"))
    await peer.connect(snapshot=[peer.make_signed_op("early", value=1, at=DAY_MS + 8000)])
    await cluster.advance_time()
    await b.restart()
    await cluster.advance_time(2)
    assert b.node.state.document.size == 0
    await cluster.advance_time(8)
    assert b.node.state.document.size == 1


async def test_overwriting_future_stamped_key_does_not_advance_other_stamps(cluster):
    a, b = cluster.add_member("a"), cluster.add_member("b")
    a.clock_offset_ms = DAY_MS // 2
    write_keys(a, "k", 1)
    await cluster.connect(a, b)
    b.node.state.document.put_values({"k0": "newer"}, "agent")
    write_keys(b, "other", 1)
    assert b.node.state.replica.get_cell("other0").newest.entry.hlc.w == b.now()
    await cluster.advance_time()
    assert a.node.state.document.get("k0") == b'"newer"'


async def test_op_rejected_for_capacity_is_offered_again(cluster, monkeypatch):
    a, b = await cluster.add_connected_members(*"ab")
    with monkeypatch.context() as patch:
        patch.setattr("covey.node.limits.PEER_LIMIT_FACTOR", 0)
        write_keys(a, "k", 1)
        await cluster.advance_time(2)
    assert b.node.state.document.size == 0
    await cluster.disconnect(a, b)
    await cluster.connect(a, b)
    assert b.node.state.document.size == 1


async def test_element_added_on_two_partitioned_nodes_appears_once(cluster):
    ada, bob = cluster.add_member("a").create_agent(), cluster.add_member("b").create_agent()
    for agent in (ada, bob):
        await agent.set_add(key="s", value="x")
    await cluster.connect(ada.member, bob.member)
    assert (await ada.get_document())["s"] == (await bob.get_document())["s"] == ["x"]
    assert ada.member.node.state.document.add_to_set("s", "y", "agent") == 2
