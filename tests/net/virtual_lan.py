"""A LAN of network namespaces: hosts on one bridge, with no route to anywhere else."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from tests.support.machines import Machine
from tests.support.programs import COVEY_EXECUTABLE, require_program, skip_missing


class Namespace:
    """A network namespace that lasts until its holder's stdin closes, so it cannot outlive the test."""

    def __init__(self, exit_stack):
        command = ["unshare", "--net", "sh", "-c", "echo ready && exec cat"]
        holder = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.pid = exit_stack.enter_context(holder).pid
        if not holder.stdout.readline():
            skip_missing("the right to make network namespaces")
        self.command_prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.run_ip("link set lo up")

    def run_ip(self, *commands):
        subprocess.run(
            [*self.command_prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True
        )


class Host(Machine):
    """A machine in its own network namespace, attached to the LAN's bridge."""

    def __init__(self, lan, label, number, **settings):
        super().__init__(lan.root, label, **({"network": lan.network, "transports": "iroh"} | settings))
        self._switch, self._port, self._namespace = lan.switch, f"port{number}", Namespace(lan.exit_stack)
        self._switch.run_ip(
            f"link add {self._port} type veth peer name eth0 netns {self._namespace.pid}",
            f"link set {self._port} master lan up",
        )
        self._namespace.run_ip("link set eth0 up")
        self.set_host_number(number)

    def run_command(self, *arguments):
        command = [*self._namespace.command_prefix, COVEY_EXECUTABLE, *map(str, arguments)]
        result = subprocess.run(
            command, env=self.env, cwd=self.cwd, capture_output=True, text=True, timeout=90
        )
        assert result.returncode == 0, result.stderr
        return result

    def redeem_invite_from(self, inviter, *options):
        self.run_command("join", re.search(r"p2pa1\.\S+", inviter.run_command("invite", *options).stdout)[0])

    def set_host_number(self, number):
        self._namespace.run_ip("addr flush dev eth0 scope global", f"addr add 10.77.0.{number}/24 dev eth0")

    def remove_addresses(self):
        self._namespace.run_ip("addr flush dev eth0")

    def detach_from_bridge(self):
        """Drop the host's packets without any change to its own interface."""
        self._switch.run_ip(f"link set {self._port} nomaster")

    def attach_to_bridge(self):
        self._switch.run_ip(f"link set {self._port} master lan")

    def get_connected_labels(self):
        return {peer.label for peer in self.get_status().peers if peer.connected}


class VirtualLan:
    """A bridge and the hosts attached to it."""

    def __init__(self, root, exit_stack, network):
        self.root, self.exit_stack, self.network = root, exit_stack, network
        self.switch = Namespace(exit_stack)
        self.switch.run_ip("link add lan type bridge mcast_snooping 0", "link set lan up")
        self.hosts = []

    def add_host(self, label, **settings):
        self.hosts.append(host := Host(self, label, len(self.hosts) + 1, **settings))
        self.exit_stack.callback(host.stop_node)
        return host


@contextlib.contextmanager
def create_virtual_lan(root, network="lan"):
    if sys.platform != "linux":
        pytest.skip("needs Linux's network namespaces")
    for program in ("unshare", "nsenter", "ip"):
        require_program(program, path=os.environ["PATH"])
    with contextlib.ExitStack() as exit_stack:
        yield VirtualLan(root, exit_stack, network)
