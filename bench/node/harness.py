"""A minimal MCP client and temporary machines, so that the measured time is the server's."""

import contextlib
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

COVEY = [shutil.which("covey", path=sysconfig.get_path("scripts")) or "covey"]


class McpClient:
    """A blocking MCP client for a server process on stdio."""

    def __init__(self, command: list[str], env: dict[str, str], cwd: Path) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, env=env, cwd=cwd, **pipes)
        self._ids = itertools.count(1)
        info = {"name": "bench", "version": "1"}
        self.send_request("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=info)
        self._write_message({"jsonrpc": "2.0", "method": "notifications/initialized"})

    def send_request(self, method: str, **params: object) -> dict:
        self._write_message({"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params})
        return self._read_result()

    def start_call(self, tool: str, /, **arguments: object) -> None:
        params = {"name": tool, "arguments": arguments}
        self._write_message(
            {"jsonrpc": "2.0", "id": next(self._ids), "method": "tools/call", "params": params}
        )

    def finish_call(self) -> str:
        result = self._read_result()
        text = result["content"][0]["text"]
        if result.get("isError"):
            raise RuntimeError(text)
        return text

    def call_tool(self, tool: str, /, **arguments: object) -> str:
        self.start_call(tool, **arguments)
        return self.finish_call()

    def call_pipelined(self, tool: str, calls: list[dict]) -> None:
        """Call `tool` with each item of `calls`. The calls overlap and share commits, which fills a node
        quickly.
        """
        for start in range(0, len(calls), 50):
            for arguments in (batch := calls[start : start + 50]):
                self.start_call(tool, **arguments)
            for _ in batch:
                self.finish_call()

    def get_health(self) -> dict:
        return json.loads(self.call_tool("sync_health"))

    def close(self) -> None:
        process_tree = [root := psutil.Process(self.process.pid), *root.children(recursive=True)]
        # Covey's node is a child of its first MCP proxy, and outlives it by design.
        for process in (to_terminate := [p for p in process_tree if "covey.daemon" not in p.cmdline()]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        self.process.communicate()
        wait_until(lambda: not any(map(_is_alive, to_terminate)))

    def _write_message(self, message: dict) -> None:
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()

    def _read_result(self) -> dict:
        while "id" not in (message := json.loads(self.process.stdout.readline())):
            pass
        return message["result"]


class Machine:
    """A temporary home with one state directory. `program` must support the subcommands `mcp` and `pair`."""

    def __init__(self, program: list[str], home: Path) -> None:
        self.program = program
        self.home = home
        self.agents: list[McpClient] = []
        state_directory = str(home / "state")
        self.env = os.environ | {
            "HOME": str(home),
            "COVEY_CONFIG_DIR": state_directory,
            "P2PA_CONFIG_DIR": state_directory,
        }
        # An installed Covey has cached bytecode.
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def run_command(self, *arguments: str) -> str:
        command = [*self.program, *arguments]
        return subprocess.run(
            command, env=self.env, cwd=self.home, check=True, capture_output=True, text=True
        ).stdout

    def run_pair(self, *arguments: str) -> str:
        return re.findall(r"p2pa1\.[\w.-]+", self.run_command("pair", *arguments))[-1]

    def start_agent(self, *arguments: str, command: list[str] | None = None) -> McpClient:
        self.agents.append(
            agent := McpClient(command or [*self.program, "mcp", *arguments], self.env, self.home)
        )
        return agent

    def list_processes(self) -> list[psutil.Process]:
        """Return the agents' processes, and the background node with its children."""
        roots = [psutil.Process(a.process.pid) for a in self.agents if a.process.poll() is None]
        if pid := self._get_node_pid():
            roots.append(psutil.Process(pid))
        return list({p.pid: p for root in roots for p in [root, *root.children(recursive=True)]}.values())

    def shut_down(self) -> None:
        while self.agents:
            self.agents.pop().close()
        if self._get_node_pid():
            subprocess.run([*COVEY, "stop"], env=self.env, check=True, capture_output=True)

    def _get_node_pid(self) -> int | None:
        if not (self.home / "state" / "node.endpoint").exists():
            return None
        status = subprocess.run([*COVEY, "status", "--json"], env=self.env, check=True, capture_output=True)
        return (json.loads(status.stdout) or {}).get("pid")


@contextlib.contextmanager
def create_machines(program: list[str], count: int) -> Iterator[list[Machine]]:
    """Yield `count` machines, each paired with every other."""
    with contextlib.ExitStack() as stack:
        machines = []
        for _ in range(count):
            machines.append(
                Machine(program, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-"))))
            )
            stack.callback(machines[-1].shut_down)
        if count > 1:
            first_token = machines[0].run_pair()
            tokens = [first_token, *(machine.run_pair(first_token) for machine in machines[1:])]
            for index, machine in enumerate(machines):
                for token in tokens[1:index] + tokens[index + 1 :]:
                    machine.run_pair(token)
        yield machines


def wait_until(
    is_done: Callable[[], object], timeout_seconds: float = 120, interval_seconds: float = 0.01
) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError("the servers did not get there in time")
        time.sleep(interval_seconds)


def measure_ms(action: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    action()
    return (time.perf_counter() - started_at) * 1000


def measure_median_ms(action: Callable[[int], object], samples: int) -> float:
    return statistics.median(measure_ms(lambda number=number: action(number)) for number in range(samples))


def print_table(headers: list[str], rows: list[list[object]]) -> None:
    for row in [headers, ["---"] * len(headers), *rows]:
        print(
            "|",
            " | ".join(_format_number(cell) if isinstance(cell, float) else str(cell) for cell in row),
            "|",
            flush=True,
        )


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
