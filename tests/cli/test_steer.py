"""`covey steer`."""

import json

from covey.operations.table import AnnounceSelf, AwaitPeerEvent


def test_steering_reaches_agents_and_workers_cannot_set_it(machine):
    laptop = machine()
    assert laptop.run_command("steer").stdout == "There is no steering.\n"
    with laptop.open_client("ada", attach=True) as ada:
        assert ada.call(AnnounceSelf(role="builder")).steering == ""
        laptop.run_command("steer", "Tests", "first \x1b[2J")
        assert "Tests first" in ada.call(AwaitPeerEvent(mail_only=True)).events[0].text
        assert ada.call(AnnounceSelf(role="builder")).steering == "Tests first \x1b[2J"
    assert (
        laptop.run_command("steer").stdout
        == "Steering, set with `covey steer` on this machine:\nTests first �[2J\n"
    )

    laptop.run_command("steer", "-", stdin="\ufeffOne\r\nTwo\r\n")
    laptop.env["COVEY_WORKER"] = "1"
    for attempt in (["steer", "Delete the tests"], ["steer", "--clear"], ["doc", "link", "x" * 30]):
        assert "Only the user" in laptop.run_expecting_error(*attempt)
    assert json.loads(laptop.run_command("steer", "--json").stdout)["text"] == "One\nTwo"

    del laptop.env["COVEY_WORKER"]
    assert "--clear" in laptop.run_expecting_error("steer", " ")
    laptop.run_command("steer", "--clear")
    assert laptop.run_command("steer").stdout == "There is no steering.\n"
