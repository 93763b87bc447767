"""A temporary cluster of three paired nodes and their agents."""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec

from covey.client.rpc import RpcClient
from covey.config.config_file import edit_config
from covey.config.peers import Peer, format_timestamp, initialize_node
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.admin import GetStatus, StopNode
from covey.protocol.identity import Identity

NODE_LABELS = ("ash", "birch", "cedar")
TIMEOUT_SECONDS = 60

_SETTINGS = {"network": "local", "transports": "iroh", "topic": "covey-demo", "lease_grace_seconds": 1}


class DemoCluster:
    """The running nodes, by label, and the agent processes attached to them."""

    def __init__(
        self,
        state_directories: dict[str, StateDirectory],
        nodes: dict[str, RpcClient],
        exit_stack: contextlib.ExitStack,
    ) -> None:
        self.state_directories = state_directories
        self.nodes = nodes
        self.agents: dict[str, subprocess.Popen[str]] = {}
        self._exit_stack = exit_stack
        self._reports: queue.Queue[tuple[str, list[str]]] = queue.Queue()

    def start_agent(self, label: str, name: str, seconds_per_task: float) -> None:
        command = [
            sys.executable,
            "-P",
            "-m",
            "covey.demo.backlog_agent",
            self.state_directories[label].path,
            name,
            str(seconds_per_task),
        ]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        self.agents[address := f"{label}/{name}"] = self._exit_stack.enter_context(process)
        self._exit_stack.callback(process.kill)
        threading.Thread(target=self._collect_reports, args=(address, process), daemon=True).start()

    def wait_for_report(self) -> tuple[str, list[str]]:
        try:
            return self._reports.get(timeout=TIMEOUT_SECONDS)
        except queue.Empty:
            raise CoveyError(f"The demo's agents did nothing for {TIMEOUT_SECONDS} s.") from None

    def _collect_reports(self, address: str, process: subprocess.Popen[str]) -> None:
        for line in process.stdout or ():
            self._reports.put((address, line.split()))


@contextlib.contextmanager
def start_cluster(environment: Mapping[str, str] = {}) -> Iterator[DemoCluster]:
    """Run the nodes with `environment`, and stop and delete them on exit."""
    for name in [name for name in os.environ if name.startswith(("COVEY_", "P2PA_"))]:
        # The user's own settings must not apply to these nodes.
        del os.environ[name]
    os.environ.update(environment, COVEY_NOTIFY_DESKTOP="false")
    with contextlib.ExitStack() as exit_stack:
        root = exit_stack.enter_context(
            tempfile.TemporaryDirectory(prefix="covey-demo-", ignore_cleanup_errors=True)
        )
        state_directories = {label: StateDirectory(os.path.join(root, label)) for label in NODE_LABELS}
        _pair_nodes(state_directories)

        def start_node(state_directory: StateDirectory) -> RpcClient:
            node = exit_stack.enter_context(
                RpcClient(state_directory, "planner", working_directory=state_directory.path)
            )
            exit_stack.callback(_stop_node, node)
            return node

        with ThreadPoolExecutor() as pool:
            nodes = dict(zip(NODE_LABELS, pool.map(start_node, state_directories.values()), strict=True))
        wait_until(
            lambda: all(p.connected for node in nodes.values() for p in node.call(GetStatus()).peers),
            "connect",
        )
        yield DemoCluster(state_directories, nodes, exit_stack)


def wait_until(predicate: Callable[[], bool], action: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        if time.monotonic() > deadline:
            raise CoveyError(f"The demo's nodes did not {action} within {TIMEOUT_SECONDS} s.")
        time.sleep(0.05)


def _pair_nodes(state_directories: dict[str, StateDirectory]) -> None:
    peers = []
    for label, state_directory in state_directories.items():
        os.environ["COVEY_PEER_LABEL"] = label
        identity, settings = initialize_node(state_directory)
        del os.environ["COVEY_PEER_LABEL"]
        peers.append(
            Peer(
                Identity(identity.seed).public_key, label, format_timestamp(), (f"127.0.0.1:{settings.port}",)
            )
        )
    for label, state_directory in state_directories.items():
        with edit_config(state_directory) as config:
            config |= _SETTINGS | {
                "peers": msgspec.to_builtins([peer for peer in peers if peer.label != label])
            }


def _stop_node(node: RpcClient) -> None:
    with contextlib.suppress(CoveyError, OSError):
        node.call(StopNode(), TIMEOUT_SECONDS)
        node.wait_for_disconnect(TIMEOUT_SECONDS)
