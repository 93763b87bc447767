"""The protocol v4 rules that need a whole node to test: the handshake, snapshots, leases and mail."""

import pytest

from covey.protocol import snapshots
from covey.protocol.hlc import DAY_MS, MINUTE_MS
from tests.support.cluster import MemoryStream
from tests.support.p2pa_peer import ScriptedPeer
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio


@pytest.fixture
async def member(cluster):
    return cluster.add_member("solo")


def get_bye_reasons(peer):
    return [bye["reason"] for bye in peer.get_received_frames("bye")]


async def test_peer_without_hello_gets_unsplit_snapshot_and_plain_messages_at_v3(cluster, member):
    agent, p2pa_peer = member.create_agent(), ScriptedPeer(member)
    await agent.create_task(title="Unseen")
    await agent.ask_peer(node_id="old", question="There?")
    p2pa_peer.stream, node_stream = MemoryStream.create_pair(p2pa_peer.key, member.key)
    member.serve(node_stream)
    await cluster.advance_time(4.5)
    assert [frame["type"] for frame in p2pa_peer.get_received_frames()] == ["hello"]
    await cluster.advance_time(2)
    _, snapshot, message = p2pa_peer.get_received_frames()
    assert (sorted(snapshot), [op["key"] for op in snapshot["ops"]]) == (
        ["ops", "type", "v"],
        [f"@agent/{member.id}"],
    )
    assert (snapshot["v"], message["v"], {"to", "corr", "intent"} & message.keys()) == (3, 3, set())


@pytest.mark.parametrize("reason", ["unauthorized", "shutdown", "malformed"])
async def test_every_frame_after_hello_carries_the_agreed_version(cluster, member, reason):
    p2pa_peer = await ScriptedPeer(member).connect(max=3)
    await member.create_agent().push_context(key="k", value=1)
    await p2pa_peer.send_frame(v=3, type="message", id="m", text="Hello")
    if reason == "unauthorized":
        member.node.peers.set_paired([])
    elif reason == "shutdown":
        await member.stop()
    else:
        await p2pa_peer.send_frame(
            v=3, type="update", ops=[p2pa_peer.make_signed_op("k", value=1) | {"key": "other"}]
        )
    await cluster.advance_time()
    assert get_bye_reasons(p2pa_peer) == [reason]
    assert {(frame["type"], frame["v"]) for frame in p2pa_peer.get_received_frames()[1:]} == {
        (kind, 3) for kind in ("snapshot", "update", "ack", "bye")
    }


async def test_empty_replica_is_sent_as_one_empty_part(member):
    (part,) = (await ScriptedPeer(member).connect()).get_received_frames("snapshot")
    assert (part["part"], part["ops"]) == (1, [])


async def test_connection_accepts_one_snapshot_with_parts_in_any_order(member):
    p2pa_peer = await ScriptedPeer(member).connect(snapshot=None)
    for key, part in [("second", 2), ("repeat", 2), ("first", 1), ("later", 1)]:
        await p2pa_peer.send_frame(
            type="snapshot", ops=[p2pa_peer.make_signed_op(key, value=1)], part=part, of=2
        )
    assert (await member.create_agent().get_document(), get_bye_reasons(p2pa_peer)) == (
        {"first": 1, "second": 1},
        [],
    )


async def test_snapshot_part_is_ignored_after_two_minutes(cluster, member):
    p2pa_peer = await ScriptedPeer(member).connect(snapshot=None)
    for key, part in [("in-time", 1), ("late", 2)]:
        await cluster.advance_time(61)
        await p2pa_peer.send_frame(
            type="snapshot", ops=[p2pa_peer.make_signed_op(key, value=1)], part=part, of=3
        )
    assert await member.create_agent().get_document() == {"in-time": 1}


@pytest.mark.parametrize(
    ("part", "of", "reason"), [(2, 4, "malformed"), (4, 3, "malformed"), (2, 3, "oversized")]
)
async def test_snapshot_with_inconsistent_part_count_closes_connection(member, monkeypatch, part, of, reason):
    monkeypatch.setattr(snapshots, "MAX_OPS_RECEIVED", 1)
    p2pa_peer = await ScriptedPeer(member).connect(snapshot=None)
    await p2pa_peer.send_frame(type="snapshot", ops=[p2pa_peer.make_signed_op("a", value=1)], part=1, of=3)
    await p2pa_peer.send_frame(
        type="snapshot", ops=[p2pa_peer.make_signed_op("b", value=1)], part=part, of=of
    )
    assert (await member.create_agent().get_document(), get_bye_reasons(p2pa_peer)) == ({"a": 1}, [reason])


