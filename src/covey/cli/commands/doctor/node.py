"""Checks that the node's files are readable, and that it starts and responds."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator

from covey import __version__
from covey.cli.commands.config import check_unknown_settings
from covey.cli.commands.doctor.models import Finding
from covey.client.connection import NodeNotRunning
from covey.client.rpc import NodeGone, RpcClient
from covey.config.endpoint import DATABASE_FILE, LOG_FILE
from covey.config.kept_directories import list_kept_directories
from covey.config.node_settings import NodeSettings
from covey.config.peers import read_identity, read_peers
from covey.config.settings import load_settings
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.node.storage.integrity import check_database
from covey.operations.admin import GetStatus, NodeStatus

_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.1


def check_files(state_directory: StateDirectory) -> Iterator[Finding]:
    errors = []
    for read in (read_identity, read_peers, functools.partial(load_settings, group=NodeSettings)):
        try:
            read(state_directory)
        except (CoveyError, OSError) as error:
            errors.append(str(error))
    for message in dict.fromkeys(errors):
        yield Finding("problem", "settings", message, ("The node cannot start until this is corrected.",))
    try:
        if os.path.exists(database_path := state_directory.get_path(DATABASE_FILE)):
            check_database(database_path)
    except CoveyError as error:
        yield Finding("problem", "database", error.message, tuple(filter(None, [error.hint])))
    if not errors:
        yield from (
            Finding("note", "settings", unknown) for unknown in check_unknown_settings(state_directory)
        )


def check_kept_directories(state_directory: StateDirectory) -> Iterator[Finding]:
    for path, task_id in list_kept_directories(state_directory).items():
        message = f"Files that were not delivered are kept in {path}"
        yield Finding(
            "note", f"task {task_id}", message, ("Remove the directory when you no longer need it.",)
        )


def check_node(
    state_directory: StateDirectory, may_start: bool, wait: float
) -> tuple[Finding, NodeStatus | None]:
    """Check the node, and wait up to `wait` seconds for its peers.

    If `may_start`, a stopped node is started, which is the only way to learn whether it can start.
    """
    log_path = state_directory.get_path(LOG_FILE)
    try:
        try:
            client, state = RpcClient(state_directory, start_node=False), "running"
        except NodeNotRunning:
            if not may_start:
                return Finding("problem", "node", "It is not running."), None
            client, state = RpcClient(state_directory), "was stopped, and is now running"
        with contextlib.closing(client):
            status = _wait_for_peers(client, wait)
    except TimeoutError:
        message = f"It is running but has not answered in {_TIMEOUT_SECONDS} s."
        fix = f"Resume or end its process, whose id is in the last start line of {log_path}."
        return Finding("problem", "node", message, (fix,)), None
    except NodeGone:
        return Finding("problem", "node", "It stopped just now.", ("Run `covey doctor` again.",)), None
    except (CoveyError, OSError) as error:
        return Finding("problem", "node", str(error), (f"Its log is {log_path}.",)), None
    if status.version != __version__:
        message = f"It still runs version {status.version}, and this command is {__version__}."
        return Finding("problem", "node", message, ("Restart it with `covey start`.",)), status
    return Finding("ok", "node", f"{state} as process {status.pid}, in {state_directory.path}"), status


def _wait_for_peers(client: RpcClient, wait: float) -> NodeStatus:
    """Return the status once every peer is connected, or after `wait` seconds. A peer may just have
    restarted.
    """
    deadline = time.monotonic() + wait
    while True:
        status = client.call(GetStatus(), _TIMEOUT_SECONDS)
        if all(peer.connected for peer in status.peers) or time.monotonic() >= deadline:
            return status
        time.sleep(_POLL_SECONDS)
