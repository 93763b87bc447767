"""Setup and inspection functions for the Hyperswarm tests."""

from pathlib import Path

import msgspec
import psutil

from covey.config.config_file import edit_config
from covey.config.peers import Peer, initialize_node
from covey.protocol.identity import Identity
from tests.support.programs import require_program, skip_missing

INTEROP_DIRECTORY = Path(__file__).parent


def require_hyperswarm():
    require_program("node")
    modules = INTEROP_DIRECTORY / "node_modules"
    return modules if (modules / "hyperswarm").exists() else skip_missing("`npm install` in tests/interop")


def get_public_key(machine):
    return Identity(initialize_node(machine.state_directory)[0].seed).public_key


def set_paired_peers(machine, *keys, addresses=()):
    """Write `keys` to the config file, which is faster than a command. `addresses=None` marks P2PA nodes."""
    initialize_node(machine.state_directory)
    with edit_config(machine.state_directory) as config:
        config["peers"] = [msgspec.to_builtins(Peer(key, key[:8], addresses=addresses)) for key in keys]


def list_bridge_processes(machine):
    children = psutil.Process(machine.get_status().pid).children()
    return [child for child in children if any("bridge.cjs" in argument for argument in child.cmdline())]


def list_transports(machine):
    return [peer.transport for peer in machine.get_status().peers if peer.connected]
