"""`covey invite` and `covey join`, between real nodes."""

import threading

import psutil
import pytest
from msgspec.structs import replace

from covey.config.config_file import read_config
from covey.protocol.invites import decode_invite, encode_invite
from tests.support.pairing import (
    get_connected_labels,
    get_network_sockets,
    run_command,
    run_expecting_error,
    run_for_token,
)
from tests.support.waiting import wait_until


def extend_expiry(encoded_invite):
    invite = decode_invite(encoded_invite)
    return encode_invite(replace(invite, ticket=replace(invite.ticket, expires_at=2**46)))


def test_invite_pairs_both_nodes_and_is_single_use(machine):
    laptop, desktop, late = machine("laptop"), machine("desktop"), machine("late")
    short_lived_invite = run_for_token(laptop, "invite", "--expires", "1s")
    wait_until(lambda: get_network_sockets(laptop) == [])
    assert "has expired" in run_expecting_error(late, "join", short_lived_invite, "--wait", "1")

    invite = run_for_token(laptop, "invite")
    assert decode_invite(invite).ticket.secret not in (laptop.path / "invites.json").read_text()
    assert "has expired" in run_expecting_error(late, "join", extend_expiry(short_lived_invite))
    assert "own invite" in run_expecting_error(laptop, "join", invite)
    assert "for `covey join`" in run_expecting_error(desktop, "pair", invite)

    assert "Paired and linked" in run_command(desktop, "join", f"'{invite[:50]}", f"{invite[50:]}'")
    assert (get_connected_labels(laptop), get_connected_labels(desktop)) == ({"desktop"}, {"laptop"})
    assert read_config(desktop.state_directory)["topic"] == read_config(laptop.state_directory)["topic"]
    assert "Paired and linked" in run_command(desktop, "join", invite), "its first answer may have been lost"
    assert "used already" in run_expecting_error(late, "join", invite)

    unused_invite = run_for_token(laptop, "invite")
    run_command(laptop, "peers", "remove", "desktop")
    assert "has been removed" in run_expecting_error(desktop, "join", invite)
    assert run_command(laptop, "invite", "--revoke") == "Revoked 1 open invite.\n"
    run_command(laptop, "start")
    assert "That invite was revoked." in run_expecting_error(late, "join", unused_invite)
    assert laptop.get_status().peers == late.get_status().peers == []
    laptop.stop_node()
    assert "did not answer in 1 s" in run_expecting_error(late, "join", unused_invite, "--wait", "1")


def test_node_stops_listening_when_revoked_invite_expires(machine):
    laptop = machine("laptop")
    run_command(laptop, "invite", "--expires", "2s")
    run_command(laptop, "invite", "--revoke")
    wait_until(lambda: get_network_sockets(laptop) == [])


def test_team_invites_add_and_readmit_members(machine):
    ash, birch, cedar = machine("ash"), machine("birch"), machine("cedar")
    run_command(birch, "join", run_for_token(ash, "invite", "--team"))
    earlier_invite = run_for_token(ash, "invite", "--team")
    ash.stop_node()

    # Start cedar first, so that it has its own topic to replace.
    run_command(cedar, "up")
    assert "3 members" in run_command(cedar, "join", run_for_token(birch, "invite", "--team"))
    assert read_config(cedar.state_directory)["topic"] == read_config(ash.state_directory)["topic"]
    birch.stop_node()
    run_command(ash, "up")
    # They connect although no node that knew of cedar was running to notify ash.
    wait_until(lambda: get_connected_labels(ash) == {"cedar"})

    output = run_command(cedar, "peers", "remove", "birch")
    assert "(birch) from the team" in output
    assert "still reach" not in output
    wait_until(lambda: "birch" not in run_command(ash, "peers"))
    run_command(birch, "up")
    wait_until(lambda: "removed from its team" in run_command(birch, "status"))
    assert "cannot bring it back" in run_expecting_error(birch, "join", earlier_invite)
    assert "has removed that one" in run_expecting_error(ash, "pair", run_for_token(birch, "pair"))

    run_command(birch, "join", run_for_token(ash, "invite", "--team"))
    wait_until(lambda: get_connected_labels(birch) == {"ash", "cedar"})
    assert run_command(ash, "peers", "leave") == "Left the team.\n"
    wait_until(
        lambda: (
            [peer.label for peer in birch.get_status().peers + cedar.get_status().peers] == ["cedar", "birch"]
        )
    )


@pytest.mark.parametrize("duration", ["0s", "31d", "10", "soon", "-1h"])
def test_invalid_expiry_is_rejected_before_node_starts(machine, duration):
    laptop = machine()
    assert "from 1s to 30d" in run_command(laptop, "invite", "--expires", duration)
    assert laptop.get_status() is None


def test_join_succeeds_while_previous_endpoint_is_closing(machine):
    laptop, former, desktop = machine("laptop"), machine("former"), machine("desktop")
    run_command(laptop, "join", run_for_token(former, "invite"))
    invite = run_for_token(desktop, "invite")
    suspended = [psutil.Process(peer.get_status().pid) for peer in (former, desktop)]
    for process in suspended:
        # This delays closing the connection to one peer, and the other responds only after that.
        process.suspend()
    resume_timer = threading.Timer(1.5, lambda: [process.resume() for process in suspended])
    resume_timer.start()

    run_command(laptop, "peers", "remove", "former")
    assert "Paired and linked" in run_command(laptop, "join", invite, "--adopt-topic")
