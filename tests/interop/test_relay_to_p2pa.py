"""Relaying other nodes' writes to a P2PA peer, which accepts them only in a snapshot. On virtual time."""

import pytest

from covey.protocol import snapshots
from tests.support.p2pa_peer import P2PA_CAPABILITIES, ScriptedPeer
from tests.support.virtual_time import anyio_backend as anyio_backend

pytestmark = pytest.mark.anyio


def get_received_keys(p2pa_peer, kind):
    return [op["key"] for op in p2pa_peer.get_received_ops(kind)]


def get_bye_reasons(p2pa_peer):
    return [bye["reason"] for bye in p2pa_peer.get_received_frames("bye")]


async def test_relayed_writes_use_open_snapshot_then_one_reconnection(cluster):
    relay, origin = await cluster.add_connected_members("near", "far")
    p2pa_peer = await ScriptedPeer(relay).connect()
    origin.node.state.document.put_values({"early": 1}, "bob")
    await cluster.advance_time()
    assert (
        get_received_keys(p2pa_peer, "snapshot").count("early"),
        get_received_keys(p2pa_peer, "update"),
    ) == (1, [])

    await cluster.advance_time(200)
    relay.node.state.document.put_values({"own": 1}, "ada")
    await cluster.advance_time(5)
    assert (get_received_keys(p2pa_peer, "update"), get_bye_reasons(p2pa_peer)) == (["own"], [])

    origin.node.state.document.put_values({"late": 1}, "bob")
    await cluster.advance_time(2)
    assert get_bye_reasons(p2pa_peer) == ["resync"]
    await p2pa_peer.connect()
    await cluster.advance_time(200)
    assert ("late" in get_received_keys(p2pa_peer, "snapshot"), get_bye_reasons(p2pa_peer)) == (True, [])


@pytest.mark.parametrize(
    ("caps", "expected_op_count"), [(P2PA_CAPABILITIES, 60), (P2PA_CAPABILITIES[:-1], 50), (("sig",), 0)]
)
async def test_steady_writes_stay_within_snapshot_limit_without_reconnect_loop(
    cluster, monkeypatch, caps, expected_op_count
):
    monkeypatch.setattr(snapshots, "MAX_OPS_RECEIVED", 60)
    monkeypatch.setattr(snapshots, "MAX_OPS_SENT", 50)
    relay, origin = await cluster.add_connected_members("near", "far")
    p2pa_peer = await ScriptedPeer(relay).connect(caps=caps)
    for number in range(95):
        origin.node.state.document.put_values({"k": number}, "bob")
        await cluster.advance_time(1)
    assert (len(get_received_keys(p2pa_peer, "snapshot")), get_bye_reasons(p2pa_peer)) == (
        expected_op_count,
        [],
    )
    await cluster.advance_time(10)
    assert get_bye_reasons(p2pa_peer) == ["resync"]


async def test_continuous_writes_do_not_exhaust_snapshot_parts(cluster):
    relay, origin = await cluster.add_connected_members("near", "far")
    p2pa_peer = await ScriptedPeer(relay).connect()
    for number in range(950):
        origin.node.state.document.put_values({"k": number}, "bob")
        await cluster.advance_time(0.1)
    await cluster.advance_time(1)
    parts = p2pa_peer.get_received_frames("snapshot")
    assert [part["part"] for part in parts] == list(range(1, len(parts) + 1))
    assert len(parts) < parts[0]["of"]
    assert parts[-1]["ops"][-1]["entry"]["value"] == 949


async def test_writes_from_directly_connected_node_are_not_relayed(cluster):
    relay, origin = await cluster.add_connected_members("near", "far")
    p2pa_peer, _ = await ScriptedPeer(relay).connect(), await ScriptedPeer(origin).connect()
    await cluster.advance_time(200)
    origin.node.state.document.put_values({"k": 1}, "bob")
    await cluster.advance_time(5)
    assert ("k" in get_received_keys(p2pa_peer, "snapshot"), get_bye_reasons(p2pa_peer)) == (False, [])


async def test_signed_set_ops_are_sent_only_to_peer_without_the_set(cluster):
    member = cluster.add_member("solo")
    for value in "abc":
        member.node.state.document.add_to_set("s", value, "ada")
    member.node.state.document.remove_from_set("s", "a", "ada")
    p2pa_peer = await ScriptedPeer(member).connect()
    merged, *signed = p2pa_peer.get_received_ops("snapshot")
    assert [list(op["entry"]["adds"].values()) for op in signed if op["entry"]["sig"]] == [[], ["b"], ["c"]]
    await p2pa_peer.stream.close()
    await p2pa_peer.connect(snapshot=[merged])
    assert p2pa_peer.get_received_ops("snapshot") == [merged]


async def test_p2pa_set_over_entry_limit_is_accepted(cluster):
    p2pa_peer = ScriptedPeer(member := cluster.add_member("solo"))
    await p2pa_peer.connect(
        snapshot=[
            p2pa_peer.make_signed_op("s", "orset", adds={f"t{n}": "x" * 999 for n in range(99)}, removes=[])
        ]
    )
    assert len(member.node.state.replica.get_value_cell("s").members.elements) == 99


async def test_omitted_entry_count_tracks_replica_changes(cluster, monkeypatch):
    monkeypatch.setitem(snapshots.P2PA_QUOTAS, "keys", 3)
    member = cluster.add_member("solo")
    member.node.state.document.put_values(dict.fromkeys("abcd", 1), "ada")
    session = member.node.replication.peer_manager.sessions[(await ScriptedPeer(member).connect()).key]
    assert session.omitted_count == 1
    member.node.state.document.put_values(dict.fromkeys("def", 2), "ada")
    assert session.omitted_count == 3
    member.node.state.document.delete_key("a", "ada")
    assert session.omitted_count == 2
