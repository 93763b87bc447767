"""A plain v4 peer converges with a Covey node, and P2PA's own bugs do not affect that node."""

import json

import pytest

from covey.protocol import snapshots
from covey.protocol.canonical_json import encode_canonical
from tests.support.p2pa_peer import P2PA_CAPABILITIES, ScriptedPeer

pytestmark = pytest.mark.anyio


@pytest.fixture
async def member(cluster):
    return cluster.add_member("solo")


async def test_unknown_peer_receives_no_bytes(member):
    await member.create_agent().push_context(key="secret", value="s3cret")
    unknown_peer = await ScriptedPeer(member, paired=False).connect()
    assert unknown_peer.stream.closed
    assert unknown_peer.stream.other.written == []
    assert (await member.create_agent().sync_health())["blockedConnections"] == 1


async def test_hello_has_no_digest_and_snapshot_is_always_sent(member):
    agent = member.create_agent()
    await agent.set_add(key="s", value="x")
    health = await agent.sync_health()
    matching_digest = {
        "state": health["stateHash"],
        "claims": health["claimsHash"],
        "tasks": health["tasksHash"],
    }
    p2pa_peer = await ScriptedPeer(member).connect(digest=matching_digest)
    assert "digest" not in p2pa_peer.get_received_frames("hello")[0]
    assert "s" in [op["key"] for op in p2pa_peer.get_received_ops("snapshot")]


async def test_removing_element_added_by_two_partitioned_nodes_removes_it_everywhere(cluster):
    one, other = cluster.add_member("one"), cluster.add_member("other")
    ada, bob = one.create_agent("ada"), other.create_agent("bob")
    for agent in (ada, bob):
        await agent.set_add(key="s", value="x")
    await cluster.connect(one, other)
    await ada.set_remove(key="s", value="x")
    await cluster.advance_time()
    assert await bob.get_document() == {"s": []}


async def test_set_over_entry_limit_reaches_new_covey_and_p2pa_peers(cluster, member):
    values = [f"{number:0100}" for number in range(700)]
    for value in values:
        member.node.state.document.add_to_set("s", value, "ada")
    pieces = [op["entry"] for op in (await ScriptedPeer(member).connect()).get_received_ops("snapshot")]
    assert all(len(encode_canonical(piece)) <= 65_536 for piece in pieces)
    assert sorted({value for piece in pieces for value in piece["adds"].values()}) == values
    await cluster.connect(member, late := cluster.add_member("late"))
    assert sorted(json.loads(late.node.state.document.get("s"))) == values


async def test_element_added_before_plain_value_stays_removed_in_any_order(member):
    p2pa_peer = await ScriptedPeer(member).connect()
    agent = member.create_agent()
    await agent.set_add(key="s", value="old")
    late_plain = p2pa_peer.make_signed_op("s", value="plain", at=1)
    await p2pa_peer.send_frame(type="ack", ids=["pause"])
    await agent.set_add(key="s", value="new")
    await p2pa_peer.send_frame(type="update", ops=[late_plain])
    assert await agent.get_document() == {"s": ["new"]}


async def test_wiped_node_recovers_own_writes_from_snapshot(cluster, member):
    await member.create_agent().push_context(key="mine", value=1)
    snapshot_ops = (await ScriptedPeer(member).connect()).get_received_ops("snapshot")
    await member.stop()
    member.database.unlink()
    member.start()
    p2pa_peer = ScriptedPeer(member)
    merged_op = p2pa_peer.make_unsigned_op("s", "orset", n=member.id, adds={"theirs": 2}, removes=[])
    await p2pa_peer.connect(snapshot=[*snapshot_ops, merged_op])
    assert await member.create_agent().get_document() == {"mine": 1, "s": [2]}


@pytest.mark.parametrize("require_signatures", [False, True])
async def test_merged_sets_are_vouched_for_and_relayed_under_either_policy(cluster, require_signatures):
    near, far = await cluster.add_connected_members("near", "far", require_signatures=require_signatures)
    p2pa_peer = ScriptedPeer(near)
    await p2pa_peer.connect(snapshot=[p2pa_peer.make_unsigned_op("s", "orset", adds={"a": 1}, removes=[])])
    await p2pa_peer.send_frame(type="update", ops=[p2pa_peer.make_unsigned_op("plain", value=2)])
    reader = far.create_agent()
    assert await reader.get_document() == ({"s": [1]} if require_signatures else {"s": [1], "plain": 2})
    assert (await reader.wait_for_event("state", keys=["s"]))["address"] == p2pa_peer.id


