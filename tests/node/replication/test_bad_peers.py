"""Oversized, deeply nested and flooding input is rejected in bounded memory; other peers are unaffected."""

import asyncio
import tracemalloc

import pytest

from covey.node.replication import sender, validator
from covey.node.reservations.index import Reservation
from covey.protocol.canonical_json import encode_canonical, parse_json
from covey.protocol.frames import MAX_FRAME_SIZE
from tests.support.cluster import MemoryStream, derive_identity
from tests.support.covey_peer import ScriptedCoveyPeer

pytestmark = pytest.mark.anyio

TASK = {"status": "open", "attempts": 0, "title": "t", "priority": 5, "createdAt": 1}


@pytest.fixture
async def peer(cluster):
    """A scripted peer of a node whose session with an honest peer must survive the test."""
    node, honest = await cluster.add_connected_members("node", "honest")
    session = node.node.replication.peer_manager.sessions[honest.key]
    yield await ScriptedCoveyPeer(node).complete_handshake()
    await honest.create_agent().push_context(key="after", value=1)
    await cluster.advance_time()
    assert (node.node.state.document.get("after"), session.connection.close_reason) == (b"1", None)
    await node.restart()


@pytest.mark.parametrize(
    ("chunk", "reason"),
    [
        (b"x" * 65536, "oversized"),
        (b"x" * (MAX_FRAME_SIZE + 1) + b"\n", "oversized"),
        (b"\n" * 65536, "rate-limit"),
        (b"[" * 1_000_000 + b"\n", "rate-limit"),
        (b'{"type":"ping","v":9}\n', "version-mismatch"),
    ],
    ids=["endless line", "long line", "blank lines", "deep lines", "later version"],
)
async def test_flood_is_disconnected_early_in_bounded_memory(peer, chunk, reason):
    connection = peer.member.node.replication.peer_manager.sessions[peer.key].connection
    tracemalloc.start()
    try:
        for _ in range(200):
            peer.stream.other._incoming.put_nowait(chunk)
        await asyncio.sleep(0.2)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (peer.get_bye_reason(), peer.stream.closed) == (reason, True)
    assert connection.bytes_received < 10 * MAX_FRAME_SIZE
    assert peak < 8 * MAX_FRAME_SIZE


@pytest.mark.parametrize(("depth", "is_stored"), [(32, True), (33, False), (5000, False)])
async def test_too_deeply_nested_value_discards_its_frame(peer, depth, is_stored):
    line = encode_canonical({"type": "ops", "v": 4, "ops": [peer.make_signed_op("deep", value="@")]})
    nested = b"[" * depth + b"]" * depth
    if is_stored:
        await peer.send_ops(peer.make_signed_op("deep", value=parse_json(nested)))
    else:
        await peer.send_bytes(line.replace(b'"@"', nested) + b"\n")
    assert (peer.member.node.state.document.get("deep"), peer.get_bye_reason()) == (
        nested if is_stored else None,
        None,
    )


async def test_oversized_entry_is_rejected_without_its_frame(peer):
    await peer.send_ops(peer.make_signed_op("big", value="x" * 66_000), peer.make_signed_op("small", value=1))
    assert [key for key, _ in peer.member.node.state.document.items()] == ["small"]


async def test_forged_op_closes_connection(peer):
    await peer.send_ops(peer.make_signed_op("k", value=1) | {"key": "other"})
    assert (peer.get_bye_reason(), peer.member.node.state.document.size) == ("malformed", 0)


@pytest.mark.parametrize("floor", [{"w": 10**30, "c": 0, "n": "n"}, {"w": 1, "c": 10**30, "n": "n"}])
async def test_number_that_cannot_round_trip_is_not_stored(peer, floor):
    op = peer.make_signed_op("set", "orset", adds={"t": 1}, removes=[], floor=floor)
    await peer.send_bytes(
        encode_canonical({"type": "ops", "v": 4, "ops": [op]}).replace(b"1e+30", b"%d" % 10**30) + b"\n"
    )
    assert (peer.member.node.state.document.size, peer.get_bye_reason()) == (0, None)


async def test_ops_and_records_per_task_are_limited(peer, monkeypatch):
    monkeypatch.setattr(validator, "MAX_OPS_PER_TASK", 5)
    monkeypatch.setattr(validator, "MAX_RECORDS_PER_TASK", 7)
    await peer.send_ops(
        *(peer.make_signed_op("@task/t", "task", at=-n, createdBy=peer.id, **TASK) for n in range(20))
    )
    await peer.send_ops(*(peer.make_signed_op(f"@covey/task/t/late.{n}", value=n) for n in range(20)))
    node = peer.member.node
    assert (
        len(node.state.replica.get_cell("@task/t").ops),
        len(node.tasks.backlog.get_task("t").late_results),
    ) == (5, 7)


