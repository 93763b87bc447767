"""Real nodes in real processes, each with its own state directory, driven through the CLI and MCP."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import psutil
from mcp import Client as McpClient
from mcp import StdioServerParameters

from covey.cli.node_control import call_if_running
from covey.client.rpc import RpcClient
from covey.config.state_directory import StateDirectory
from covey.operations.admin import GetStatus, StopNode
from tests.support.programs import COVEY_EXECUTABLE
from tests.support.tool_client import ToolClient, ToolError
from tests.support.waiting import wait_until


class McpAgent(ToolClient):
    """An agent that calls tools through the official MCP client."""

    def __init__(self, client):
        self.client = client

    async def call_tool(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        (block,) = result.content
        if result.is_error:
            raise ToolError(block.text)
        return block.text


class Machine:
    """A state directory and environment in which to run `covey` commands."""

    def __init__(self, root, label, **settings):
        self.label = label
        self.path = Path(root) / label
        self.state_directory = StateDirectory(self.path)
        self.cwd = Path(root)
        self.env = os.environ | {"COVEY_CONFIG_DIR": str(self.path), "COVEY_PEER_LABEL": label}
        self.env.pop("CLAUDE_PROJECT_DIR", None)
        # Keeps nodes off the real network on systems where tests have no network namespace.
        settings.setdefault("network", "local")
        self.env |= {
            f"COVEY_{name.upper()}": str(value) for name, value in settings.items() if value is not None
        }

    def run_command(self, *arguments, stdin="", cwd=None, check=True):
        result = subprocess.run(
            [COVEY_EXECUTABLE, *map(str, arguments)],
            env=self.env,
            cwd=cwd or self.cwd,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=90,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    def run_expecting_error(self, *arguments, **options):
        result = self.run_command(*arguments, check=False, **options)
        assert (result.returncode, result.stderr[:13]) == (1, "covey error: "), result.stderr
        return result.stderr

    def spawn_command(self, *arguments, cwd=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | options
        return subprocess.Popen(
            [COVEY_EXECUTABLE, *map(str, arguments)], env=self.env, cwd=cwd or self.cwd, **pipes
        )

    def start_node(self):
        self.run_command("up")
        return self

    def create_invite(self, *arguments):
        return re.search(r"p2pa1\.\S+", self.run_command("pair", *arguments).stdout)[0]

    def pair_with(self, other):
        self.run_command("pair", other.create_invite(self.create_invite()))

    def get_status(self):
        return call_if_running(self.state_directory, GetStatus())

    def wait_for_peers(self, peer_count=1):
        wait_until(lambda: sum(peer.connected for peer in self.get_status().peers) == peer_count)

    def open_client(self, seat="script", **options):
        options.setdefault("working_directory", str(self.cwd))
        return RpcClient(self.state_directory, seat, start_node=False, **options)

    @contextlib.asynccontextmanager
    async def connect_agent(self, name=None, cwd=None, **client_options):
        """Yield an agent that uses the official MCP client over `covey mcp`."""
        arguments = ["mcp", "--as", name] if name else ["mcp"]
        server = StdioServerParameters(
            command=COVEY_EXECUTABLE, args=arguments, env=self.env, cwd=cwd or self.cwd
        )
        async with McpClient(server, read_timeout_seconds=60, **client_options) as client:
            yield McpAgent(client)

    def stop_node(self):
        call_if_running(self.state_directory, StopNode())

    def kill_node(self):
        process = psutil.Process(self.get_status().pid)
        process.kill()
        wait_until(lambda: has_exited(process))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
