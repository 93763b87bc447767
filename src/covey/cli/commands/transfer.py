"""`covey import` and `covey export`."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click

from covey.cli.node_control import call_if_running, ensure_running
from covey.cli.output import print_fields, print_line, print_warning
from covey.config.endpoint import LOCK_FILE
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.admin import StopNode

_MAX_STOP_ATTEMPTS = 5


@click.command("import")
@click.argument("source", metavar="DIR", required=False)
def import_p2pa(source: str | None) -> None:
    """Import the state directory of a P2PA node.

    P2PA is a Node.js peer-to-peer MCP server whose protocol Covey implements. This imports its identity,
    peers, state, leases, tasks and queued messages. DIR is not modified. It defaults to P2PA_CONFIG_DIR,
    else ~/.p2pa.
    """
    from covey.net.hyperswarm import get_node_js_error
    from covey.node.transfer.importer import check_is_unused, import_p2pa_directory
    from covey.node.transfer.p2pa_reader import read_p2pa_directory
    from covey.protocol.identity import get_fingerprint

    path = Path(source or os.environ.get("P2PA_CONFIG_DIR") or "~/.p2pa").expanduser().resolve()
    state_directory, p2pa = StateDirectory.from_environment(), read_p2pa_directory(path)
    if Path(state_directory.path).is_relative_to(path):
        raise CoveyError(f"Covey never writes to {path}. Point COVEY_CONFIG_DIR outside it.")
    check_is_unused(state_directory, p2pa)
    with _keep_node_stopped(state_directory):
        imported = import_p2pa_directory(state_directory, p2pa, _get_time_ms())
    print_line(f"Imported {path} into {state_directory.path}.")
    print_fields(
        {
            "Node": f"{get_fingerprint(imported.public_key)} ({p2pa.identity.label})",
            "Mode": p2pa.settings["auth"],
            "Peers": f"{len(p2pa.peers):,}",
            "Keys": f"{imported.keys:,}",
            "Held leases": f"{imported.leases:,}",
            "Tasks": f"{imported.tasks:,}",
            "Queued messages": f"{imported.messages:,}",
        }
    )
    needs_swarm = p2pa.peers or p2pa.settings["auth"] == "open"
    for note in filter(None, [*imported.notes, get_node_js_error() if needs_swarm else ""]):
        print_warning(note)
    print_line(
        "Next: `covey connect`. Remove P2PA from your agents' settings, as two nodes must not share one key."
    )


@click.command("export")
@click.option("-o", "--output", metavar="FILE", help="Write to this file instead of stdout.")
def export_state(output: str | None) -> None:
    """Export this node's data as JSON, except its private key and topic."""
    from covey.node.transfer.exporter import export_node

    state_directory = StateDirectory.from_environment()
    if output in (None, "-"):
        export_node(state_directory, sys.stdout.buffer, _get_time_ms())
        return
    target = Path(str(output)).expanduser().resolve()
    if (
        target.is_relative_to(state_directory.path)
        or not target.parent.is_dir()
        or (target.exists() and not target.is_file())
    ):
        raise CoveyError(f"{target} must name a file in an existing directory outside the state directory.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".covey-export-") as temporary_directory:
        temporary_path = Path(temporary_directory, target.name)
        temporary_path.touch(0o600)
        with temporary_path.open("wb") as file:
            export_node(state_directory, file, _get_time_ms())
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)


@contextlib.contextmanager
def _keep_node_stopped(state_directory: StateDirectory) -> Iterator[None]:
    """Stop the node and hold its lock. An attached agent restarts it at once, so this may take several
    attempts.
    """
    from filelock import FileLock, Timeout

    state_directory.ensure_exists()
    lock, was_running = FileLock(state_directory.get_path(LOCK_FILE)), False
    for _ in range(_MAX_STOP_ATTEMPTS):
        was_running |= call_if_running(state_directory, StopNode()) is not None
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=1)
            break
    else:
        raise CoveyError("The node keeps starting again. Close the agents that use it, then import.")
    try:
        yield
    finally:
        lock.release()
        if was_running:
            ensure_running(state_directory)


def _get_time_ms() -> int:
    return time.time_ns() // 1_000_000
