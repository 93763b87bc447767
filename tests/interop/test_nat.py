"""Two homes behind routers, in network namespaces of the test's own that reach nothing else.

192.168.1.2 -- NAT 10.200.0.11 --+-- 10.200.0.12 NAT -- 192.168.2.2
                             DHT 10.200.0.1
"""

import contextlib
import shutil
import subprocess

import pytest

from covey.operations import table
from tests.interop.hyperswarm_setup import (
    INTEROP_DIRECTORY,
    get_public_key,
    list_transports,
    require_hyperswarm,
    set_paired_peers,
)
from tests.support.programs import COVEY_EXECUTABLE, require_program, skip_missing
from tests.support.waiting import wait_until

# Like a home router, masquerade outbound traffic and accept only replies.
ROUTER_RULES = """
table ip home {
    chain leaving { type nat hook postrouting priority srcnat; oifname wan masquerade; }
    chain passing { type filter hook forward priority filter; iifname wan ct state new drop; }
    chain arriving { type filter hook input priority filter; iifname wan ct state new drop; }
}
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


class Namespace:
    def __init__(self, stack):
        holder = ["unshare", "-n", "sh", "-c", "ip link set lo up; echo; read line"]
        process = stack.enter_context(subprocess.Popen(holder, **PIPES))
        process.stdout.readline()
        self.pid = process.pid
        self.prefix = ["nsenter", "-n", "-t", str(process.pid)]

    def run_command(self, *command, **options):
        subprocess.run([*self.prefix, *command], check=True, text=True, timeout=60, **options)

    def run_ip(self, *lines):
        self.run_command("ip", "-batch", "-", input="\n".join(lines) + "\n")


@pytest.fixture
def network():
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode
    ):
        skip_missing("network namespaces")
    nft = require_program("nft")
    require_hyperswarm()
    with contextlib.ExitStack() as stack:
        wan, homes = Namespace(stack), []
        wan.run_ip("link add hub up type bridge", "address add 10.200.0.1/24 dev hub")
        for n in (1, 2):
            router, home = Namespace(stack), Namespace(stack)
            wan.run_ip(f"link add to{n} up master hub type veth peer wan netns {router.pid}")
            router.run_ip(
                f"link add lan up type veth peer eth netns {home.pid}",
                f"address add 192.168.{n}.1/24 dev lan",
                f"address add 10.200.0.1{n}/24 dev wan",
                "link set wan up",
            )
            router.run_command("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
            router.run_command(nft, "-f", "-", input=ROUTER_RULES)
            home.run_ip(
                f"address add 192.168.{n}.2/24 dev eth",
                "link set eth up",
                f"route add 10.200.0.0/24 via 192.168.{n}.1",
            )
            homes.append(home)
        dht = stack.enter_context(
            subprocess.Popen([*wan.prefix, "node", INTEROP_DIRECTORY / "testnet.cjs", "10.200.0.1"], **PIPES)
        )
        yield dht.stdout.readline().strip(), homes


def test_nodes_behind_separate_nats_connect_with_default_transports(network, machine):
    dht, homes = network
    ada, bob = (machine(label, network="lan", dht_bootstrap=dht, port=20_000) for label in ("ada", "bob"))
    set_paired_peers(ada, get_public_key(bob), addresses=("192.168.2.2:20000",))
    set_paired_peers(bob, get_public_key(ada), addresses=("192.168.1.2:20000",))
    for node, home in zip((ada, bob), homes, strict=True):
        home.run_command(COVEY_EXECUTABLE, "up", env=node.env | {"NODE_PATH": str(require_hyperswarm())})
        with node.open_client() as client:
            client.call(table.PushContext(key=node.label, value=1))
    wait_until(lambda: ada.get_status().keys == bob.get_status().keys == 2, 90)
    assert list_transports(ada) == list_transports(bob) == ["hyperswarm"]
