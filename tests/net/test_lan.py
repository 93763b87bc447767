"""Real nodes on a LAN of network namespaces."""

import psutil
import pytest

from covey.operations.table import (
    AwaitPeerEvent,
    ClaimTask,
    PullContext,
    PushContext,
    SendPeerMessage,
    SetAdd,
)
from tests.net.virtual_lan import create_virtual_lan
from tests.support.waiting import wait_until


@pytest.fixture
def lan(tmp_path):
    with create_virtual_lan(tmp_path) as virtual_lan:
        yield virtual_lan


def get_document(agent):
    return agent.call(PullContext()).values


def test_team_reconnects_at_new_addresses_after_partition(lan):
    # Two hosts use the default `network` setting, although no lookup server or relay is reachable.
    ash, birch, cedar = (
        lan.add_host("ash", network=None),
        lan.add_host("birch"),
        lan.add_host("cedar", network=None),
    )
    birch.redeem_invite_from(ash, "--team")
    cedar.redeem_invite_from(birch, "--team")
    wait_until(lambda: all(len(host.get_connected_labels()) == 2 for host in lan.hosts))

    with (
        ash.open_client("ada", attach=True) as ada,
        birch.open_client("bob") as bob,
        cedar.open_client("cy") as cy,
    ):
        cedar.detach_from_bridge()
        ada.call(SetAdd(key="findings", value="from ash"))
        cy.call(SetAdd(key="findings", value="from cedar"))
        cy.call(PushContext(key="plan", value="written alone"))
        cy.call(SendPeerMessage(message="Across the gap", node_id="ash"))
        assert not cy.call(ClaimTask(task_id="deploy")).lease.confirmed
        wait_until(
            lambda: (
                (ash.get_connected_labels(), birch.get_connected_labels(), cedar.get_connected_labels())
                == ({"birch"}, {"ash"}, set())
            )
        )
        assert get_document(bob) == {"findings": ["from ash"]}

        # Change every address, so that the saved ones are stale.
        for number, host in enumerate(lan.hosts, 50):
            host.set_host_number(number)
        cedar.attach_to_bridge()
        wait_until(lambda: all(len(host.get_connected_labels()) == 2 for host in lan.hosts))
        wait_until(lambda: get_document(ada) == get_document(bob) == get_document(cy))
        assert get_document(bob)["plan"] == "written alone"
        assert sorted(get_document(bob)["findings"]) == ["from ash", "from cedar"]
        assert [event.text for event in ada.call(AwaitPeerEvent(mail_only=True)).events] == ["Across the gap"]

    def listens_for_mdns(host):
        return 5353 in [
            socket.laddr.port for socket in psutil.Process(host.get_status().pid).net_connections()
        ]

    wait_until(lambda: not any(map(listens_for_mdns, lan.hosts)))


def test_open_nodes_discover_only_same_topic(lan):
    other = lan.add_host("other", auth="open", topic="another-long-topic").start_node()
    one, two = (
        lan.add_host(label, auth="open", topic="a-long-enough-topic").start_node() for label in ("one", "two")
    )
    wait_until(lambda: one.get_connected_labels() and two.get_connected_labels())
    assert [peer.paired for peer in one.get_status().peers + two.get_status().peers] == [False, False]
    assert other.get_status().peers == []


def test_node_started_offline_is_reachable_on_same_port_once_online(lan):
    ash, birch = lan.add_host("ash", network=None), lan.add_host("birch")
    birch.redeem_invite_from(ash)
    port = ash.get_status().port
    ash.remove_addresses()
    ash.run_command("start")
    wait_until(lambda: ash.get_status().port)
    ash.set_host_number(1)
    wait_until(lambda: ash.get_connected_labels() == {"birch"} and ash.get_status().port == port)
