"""Covey nodes over the real Hyperswarm, with a DHT on loopback."""

import os
import subprocess

import psutil
import pytest

from covey.config.peers import initialize_node
from covey.net.hyperswarm.install import VERSION
from covey.operations import table
from tests.interop.hyperswarm_setup import (
    INTEROP_DIRECTORY,
    get_public_key,
    list_bridge_processes,
    list_transports,
    require_hyperswarm,
    set_paired_peers,
)
from tests.support.machines import has_exited
from tests.support.programs import require_program
from tests.support.teams import team as team
from tests.support.teams import wait_for_task
from tests.support.waiting import wait_until

OFFLINE_PEER_KEY = "8139770ea87d175f56a35466c34c7ecccb8d8a91b4ee37a25df60f5b8fc9b394"
TOPIC = "a-topic-for-this-test"


def get_document(client):
    return client.call(table.PullContext()).values


def wait_for_problem(machine, expected_text):
    return wait_until(lambda: [text for text in machine.get_status().problems if expected_text in text])[0]


def dial_as_unpaired(dht, machine, caps, *topic):
    command = ["node", INTEROP_DIRECTORY / "caller.cjs", dht, get_public_key(machine), caps, *topic]
    return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout


def test_paired_nodes_sync_and_bridge_restarts_and_exits_with_node(hyperswarm_machine):
    ada, bob = (hyperswarm_machine(label, transports="hyperswarm") for label in ("ada", "bob"))
    set_paired_peers(ada, get_public_key(bob))
    with ada.start_node().open_client() as writer:
        # Write several flow control windows of multibyte characters, which a wrong split would corrupt.
        for number in range(60):
            writer.call(table.PushContext(key=f"k{number}", value="é" * 30_000))
        # Bob rejects Ada's connections at first, and must accept them after pairing.
        set_paired_peers(bob, OFFLINE_PEER_KEY)
        bob.start_node()
        wait_until(lambda: list_bridge_processes(bob))
        with bob.open_client() as reader:
            wait_until(lambda: reader.call(table.SyncHealth()).blocked_connections)
            assert get_document(reader) == {}
            set_paired_peers(bob, get_public_key(ada))
            wait_until(lambda: bob.get_status().keys == 60)
            assert get_document(reader) == get_document(writer)
            assert list_transports(ada) == ["hyperswarm"]

            (bridge,) = list_bridge_processes(ada)
            seed = initialize_node(ada.state_directory)[0].seed.hex()
            assert seed not in f"{bridge.cmdline()}{bridge.environ()}"
            assert {socket.laddr.ip for socket in bridge.net_connections()} == {"127.0.0.1"}
            bridge.kill()
            writer.call(table.PushContext(key="later", value=1))
            wait_until(lambda: bob.get_status().keys == 61)
    assert ada.get_status().problems == ()
    (restarted_bridge,) = list_bridge_processes(ada)
    ada.kill_node()
    wait_until(lambda: has_exited(restarted_bridge))
    (idle_bridge,) = list_bridge_processes(bob)
    set_paired_peers(bob)
    wait_until(lambda: has_exited(idle_bridge))


def test_open_nodes_connect_by_topic_and_reject_public_key_alone(hyperswarm_machine, dht):
    ada, bob = (
        hyperswarm_machine(label, transports="hyperswarm", auth="open", topic=TOPIC) for label in "ab"
    )
    with ada.start_node().open_client() as writer, bob.start_node().open_client() as reader:
        writer.call(table.PushContext(key="k", value=1))
        wait_until(lambda: get_document(reader) == {"k": 1})
    assert [(peer.runs, peer.paired) for peer in ada.get_status().peers] == [("Covey", False)]
    assert dial_as_unpaired(dht, ada, "chunk") == "refused"
    assert dial_as_unpaired(dht, ada, "chunk,covey1", TOPIC) == "refused"
    # Hyperswarm closes one connection if Ada dials the announced peer at the same time. P2PA then redials.
    wait_until(lambda: dial_as_unpaired(dht, ada, "chunk", TOPIC) == "hello")


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"network": "lan"}, "`dht_bootstrap` names no DHT"),
        ({"dht_bootstrap": "127.0.0.1"}, "is not host:port"),
    ],
)
def test_status_reports_setting_that_disables_hyperswarm(machine, settings, expected_text):
    node = machine(transports="hyperswarm", **settings)
    set_paired_peers(node, OFFLINE_PEER_KEY, addresses=None)
    wait_for_problem(node.start_node(), expected_text)
    assert psutil.Process(node.get_status().pid).children() == []


@pytest.mark.posix
def test_status_reports_missing_node_js_then_disallowed_npm(machine, tmp_path):
    node_js = require_program("node")
    node = machine(transports="hyperswarm", dht_bootstrap="127.0.0.1:9")
    node.env |= {"PATH": str(tmp_path), "NODE_PATH": ""}
    set_paired_peers(node, OFFLINE_PEER_KEY, addresses=None)
    wait_for_problem(node.start_node(), "Node.js is missing")
    (tmp_path / "node").symlink_to(node_js)
    assert f"hyperswarm@{VERSION}" in wait_for_problem(node, "rules out npm")


@pytest.mark.posix
def test_package_installs_atomically_and_failure_is_reported(machine, dht, tmp_path):
    npm, online_marker = tmp_path / "npm", tmp_path / "online"
    npm.write_text(
        f'#!/bin/sh\necho "$@" > arguments\nmkdir node_modules\n'
        f"test -e '{online_marker}' || {{ echo 'no network' >&2; exit 1; }}\n"
        f"ln -s '{require_hyperswarm()}'/* node_modules\n"
    )
    npm.chmod(0o755)
    node = machine(transports="hyperswarm", network="internet", dht_bootstrap=dht)
    node.env |= {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "NODE_PATH": ""}
    set_paired_peers(node, OFFLINE_PEER_KEY)
    wait_for_problem(node.start_node(), "npm could not install hyperswarm (no network)")
    installed = node.path / f"hyperswarm-{VERSION}"
    assert not installed.exists()
    online_marker.touch()
    wait_until(lambda: node.get_status().problems == ())
    assert {"--ignore-scripts", f"hyperswarm@{VERSION}"} <= set((installed / "arguments").read_text().split())
    assert not list(node.path.glob(".npm-*"))


def test_commit_larger_than_the_flow_control_window_travels(hyperswarm_machine, team):
    ada, bob = (
        team.add_member(label, hyperswarm_machine(label, transports="hyperswarm")) for label in ("ada", "bob")
    )
    set_paired_peers(ada.machine, get_public_key(bob.machine))
    set_paired_peers(bob.machine, get_public_key(ada.machine))
    ada.add_task("t", "head -c 5000000 /dev/urandom > large")
    ada.run_worker()
    wait_for_task(bob, "t")
    assert bob.run_merge()["merged"] == ["t"]
    assert (list_transports(bob.machine), (bob.repository / "large").stat().st_size) == (
        ["hyperswarm"],
        5_000_000,
    )
