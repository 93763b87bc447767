"""Runs pairing commands in the test's process, which avoids starting Python for each. The nodes are real."""

import re

import psutil
from click.testing import CliRunner

from covey.cli.main import root_group
from covey.errors import CoveyError


def run_command(machine, *arguments, stdin=None):
    return (
        CliRunner().invoke(root_group, arguments, input=stdin, env=machine.env, catch_exceptions=False).output
    )


def run_expecting_error(machine, *arguments):
    try:
        output = run_command(machine, *arguments)
    except CoveyError as error:
        return str(error)
    raise AssertionError(f"the command went through: {output}")


def run_for_token(machine, *arguments):
    return re.search(r"p2pa1\.\S+", run_command(machine, *arguments))[0]


def pair_machines(first, second):
    run_command(first, "pair", run_for_token(second, "pair", run_for_token(first, "pair")))


def get_connected_labels(machine):
    return {peer.label for peer in machine.get_status().peers if peer.connected}


def get_network_sockets(machine):
    return [socket.laddr for socket in psutil.Process(machine.get_status().pid).net_connections("inet")]
