"""Times every tool that an MCP server lists: `python -m bench.node.tools [--server "COMMAND"] [--large]`."""

import argparse
import json
import shlex
from collections.abc import Callable

from bench.node.harness import COVEY, McpClient, create_machines, measure_median_ms, print_table

SAMPLE_COUNT = 50

Arguments = Callable[[int], dict]


def list_calls(own_address: str) -> list[tuple[str, Arguments]]:
    """Return the calls, ordered so that each can use the state that earlier ones created."""
    return [
        ("announce_self", lambda n: {"role": "bench", "note": str(n)}),
        ("list_agents", lambda n: {}),
        ("push_context", lambda n: {"key": f"probe/{n}", "value": {"n": n}}),
        ("pull_context", lambda n: {"key": f"probe/{n}"}),
        ("pull_context", lambda n: {}),
        ("pull_context", lambda n: {"prefix": "probe/"}),
        ("override_context", lambda n: {"values": json.dumps({f"probe/{n}": n})}),
        ("delete_context", lambda n: {"key": f"probe/{n}"}),
        ("set_add", lambda n: {"key": "set", "value": f"probe {n}"}),
        ("pull_context", lambda n: {"key": "set"}),
        ("set_remove", lambda n: {"key": "set", "value": f"probe {n}"}),
        ("check_conflicts", lambda n: {}),
        ("create_task", lambda n: {"title": "Probe", "task_id": f"probe-{n}", "priority": 9}),
        ("update_task", lambda n: {"task_id": f"probe-{n}", "progress": "started"}),
        ("list_tasks", lambda n: {}),
        ("list_tasks", lambda n: {"mine": True}),
        ("list_tasks", lambda n: {"task_id": f"probe-{n}"}),
        ("fail_task", lambda n: {"task_id": f"probe-{n}", "reason": "probe"}),
        ("next_task", lambda n: {}),
        ("complete_task", lambda n: {"task_id": f"probe-{n}", "result": {"n": n}}),
        ("next_task", lambda n: {"ttl_seconds": 600}),
        ("next_task", lambda n: {"capability": "none"}),
        ("claim_task", lambda n: {"task_id": f"lease-{n}"}),
        ("list_claims", lambda n: {}),
        ("release_task", lambda n: {"task_id": f"lease-{n}"}),
        ("reserve_files", lambda n: {"paths": [f"probe/{n}/*.py"]}),
        ("release_files", lambda n: {"paths": [f"probe/{n}/*.py"]}),
        ("send_peer_message", lambda n: {"message": "probe"}),
        ("ask_peer", lambda n: {"node_id": own_address, "question": "probe"}),
        ("reply_to_peer", lambda n: {"to": own_address, "corr": "probe", "answer": "probe"}),
        ("await_peer_event", lambda n: {"since_seq": 0, "timeout_seconds": 1}),
        ("recent_peer_events", lambda n: {}),
        ("outbox_status", lambda n: {}),
        ("sync_health", lambda n: {}),
        ("read_context_history", lambda n: {}),
    ]


def time_tools(agent: McpClient) -> dict[str, tuple[float, int]]:
    """Each call's median time and the size of its last result."""
    tools = {
        tool["name"]: tool["inputSchema"].get("properties", {})
        for tool in agent.send_request("tools/list")["tools"]
    }
    health, timings = agent.get_health(), {}
    for tool, arguments in list_calls(health.get("address") or health["nodeId"]):
        if tool not in tools or not arguments(0).keys() <= tools[tool].keys():
            continue
        results = []
        try:
            median_time = measure_median_ms(
                lambda n: results.append(agent.call_tool(tool, **arguments(n))),  # noqa: B023
                SAMPLE_COUNT,
            )
        except RuntimeError as error:
            print(f"{tool} was refused: {error}")
            continue
        timings[f"{tool}({', '.join(arguments(0))})"] = median_time, len(results[-1].encode())
    return timings


def fill_keys(agent: McpClient, start: int, stop: int) -> None:
    for first in range(start, stop, 2000):
        values = {f"key/{n}": {"note": "x" * 60, "n": n} for n in range(first, min(first + 2000, stop))}
        agent.call_tool("override_context", values=json.dumps(values))


def fill_to_limits(agent: McpClient, others: list[McpClient]) -> None:
    """Fill the node to just under each limit, so that the timed calls succeed. Reserved files block 1,000 of
    the tasks.
    """
    fill_keys(agent, 0, 99_900)
    agent.call_pipelined("set_add", [{"key": "set", "value": f"element {n}"} for n in range(4_940)])
    tasks = [{"title": f"Task {n}", "task_id": f"t{n}", "files": [f"src/m{n}/a.py"]} for n in range(19_940)]
    for number, task in enumerate(tasks):
        task["deps"] = [f"t{number - 1}"] if number > 1_000 and number % 4 == 0 else []
    agent.call_pipelined("create_task", tasks)
    for number, other in enumerate(others):
        other.call_tool("announce_self", role="other", capabilities=["python"])
        for directory_index in range(number, 1_000, len(others)):
            other.call_tool("reserve_files", paths=[f"src/m{directory_index}/"])
    agent.call_pipelined(
        "send_peer_message", [{"message": f"queued {n}", "node_id": "away"} for n in range(9_940)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="a command that serves these tools on stdio (default: covey mcp)")
    parser.add_argument("--large", action="store_true", help="Covey only: also time a node at its limits")
    options = parser.parse_args()
    command = shlex.split(options.server) if options.server else None
    with create_machines(COVEY, 1) as (machine,):
        agent = machine.start_agent(command=command)
        listing = agent.send_request("tools/list")["tools"]
        size = len(json.dumps(listing, separators=(",", ":")))
        print(f"{len(listing)} tools list in {size:,} bytes, {size / len(listing):.0f} each\n")
        agent.call_pipelined("create_task", [{"title": f"Task {n}"} for n in range(2 * SAMPLE_COUNT)])
        columns = [time_tools(agent)]
    headers = ["Call", "Small (ms)", "Bytes"]
    if options.large:
        headers += ["At the limits (ms)", "Bytes"]
        with create_machines(COVEY, 2) as (machine, offline_peer):
            machine.run_pair(offline_peer.run_pair("--label", "away"))
            agent = machine.start_agent()
            fill_to_limits(agent, [machine.start_agent() for _ in range(49)])
            columns.append(time_tools(agent))
    print_table(
        headers, [[call, *(value for column in columns for value in column[call])] for call in columns[0]]
    )


if __name__ == "__main__":
    main()
