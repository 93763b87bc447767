"""Measures reconnection time and the idle cost of a disconnected peer. Run it on Linux, as root, from the
project's root:

python -m bench.reconnect [SCENARIO...]

Each time runs from when the peer becomes reachable until a value written on one node is read on the other.
All nodes are real processes in isolated network namespaces. `network` is lan, unless COVEY_NETWORK is
internet.
"""

import itertools
import os
import sys
import tempfile
import time

import psutil

from covey.config.peers import add_peer
from covey.operations.table import PullContext, PushContext
from covey.protocol.identity import Identity
from tests.net.virtual_lan import create_virtual_lan
from tests.support.waiting import wait_until

SETTLE_SECONDS = 70
IDLE_SECONDS = 80
counter = itertools.count()


def measure_sync_time(writer, reader):
    started_at, key = time.monotonic(), f"probe-{next(counter)}"
    with writer.open_client() as writer_client, reader.open_client() as reader_client:
        writer_client.call(PushContext(key=key, value=1))
        wait_until(lambda: key in str(reader_client.call(PullContext())), 90)
    return time.monotonic() - started_at


def create_connected_pair(lan):
    first, second = lan.add_host("one"), lan.add_host("two")
    second.redeem_invite_from(first)
    measure_sync_time(first, second)
    return first, second


def measure_partition(lan):
    first, second = create_connected_pair(lan)
    for seconds in (4, 8, 13, 22):
        second.detach_from_bridge()
        time.sleep(seconds)
        second.attach_to_bridge()
        yield f"healed after {seconds} s: {measure_sync_time(first, second):.2f} s"


def measure_sleep(lan):
    first, second = create_connected_pair(lan)
    process = psutil.Process(second.get_status().pid)
    for seconds in (15, 40):
        second.detach_from_bridge()
        process.suspend()
        time.sleep(seconds)
        second.attach_to_bridge()
        process.resume()
        yield f"woke after {seconds} s: {measure_sync_time(first, second):.2f} s"


def measure_restart(lan):
    first, second = create_connected_pair(lan)
    second.kill_node()
    second.start_node()
    yield f"killed and started: {measure_sync_time(first, second):.2f} s"
    second.kill_node()
    second.env["COVEY_PORT"] = "19999"
    second.start_node()
    yield f"killed and started on another port: {measure_sync_time(first, second):.2f} s"


def measure_move(lan):
    first, second = create_connected_pair(lan)
    second.set_host_number(50)
    yield f"one moved while linked: {measure_sync_time(first, second):.2f} s"
    first.set_host_number(60)
    second.set_host_number(61)
    yield f"both moved while linked: {measure_sync_time(first, second):.2f} s"
    second.detach_from_bridge()
    first.set_host_number(70)
    second.set_host_number(71)
    time.sleep(15)
    second.attach_to_bridge()
    yield f"both moved while apart: {measure_sync_time(first, second):.2f} s"


def measure_idle(lan):
    connected, _ = create_connected_pair(lan)
    rejected, rejecting, one_offline, many_offline = map(
        lan.add_host, ("refused", "refuser", "one-away", "many-away")
    )
    rejected.run_command("pair", rejecting.create_invite())
    rejecting.run_command("invite")
    for host, offline_count in ((one_offline, 1), (many_offline, 15)):
        host.run_command("pair")
        for number in range(offline_count):
            key = Identity(os.urandom(32)).public_key
            add_peer(host.state_directory, key, f"away-{number}", (f"10.77.0.2:{19_000 + number}",))
    cases = {
        "linked with a peer": connected,
        "its peer has not accepted it": rejected,
        "1 peer offline": one_offline,
        "15 peers offline": many_offline,
    }
    processes = {case: psutil.Process(host.start_node().get_status().pid) for case, host in cases.items()}
    time.sleep(SETTLE_SECONDS)
    before = {case: sum(process.cpu_times()[:2]) for case, process in processes.items()}
    time.sleep(IDLE_SECONDS)
    for case, process in processes.items():
        cpu_share = (sum(process.cpu_times()[:2]) - before[case]) / IDLE_SECONDS
        yield f"{case}: {cpu_share:.2%} of a core, {process.memory_info().rss / 2**20:.0f} MiB"


if __name__ == "__main__":
    scenarios = {
        scenario.__name__.removeprefix("measure_"): scenario
        for scenario in (measure_partition, measure_sleep, measure_restart, measure_move, measure_idle)
    }
    setting = os.environ.get("COVEY_NETWORK", "lan")
    for name in sys.argv[1:] or scenarios:
        with tempfile.TemporaryDirectory() as root, create_virtual_lan(root, setting) as network:
            for line in scenarios[name](network):
                print(f"{name}, {line}", flush=True)