async def test_unsigned_op_cannot_override_signed_value_or_impersonate_node(member):
    agent = member.create_agent()
    await agent.push_context(key="k", value="signed")
    await agent.claim_task(task_id="job")
    p2pa_peer = ScriptedPeer(member)
    await p2pa_peer.connect(
        snapshot=[
            p2pa_peer.make_unsigned_op("k", value="forged", at=1000, n=member.id),
            p2pa_peer.make_unsigned_op("@claim/job", "claim", gen=9, ttl=1000, released=True),
            p2pa_peer.make_unsigned_op("@claim/other", "claim", gen=0, ttl=60_000, n=member.id),
            p2pa_peer.make_signed_op("@covey/task/t/title", value="not P2PA's to write"),
        ]
    )
    assert await agent.get_document() == {"k": "signed"}
    assert [(c["taskId"], c["heldByYou"]) for c in (await agent.list_claims())["claims"]] == [("job", True)]
    assert member.node.state.replica.get_cell("@covey/task/t/title").newest is None


async def test_bad_signature_closes_connection_but_other_ops_in_frame_merge(member):
    p2pa_peer = await ScriptedPeer(member).connect()
    forged = p2pa_peer.make_signed_op("bad", value=1)
    forged["entry"]["value"] = 2
    await p2pa_peer.send_frame(type="update", ops=[forged, p2pa_peer.make_signed_op("good", value=1)])
    assert [bye["reason"] for bye in p2pa_peer.get_received_frames("bye")] == ["malformed"]
    assert await member.create_agent().get_document() == {"good": 1}


async def test_update_with_another_nodes_op_is_rejected_whole(member):
    p2pa_peer, third = await ScriptedPeer(member).connect(), ScriptedPeer(member, "third")
    await p2pa_peer.send_frame(
        type="update", ops=[p2pa_peer.make_signed_op("a", value=1), third.make_signed_op("b", value=1)]
    )
    assert await member.create_agent().get_document() == {}


async def test_character_split_across_chunks_and_lone_surrogate_are_preserved(member):
    p2pa_peer = await ScriptedPeer(member).connect()
    ops = [
        p2pa_peer.make_signed_op("k", value="café"),
        p2pa_peer.make_signed_op("cut", value="half \ud83d"),
        p2pa_peer.make_signed_op("bare"),
    ]
    line = encode_canonical({"type": "update", "v": 4, "ops": ops}) + b"\n"
    split = line.index("é".encode()) + 1
    await p2pa_peer.send_bytes(line[:split])
    await p2pa_peer.send_bytes(line[split:])
    await member.restart()
    agent = member.create_agent()
    assert await agent.get_document() == {"bare": None, "cut": "half \ud83d", "k": "café"}
    assert await agent.call_for_data("pull_context", key="cut") == "half \ufffd"


async def test_peer_without_task_capability_receives_no_tasks(cluster, member):
    agent = member.create_agent()
    await agent.create_task(title="Before")
    p2pa_peer = await ScriptedPeer(member).connect(caps=P2PA_CAPABILITIES[:-1])
    await agent.create_task(title="After")
    await agent.push_context(key="k", value=1)
    await cluster.advance_time()
    keys = [op["key"] for op in p2pa_peer.get_received_ops("snapshot") + p2pa_peer.get_received_ops("update")]
    assert "k" in keys
    assert not [key for key in keys if key.startswith("@task/")]


async def test_large_snapshot_waits_for_slow_reader(cluster, member):
    member.node.state.document.put_values({f"k{number}": "x" * 60_000 for number in range(320)}, "ada")
    p2pa_peer = ScriptedPeer(member)
    await p2pa_peer.connect()
    p2pa_peer.stream.other.writable.clear()
    await cluster.advance_time(30)
    p2pa_peer.stream.other.writable.set()
    await cluster.advance_time(30)
    assert len(p2pa_peer.get_received_ops("snapshot")) == 320
    assert not p2pa_peer.stream.closed


async def test_tombstones_do_not_push_snapshot_over_p2pa_limit(member, monkeypatch):
    monkeypatch.setattr("covey.node.replication.p2pa_snapshot.MAX_OPS_SENT", 10)
    monkeypatch.setitem(snapshots.P2PA_QUOTAS, "keys", 8)
    member.node.state.document.put_values({f"k{number}": 1 for number in range(25)}, "ada")
    for number in range(5, 25):
        member.node.state.document.delete_key(f"k{number}", "ada")
    sent = (await ScriptedPeer(member).connect()).get_received_ops("snapshot")
    assert len(sent) == 10
    assert sum("value" in op["entry"] for op in sent) == 5


async def test_replay_of_over_100_messages_stays_within_p2pa_rate_limit(cluster, member):
    p2pa_peer = ScriptedPeer(member)
    agent = member.create_agent()
    for number in range(900):
        await agent.send_peer_message(message=str(number), node_id="old")
    await p2pa_peer.connect()
    assert len(p2pa_peer.get_received_frames()) < 600
    await cluster.advance_time(10)
    assert [message["text"] for message in p2pa_peer.get_received_frames("message")] == [
        str(number) for number in range(900)
    ]
