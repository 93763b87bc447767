"""A copy of a state directory reaches only its own node, and two running copies are detected."""

import shutil
import time

from covey.operations.table import PullContext, PushContext, SendPeerMessage
from tests.support.waiting import wait_until

DUPLICATE_MESSAGE = "Two running nodes have the identity of"


def copy_state_directory(source, target):
    shutil.copytree(source.path, target.path, ignore=shutil.ignore_patterns("*.sock"))


def test_copy_never_reaches_original_node(machine):
    original, copy = machine("original").start_node(), machine("copy")
    with original.open_client() as client:
        client.call(PushContext(key="plan", value="kept"))
    copy_state_directory(original, copy)

    assert copy.get_status() is None
    assert "not running" in copy.run_command("stop").stdout
    error_output = copy.run_expecting_error("set", "plan", "changed")
    assert f"is a copy of {original.path}, whose node is running" in error_output
    with original.open_client() as client:
        assert client.call(PullContext()).values == {"plan": "kept"}

    original.stop_node()
    assert "kept" in copy.run_command("get", "plan").stdout


def test_directory_is_reachable_through_symlink_and_after_move(machine):
    original, link, moved = machine("original").start_node(), machine("link"), machine("moved")
    link.path.symlink_to(original.path)
    assert str(original.get_status().pid) in link.run_command("status").stdout

    original.stop_node()
    original.path.rename(moved.path)
    assert moved.start_node().get_status().problems == ()


def test_two_running_copies_are_reported_and_peer_keeps_one(machine):
    original, peer, copy = machine("original"), machine("peer"), machine("copy")
    original.pair_with(peer)
    copy_state_directory(original, copy)
    peer.start_node()
    original.start_node().wait_for_peers()
    copy.start_node()

    for member, name in ((peer, "original"), (original, "this node"), (copy, "this node")):
        wait_until(lambda: DUPLICATE_MESSAGE in " ".join(member.get_status().problems))  # noqa: B023
        assert f"{DUPLICATE_MESSAGE} {name}" in member.run_command("status").stderr
    assert "another copy of this node" in copy.run_command("doctor", "--wait", "0", check=False).stdout

    connection_count = (peer.path / "node.log").read_text().count("Connected to")
    with peer.open_client() as client:
        for number in range(10):
            client.call(SendPeerMessage(message=f"message-{number}"))
            time.sleep(0.2)
    assert (peer.path / "node.log").read_text().count("Connected to") == connection_count
    assert original.run_command("inbox").stdout.count("message-") == 10


def test_restarts_are_not_reported_as_duplicates(machine):
    laptop, desktop = machine("laptop"), machine("desktop")
    laptop.pair_with(desktop)
    desktop.start_node()
    for _ in range(2):
        laptop.start_node().wait_for_peers()
        laptop.kill_node()
    laptop.start_node().wait_for_peers()
    assert laptop.get_status().problems == desktop.get_status().problems == ()
