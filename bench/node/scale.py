"""Measures how Covey scales with the document, the mesh and the backlog: `python -m bench.node.scale
[PART]...`.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from bench.node.harness import (
    COVEY,
    Machine,
    McpClient,
    create_machines,
    measure_median_ms,
    measure_ms,
    print_table,
    wait_until,
)
from bench.node.tools import fill_keys

Rows = list[list[object]]


def measure_document() -> Rows:
    with create_machines(COVEY, 2) as (local, remote), create_machines(COVEY, 1) as (small,):
        large_agent, small_agent = local.start_agent(), small.start_agent()
        fill_keys(small_agent, 0, 100)
        fill_keys(large_agent, 0, 50_000)
        time.sleep(3)
        # Alternate between the nodes, and write existing keys, so that both documents keep their size.
        rounds = [
            [
                measure_median_ms(
                    lambda n, a=a, s=s: a.call_tool("push_context", key=f"key/{n * 499 % s}", value=n),
                    200,
                )
                for a, s in ((small_agent, 100), (large_agent, 50_000))
            ]
            for _ in range(9)
        ]
        at_100, at_50_000 = (sorted(column)[4] for column in zip(*rounds, strict=True))
        fill_keys(large_agent, 50_000, 100_000)
        local.shut_down()
        restart = measure_ms(lambda: local.start_agent().call_tool("pull_context", key="key/99999"))
        joining_agent = remote.start_agent()
        join = measure_ms(
            lambda: wait_until(lambda: _get_status(remote)["keys"] == 100_000, interval_seconds=0.5)
        )
        assert joining_agent.get_health()["stateHash"] == local.agents[0].get_health()["stateHash"]
        return [
            ["Write at 100 keys (ms)", at_100],
            ["Write at 50,000 keys (ms)", at_50_000],
            ["Start to first result at 100,000 keys (ms)", restart],
            ["A new peer fetches 100,000 keys (ms)", join],
            ["Memory at 100,000 keys (MB)", sum(p.memory_info().rss for p in local.list_processes()) / 1e6],
        ]


def measure_mesh(node_count: int = 16, write_count: int = 500) -> Rows:
    with create_machines(COVEY, node_count) as team:
        agents = _start_connected_agents(team)
        time.sleep(5)
        processes = team[0].list_processes()
        before = sum(sum(p.cpu_times()[:2]) for p in processes)
        time.sleep(30)
        idle = (sum(sum(p.cpu_times()[:2]) for p in processes) - before) / 30 * 100
        claim = measure_median_ms(lambda n: agents[0].call_tool("claim_task", task_id=f"job-{n}"), 50)
        time.sleep(3)
        received = _count_ops_received(team[-1])
        write = measure_median_ms(
            lambda n: agents[0].call_tool("push_context", key=f"key/{n}", value=n), write_count
        )
        wait_until(
            lambda: all(agent.get_health()["keys"] == write_count for agent in agents), interval_seconds=0.2
        )
        time.sleep(3)
        return [
            [f"Idle CPU with {node_count - 1} peers (% of a core)", idle],
            [f"Claim across {node_count} nodes (ms)", claim],
            [f"Write with {node_count - 1} peers (ms)", write],
            [
                f"Times that a node of {node_count} receives each op",
                (_count_ops_received(team[-1]) - received) / write_count,
            ],
        ]


def measure_backlog(task_count: int = 2_000) -> Rows:
    def drain_backlog(agent: McpClient) -> list[str]:
        done = []
        while (reply := agent.call_tool("next_task")).startswith("{"):
            done.append(json.loads(reply)["taskId"])
            agent.call_tool("complete_task", task_id=done[-1])
        return done

    with create_machines(COVEY, 4) as team:
        agents = _start_connected_agents(team) + [machine.start_agent() for machine in team for _ in range(3)]
        agents[0].call_pipelined("create_task", [{"title": "Work"} for _ in range(task_count)])
        wait_until(lambda: all(_get_status(machine)["openTasks"] == task_count for machine in team))
        started_at = time.perf_counter()
        with ThreadPoolExecutor(len(agents)) as pool:
            shares = list(pool.map(drain_backlog, agents))
        seconds, assigned_tasks = (
            time.perf_counter() - started_at,
            [task for share in shares for task in share],
        )
        return [
            ["Tasks a second, 16 agents on 4 nodes", task_count / seconds],
            [
                f"Hand-outs for {task_count:,} tasks, and distinct tasks",
                f"{len(assigned_tasks):,}, {len(set(assigned_tasks)):,}",
            ],
            ["Smallest and largest share of one agent", f"{min(map(len, shares))}, {max(map(len, shares))}"],
        ]


def _start_connected_agents(team: list[Machine]) -> list[McpClient]:
    agents = [machine.start_agent() for machine in team]
    wait_until(
        lambda: all(agent.get_health()["connectedPeers"] == len(team) - 1 for agent in agents),
        interval_seconds=0.2,
    )
    return agents


def _get_status(machine: Machine) -> dict:
    return json.loads(machine.run_command("status", "--json"))


def _count_ops_received(machine: Machine) -> int:
    return sum(peer.get("opsReceived", 0) for peer in _get_status(machine)["peers"])


if __name__ == "__main__":
    parts = {"document": measure_document, "mesh": measure_mesh, "backlog": measure_backlog}
    print_table(["Measure", "Covey"], [row for name in sys.argv[1:] or parts for row in parts[name]()])
