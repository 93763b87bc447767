"""Peers cannot fill the disk, and nothing that a node rejects over its quota is lost."""

import pytest

from covey.config.state_directory import StateDirectory
from covey.node.report.writer import ARCHIVE_FILE, ReportWriter
from tests.support.covey_peer import ScriptedCoveyPeer
from tests.support.p2pa_peer import ScriptedPeer

pytestmark = pytest.mark.anyio

LARGE_VALUE = "x" * 60_000
TASK = {"status": "done", "attempts": 0, "title": "t", "priority": 5, "createdAt": 1, "createdBy": "x"}
OP_FACTORIES = {
    "records": lambda peer, n: peer.make_signed_op(f"@covey/chunk/{n}", value=LARGE_VALUE),
    "deletions": lambda peer, n: peer.make_signed_op(f"k{n}", deleted=True, value=LARGE_VALUE),
    "removed elements": lambda peer, n: peer.make_signed_op(
        "s", "orset", adds={f"{n}": LARGE_VALUE}, removes=[f"{n}"]
    ),
    "settled tasks": lambda peer, n: peer.make_signed_op(
        f"@task/t{n}", "task", result=LARGE_VALUE[:16_000], **TASK
    ),
    "early ops": lambda peer, n: peer.make_signed_op(f"k{n}", value=LARGE_VALUE, at=10**14),
}


@pytest.fixture
async def member(cluster):
    return cluster.add_member("small", max_disk_mb=1)


@pytest.fixture
async def archive(cluster, member, tmp_path):
    """An archive file that uses the member's whole quota."""
    ReportWriter(member.node, StateDirectory(tmp_path))
    (tmp_path / ARCHIVE_FILE).write_bytes(bytes(1_000_000))
    await cluster.advance_time(1.5)
    return tmp_path / ARCHIVE_FILE


@pytest.mark.parametrize("kind", OP_FACTORIES)
async def test_no_op_kind_grows_store_beyond_quota(member, kind):
    peer = await ScriptedCoveyPeer(member).complete_handshake()
    for number in range(100):
        await peer.send_ops(OP_FACTORIES[kind](peer, number))
    assert "max_disk_mb" in member.node.state.quota.error_message
    # The margin is what one second of traffic adds.
    assert member.node.store.get_used_bytes() < 1_000_000 + 7 * len(LARGE_VALUE)


async def test_node_over_quota_stores_neither_mail_nor_rejections(member, archive):
    before, third = member.node.state.journal.last_seq, ScriptedPeer(member, "third")
    p2pa_peer = await ScriptedPeer(member).connect(snapshot=[third.make_signed_op("a", value=1)])
    await p2pa_peer.send_frame(type="update", ops=[third.make_signed_op("b", value=1)])
    await p2pa_peer.send_frame(type="message", id="m", text="Hello")
    assert (
        member.node.state.journal.last_seq,
        member.node.state.document.size,
        p2pa_peer.get_received_frames("ack"),
    ) == (before, 0, [])


async def test_rejected_data_arrives_after_space_is_freed(cluster, member, archive):
    other = cluster.add_member("other")
    ada, bob = member.create_agent("ada"), other.create_agent("bob")
    await ada.push_context(key="old", value=1)
    await cluster.connect(member, other)
    await bob.push_context(key="new", value=2)
    await bob.delete_context(key="old")
    await bob.send_peer_message(message="Hello", node_id="small")
    assert "Unconfirmed" in await bob.claim_task(task_id="job")
    assert (await ada.get_document(), await ada.read_messages()) == ({}, [])

    archive.unlink()
    await cluster.advance_time(2)
    assert (
        member.node.state.quota.error_message,
        other.node.replication.peer_manager.last_close_reasons[member.key],
    ) == (
        "",
        "resync",
    )
    await cluster.connect(member, other)
    assert (await ada.get_document(), [mail["text"] for mail in await ada.read_messages()]) == (
        {"new": 2},
        ["Hello"],
    )
    assert member.node.tasks.leases.get_active("job").holder == bob.caller.actor


async def test_peer_can_free_space_by_deleting_keys(cluster, member):
    await cluster.connect(member, other := cluster.add_member("other"))
    keys = [f"k{number}" for number in range(10)]
    other.node.state.document.put_values(dict.fromkeys(keys, LARGE_VALUE), "bob")
    await cluster.advance_time(2)
    assert member.node.state.quota.is_exceeded
    for key in keys:
        other.node.state.document.delete_key(key, "bob")
    await cluster.advance_time(2)
    assert (member.node.state.quota.is_exceeded, member.node.state.document.size) == (False, 0)


@pytest.mark.parametrize("kind", [*OP_FACTORIES, "new keys", "messages"])
async def test_one_peer_cannot_block_the_others(cluster, kind):
    member, other = await cluster.add_connected_members("small", "other", max_disk_mb=2)
    peer = await ScriptedCoveyPeer(member).complete_handshake()
    for number in range(120):
        if kind == "messages":
            await peer.send_frame(type="message", id=str(number), text=LARGE_VALUE)
        elif kind == "new keys":
            author = ScriptedPeer(member, f"author{number}", paired=False)
            await peer.send_ops(author.make_signed_op(f"k{number}", value=LARGE_VALUE))
        else:
            await peer.send_ops(OP_FACTORIES[kind](peer, number))
    assert ("unpaired nodes" if kind == "new keys" else "(old)") in member.node.state.quota.error_message

    ada, bob = member.create_agent("ada"), other.create_agent("bob")
    await cluster.advance_time()
    await bob.push_context(key="honest", value=1)
    await bob.send_peer_message(message="Hello", node_id=ada.address)
    await cluster.advance_time()
    assert member.node.state.document.get("honest") == b"1"
    assert not other.node.agents.outbox.count_pending()


async def test_node_over_quota_accepts_task_deletion(cluster, member, tmp_path):
    await cluster.connect(member, other := cluster.add_member("other"))
    bob = other.create_agent("bob")
    await bob.create_task(title="Task", task_id="t")
    await cluster.advance_time()
    (tmp_path / "filler").write_bytes(bytes(1_000_000))
    member.node.state.quota.extra_files.append(tmp_path / "filler")
    await cluster.advance_time(2)
    other.node.tasks.deleter.delete_task(bob.caller.actor, other.node.tasks.backlog.get_task("t"))
    await cluster.advance_time()
    assert member.node.tasks.backlog.get_task("t").is_deleted