async def test_presence_records_of_unknown_nodes_are_limited(peer, monkeypatch):
    monkeypatch.setattr(validator, "MAX_PRESENCE_RECORDS", 5)
    authors = [ScriptedCoveyPeer(peer.member, f"ghost{number}", paired=False) for number in range(9)]
    await peer.send_ops(*(author.make_signed_op(f"@agent/{author.id}", value={}) for author in authors))
    assert len(list(peer.member.node.state.replica.iter_cells("@agent/"))) == 5
    monkeypatch.undo()


async def test_reservation_under_another_node_id_is_ignored(peer):
    now = peer.member.now()
    record = {"patterns": ["**"], "since": now, "until": now + 9000, "renews": True}
    await peer.send_ops(peer.make_signed_op(f"@covey/files/{peer.member.id}/0", value=record))
    assert peer.member.node.reservations.index.by_key == {}


async def test_remote_reservations_are_not_compared_with_each_other(peer, cluster, monkeypatch):
    await peer.member.create_agent().reserve_files(paths=["a.py"])
    await cluster.advance_time(3)
    compared, now = [], peer.member.now()
    monkeypatch.setattr(Reservation, "blocks_actor", lambda reservation, *_: compared.append(reservation))
    record = {"patterns": ["**/x"], "since": now, "until": now + 9000}
    await peer.send_ops(
        *(peer.make_signed_op(f"@covey/files/{peer.id}/{slot}", value=record) for slot in range(50))
    )
    await cluster.advance_time(3.5)
    assert len(compared) == 50


async def test_peer_that_never_reads_answers_is_disconnected(peer, monkeypatch):
    monkeypatch.setattr("covey.node.replication.connection._MAX_QUEUED_BYTES", 10_000)
    peer.stream.other.writable.clear()
    await peer.send_bytes(b'{"type":"barrier","v":4,"id":1,"keys":[]}\n' * 1000)
    assert peer.member.node.replication.peer_manager.last_close_reasons[peer.key] == "slow-consumer"


async def test_deferred_ops_for_unresponsive_peer_are_bounded(peer, cluster, monkeypatch):
    monkeypatch.setattr(sender, "_MAX_DEFERRED_OPS", 10)
    honest = cluster.members[1]
    await peer.send_frame(type="links", covey=[honest.id], p2pa=[])
    honest.node.state.document.put_values({f"k{number}": 1 for number in range(50)}, "agent")
    await cluster.advance_time(2)
    assert len(peer.member.node.replication.peer_manager.sessions[peer.key]._sender._deferred_ops) <= 10


async def test_peer_that_never_sends_offered_ops_delays_others_once(peer, cluster):
    node = peer.member
    for timeout_seconds in (3.1, 0.1):
        await peer.send_frame(type="offer", ops=[[1, "never", "0" * 16]])
        late = cluster.add_member(f"late{timeout_seconds}")
        late.node.state.document.put_values({late.name: 1}, "agent")
        await cluster.connect(node, late)
        await cluster.advance_time(timeout_seconds)
        assert node.node.state.document.get(late.name) == b"1"


async def test_merging_large_frame_yields_to_other_peers(peer, cluster):
    node, honest = cluster.members
    order = []

    def advance_clock(change):
        order.append(change.op.key)
        node.clock_offset_ms += 1

    node.node.state.replica.watch_prefix("", advance_clock)
    flood = {
        "type": "ops",
        "v": 4,
        "ops": [peer.make_signed_op(f"k{number}", value=1) for number in range(400)],
    }
    urgent = {"type": "ops", "v": 4, "ops": [honest.node.state.replica.create_value_op("urgent", 1)]}
    peer.stream.other._incoming.put_nowait(encode_canonical(flood) + b"\n")
    cluster.streams[node, honest]._incoming.put_nowait(encode_canonical(urgent) + b"\n")
    await cluster.advance_time()
    assert (len(order), order.index("urgent") < 100) == (401, True)


async def test_streams_per_peer_are_limited(peer):
    streams = [MemoryStream.create_pair(peer.key, peer.member.key)[1] for _ in range(50)]
    for stream in streams:
        peer.member.serve(stream)
    await asyncio.sleep(0.1)
    assert sum(not stream.closed for stream in streams) == 7


async def test_open_node_limits_guests_but_accepts_paired_peers(cluster):
    node = cluster.add_member("node", auth="open")
    streams = [
        MemoryStream.create_pair(derive_identity(f"guest{number}").public_key, node.key)[1]
        for number in range(150)
    ]
    for stream in streams:
        node.serve(stream)
    await cluster.connect(node, paired_member := cluster.add_member("friend"))
    assert (
        sum(not stream.closed for stream in streams),
        list(node.node.replication.peer_manager.sessions),
    ) == (
        128,
        [paired_member.key],
    )


async def test_stream_error_does_not_affect_other_streams(peer):
    async def raise_reset():
        raise ConnectionResetError

    peer.stream.other.read = raise_reset
    await peer.send_frame(type="ping")
    assert peer.member.node.replication.peer_manager.last_close_reasons[peer.key] == "disconnected"
