"""Starts, stops and queries the background node."""

import contextlib

from covey.client.connection import NodeNotRunning
from covey.client.rpc import NodeGone, RpcClient
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.admin import GetStatus, NodeStatus, StopNode
from covey.operations.base import Operation

_TIMEOUT_SECONDS = 30


def call_if_running(state_directory: StateDirectory, operation: Operation[NodeStatus]) -> NodeStatus | None:
    """Run `operation` and return the node's status, or None if it is not running."""
    try:
        with RpcClient(state_directory, start_node=False) as client:
            status = client.call(operation, _TIMEOUT_SECONDS)
            if isinstance(operation, StopNode):
                client.wait_for_disconnect(_TIMEOUT_SECONDS)
            return status
    except NodeNotRunning, NodeGone:
        return None
    except TimeoutError:
        raise CoveyError(
            f"The node has not answered in {_TIMEOUT_SECONDS} s. Is its process suspended?"
        ) from None


def ensure_running(state_directory: StateDirectory) -> NodeStatus:
    """Start the node if it is not running, and return its status."""
    # The first connection may reach a node that is shutting down.
    with contextlib.suppress(NodeGone), RpcClient(state_directory) as client:
        return client.call(GetStatus())
    with RpcClient(state_directory) as client:
        return client.call(GetStatus())


def restart_if_running(state_directory: StateDirectory) -> bool:
    """Restart the node, and return whether it was running. Attached agents reconnect."""
    was_running = call_if_running(state_directory, StopNode()) is not None
    if was_running:
        ensure_running(state_directory)
    return was_running
