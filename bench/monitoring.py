"""Times `covey top`, the other monitoring commands and MCP over HTTP: `python -m bench.monitoring`."""

import http.client
import json
import os
import socket

from bench.node.harness import COVEY, Machine, McpClient, create_machines, measure_median_ms, print_table
from covey.cli.commands.top.command import FrameRenderer
from covey.client.rpc import RpcClient
from covey.config.state_directory import StateDirectory

SIZES = (20, 2_000, 20_000)
COMMANDS = ("top", "report", "doctor", "steer Tests first", "doc status")


def add_tasks(agent: McpClient, start: int, end: int) -> None:
    """Add tasks `start` to `end`. Every tenth is ready; the others depend on their predecessor and on the
    first task.
    """
    deps = {n: [f"t{n - 1}", "t0"][: 1 + (n > 1)] if n % 10 else [] for n in range(start, end)}
    agent.call_pipelined(
        "create_task", [{"task_id": f"t{n}", "title": f"Task {n}", "deps": deps[n]} for n in deps]
    )


def time_monitoring(machine: Machine) -> None:
    agent, rows = machine.start_agent("--as", "planner"), []
    for previous_size, size in zip((0, *SIZES), SIZES, strict=False):
        add_tasks(agent, previous_size, size)
        agent.call_tool("next_task")
        with RpcClient(StateDirectory(machine.home / "state")) as client:
            frames = FrameRenderer()
            frame = measure_median_ms(lambda _, frames=frames: frames.render_frame(client, 160, 50), 30)
        commands = [
            measure_median_ms(lambda _, words=command: machine.run_command(*words.split()), 7)
            for command in COMMANDS
        ]
        rows.append([f"{size:,}", frame, *commands])
    print_table(["Open tasks", "One frame, ms", *(f"`covey {command}`, ms" for command in COMMANDS)], rows)


def time_http(machine: Machine) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    machine.run_command("config", "set", "mcp_http_port", str(port))
    agent, connection = machine.start_agent("--as", "stdio"), http.client.HTTPConnection("127.0.0.1", port)
    headers = {
        "Authorization": f"Bearer {(machine.home / 'state' / 'mcp-http.token').read_text().strip()}",
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
    }

    def post_message(**message: object) -> http.client.HTTPResponse:
        connection.request("POST", "/mcp/http", json.dumps({"jsonrpc": "2.0", **message}).encode(), headers)
        response = connection.getresponse()
        if b'"isError":true' in (body := response.read()) or response.status >= 300:
            raise RuntimeError(body)
        return response

    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "bench", "version": "1"},
    }
    headers["Mcp-Session-Id"] = post_message(id=0, method="initialize", params=hello).headers[
        "Mcp-Session-Id"
    ]
    post_message(method="notifications/initialized")

    def push_context(number: int) -> None:
        params = {"name": "push_context", "arguments": {"key": "http", "value": number}}
        post_message(id=number + 1, method="tools/call", params=params)

    stdio = measure_median_ms(lambda number: agent.call_tool("push_context", key="stdio", value=number), 300)
    print_table(
        ["`push_context` over", "ms"], [["stdio", stdio], ["HTTP", measure_median_ms(push_context, 300)]]
    )
    connection.close()


def main() -> None:
    # Otherwise each command's time would include compiling to bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for measure in (time_monitoring, time_http):
        with create_machines(COVEY, 1) as (machine,):
            measure(machine)
        print()


if __name__ == "__main__":
    main()
