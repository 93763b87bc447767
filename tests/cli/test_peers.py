"""`covey pair` and `covey peers`."""

import textwrap

import pytest

from covey.config.config_file import read_config
from covey.config.peers import read_peers
from covey.operations.table import AwaitPeerEvent, OutboxStatus, SendPeerMessage
from covey.protocol.invites import Invite, decode_invite, encode_invite
from tests.support.pairing import (
    get_connected_labels,
    get_network_sockets,
    pair_machines,
    run_command,
    run_expecting_error,
    run_for_token,
)
from tests.support.waiting import wait_until

PASTE_VARIANTS = {
    "plain": lambda t: [t],
    "quoted": lambda t: [f'"{t}"'],
    "curly quotes": lambda t: [f"\u201c{t}\u201d"],
    "backticks and spaces": lambda t: [f"  `{t}` "],
    "split by the shell": lambda t: textwrap.wrap(t, 50, break_on_hyphens=False),
    "line breaks": lambda t: ["\r\n  ".join(textwrap.wrap(t, 40))],
    "with its command": lambda t: [f"$ covey pair {t}\n"],
}


def list_peer_labels(machine):
    return [peer.label for peer in read_peers(machine.state_directory)]


@pytest.mark.parametrize("paste", PASTE_VARIANTS)
def test_token_parses_in_each_paste_variant(machine, paste):
    laptop, desktop, tablet = machine("laptop"), machine("desktop"), machine("tablet")
    arguments = PASTE_VARIANTS[paste](run_for_token(desktop, "pair"))
    run_command(laptop, "pair", "--", *arguments)
    run_command(tablet, "pair", "-", stdin=" ".join(arguments))
    assert list_peer_labels(laptop) == list_peer_labels(tablet) == ["desktop"]


def test_invalid_tokens_are_rejected_with_reason(machine):
    laptop, peer_token = machine("laptop"), run_for_token(machine("desktop"), "pair")
    assert "own invite" in run_expecting_error(laptop, "pair", run_for_token(laptop, "pair"))
    assert "cut short" in run_expecting_error(laptop, "pair", peer_token[:-9])
    assert "cut short" in run_expecting_error(laptop, "pair", peer_token.replace("e", "f", 1))
    assert "not an invite" in run_expecting_error(laptop, "pair", "hello")
    assert "for `covey pair`" in run_expecting_error(laptop, "join", peer_token)
    assert list_peer_labels(laptop) == []


def test_p2pa_token_warns_if_node_js_is_missing(machine):
    laptop = machine("laptop")
    laptop.env["PATH"] = str(laptop.path)
    output = run_command(laptop, "pair", encode_invite(Invite("a-long-enough-topic", "ab" * 32, "old")))
    assert "Node.js is missing" in output
    assert read_peers(laptop.state_directory)[0].addresses is None


def test_topic_change_requires_flag_when_peers_exist(machine):
    laptop, other = machine("laptop"), run_for_token(machine("other"), "pair")
    pair_machines(laptop, machine("desktop"))
    before = read_config(laptop.state_directory)
    assert "--adopt-topic" in run_expecting_error(laptop, "pair", other)
    assert read_config(laptop.state_directory) == before
    run_command(laptop, "pair", other, "--adopt-topic")
    assert read_config(laptop.state_directory)["topic"] == decode_invite(other).topic != before["topic"]
    assert list_peer_labels(laptop) == ["desktop", "other"]


def test_peers_are_relabelled_listed_and_removed_by_any_name(machine):
    laptop, one, two = machine("laptop"), machine("one"), machine("two")
    pair_machines(laptop, one)
    pair_machines(laptop, two)
    run_command(laptop, "pair", run_for_token(two, "pair", "--label", "ONE\x1b"))
    assert list_peer_labels(laptop) == ["one", "ONE"]
    first, second = (peer.pubkey for peer in read_peers(laptop.state_directory))
    assert second in run_command(laptop, "peers")
    assert f"{first[:8]} or {second[:8]}" in run_expecting_error(laptop, "peers", "remove", "One")
    assert "No peer is called" in run_expecting_error(laptop, "peers", "remove", "three")
    assert f"if it is paired with {second[:8]} (ONE)" in run_command(
        laptop, "peers", "remove", first[:8].upper()
    )
    assert run_command(laptop, "peers", "remove", "one") == f"Removed {second[:8]} (ONE).\n"
    assert "No peers" in run_command(laptop, "peers")


def test_pairing_lifecycle(machine):
    laptop, desktop, server = machine("laptop"), machine("desktop"), machine("server")
    run_command(laptop, "up")
    assert get_network_sockets(laptop) == []

    run_command(desktop, "pair", run_for_token(laptop, "pair"))
    run_command(server, "pair", run_for_token(laptop, "pair"))
    run_command(laptop, "pair", run_for_token(server, "pair"))
    pair_machines(desktop, server)
    run_command(desktop, "up")
    run_command(server, "up")
    wait_until(lambda: "has not accepted this node" in run_command(desktop, "peers"))
    run_command(laptop, "pair", run_for_token(desktop, "pair"))
    wait_until(lambda: [len(peer.links) for peer in laptop.get_status().peers] == [2, 2])
    assert {address.ip for address in get_network_sockets(laptop)} <= {"127.0.0.1", "::1"}

    assert "(server). Remove it there too" in run_command(laptop, "peers", "remove", "desktop")
    assert get_connected_labels(laptop) == {"server"}
    # This is well within the idle timeout, which would also close the connection.
    wait_until(lambda: get_connected_labels(desktop) == {"server"}, 5)
    assert "one side has removed the other" in run_command(desktop, "peers")

    server.stop_node()
    wait_until(lambda: [peer.last_close for peer in laptop.get_status().peers] == ["shutdown"])
    with laptop.open_client("ada") as ada:
        ada.call(SendPeerMessage(message="Are you there?", node_id="server"))
        assert ada.call(OutboxStatus()).pending == 1
    laptop.stop_node()
    run_command(laptop, "peers", "remove", "server")
    assert laptop.get_status() is None
    run_command(laptop, "up")
    with laptop.open_client("ada") as ada:
        (notice,) = ada.call(AwaitPeerEvent(mail_only=True)).events
        assert "no longer a peer: Are you there?" in notice.text
        assert ada.call(OutboxStatus()).pending == 0
    assert get_network_sockets(laptop) == []