async def test_snapshot_is_sorted_and_omits_what_p2pa_would_garbage_collect(member):
    agent = member.create_agent()
    for name in ("old", "new"):
        member.clock_offset_ms = 0 if name == "old" else 8 * DAY_MS
        await agent.push_context(key=f"z-{name}", value=1)
        await agent.push_context(key=f"gone-{name}", value=1)
        await agent.delete_context(key=f"gone-{name}")
        await agent.create_task(title="Work", task_id=name)
        await agent.claim_task(task_id=name)
        await agent.complete_task(task_id=name)
    keys = [op["key"] for op in (await ScriptedPeer(member).connect()).get_received_ops("snapshot")]
    assert list(dict.fromkeys(keys))[1:] == ["@claim/new", "@task/new", "gone-new", "z-new", "z-old"]


async def test_conflict_log_retains_ten_per_peer_and_fifty_in_total(member):
    keys = [f"k{number}" for number in range(12)]
    member.node.state.document.put_values(dict.fromkeys(keys, 0), "ada")
    peers = [await ScriptedPeer(member, f"old{number}").connect() for number in range(6)]
    for peer in peers:
        await peer.send_frame(type="update", ops=[peer.make_signed_op(key, value=1) for key in keys])
    assert [(item.winner.node, item.key) for item in member.node.state.conflicts.items] == [
        (peer.id, key) for peer in peers[1:] for key in keys[2:]
    ]


async def test_lease_is_claimable_30_seconds_after_expiry_and_release_repeats_claim(cluster, member):
    agent, p2pa_peer = member.create_agent(), await ScriptedPeer(member).connect()
    await p2pa_peer.send_frame(
        type="update", ops=[p2pa_peer.make_signed_op("@claim/job", "claim", gen=4, ttl=1000)]
    )
    await cluster.advance_time(30)
    with pytest.raises(ToolError, match="has just run out"):
        await agent.claim_task(task_id="job")
    await cluster.advance_time(1)
    await agent.claim_task(task_id="job", note="mine")
    await agent.release_task(task_id="job")
    await cluster.advance_time()
    claimed, released = (
        op["entry"] for op in p2pa_peer.get_received_ops("update") if op["key"] == "@claim/job"
    )
    assert claimed["gen"] == 5
    assert released == claimed | {"released": True, "sig": released["sig"]} != claimed


async def test_task_is_written_before_its_lease_is_released(cluster, member):
    agent = member.create_agent()
    await agent.create_task(title="Work", task_id="t")
    await agent.next_task()
    p2pa_peer = await ScriptedPeer(member).connect()
    await agent.complete_task(task_id="t", result=1)
    await agent.complete_task(task_id="t", result=1)
    await cluster.advance_time()
    assert [op["key"] for op in p2pa_peer.get_received_ops("update")] == ["@task/t", "@claim/t"]


async def test_any_write_keeps_presence_record_live(cluster, member):
    agent, p2pa_peer = member.create_agent(), await ScriptedPeer(member).connect()
    presence_record = {"role": "scribe", "status": "idle", "at": "2020-01-01T00:00:00.000Z"}
    await p2pa_peer.send_frame(
        type="update", ops=[p2pa_peer.make_signed_op(f"@agent/{p2pa_peer.id}", value=presence_record)]
    )
    member.clock_offset_ms = 4 * MINUTE_MS
    await p2pa_peer.send_frame(type="update", ops=[p2pa_peer.make_signed_op("k", value=1)])
    for minutes, is_live in [(8, True), (10, False)]:
        member.clock_offset_ms = minutes * MINUTE_MS
        assert [a["live"] for a in (await agent.list_agents())["agents"] if not a["isSelf"]] == [is_live]


async def test_message_is_resent_on_each_connection_until_acknowledged(cluster, member):
    p2pa_peer = ScriptedPeer(member)
    await member.create_agent().send_peer_message(message="To all")
    copies = []
    for acknowledges in (False, True, False):
        await p2pa_peer.connect()
        copies.append(len(messages := p2pa_peer.get_received_frames("message")))
        if acknowledges:
            await p2pa_peer.send_frame(type="ack", ids=[messages[0]["id"]])
        await p2pa_peer.send_frame(type="bye", reason="shutdown")
    assert copies == [1, 1, 0]


async def test_message_without_id_is_delivered_each_time_and_never_acknowledged(member):
    agent, p2pa_peer = member.create_agent(), await ScriptedPeer(member).connect()
    for _ in range(2):
        await p2pa_peer.send_frame(type="message", text="Again")
    assert (len(await agent.read_messages()), p2pa_peer.get_received_frames("ack")) == (2, [])
