"""Times each mode with agents that answer at once: python -m bench.hub.modes [--postgres] [--rounds N]"""

import argparse
import contextlib
import statistics
import time

import psutil

from bench.hub.cluster import open_harness, run_cluster
from tests.hub.postgres import serve_postgres
from tests.hub.scripted_agents import STRATEGIES, build_valid_result

AGENT_COUNT, PART_COUNT = 3, 6


def run_goal(hub_server, agents, strategy):
    """Run one goal from submission until its answer is read. Return its id and its step count."""
    goal = {"title": "Write the report", "signals": "writing", "amount": 1, "strategy": strategy}
    task, steps, worked = hub_server.admin.post("/task/swarm-submit", **goal)["task_id"], 0, True
    while worked:
        worked = False
        for node in agents:
            for open_task in node.list_open_tasks():
                schema = node.claim_task(open_task["id"])["result_schema"]
                node.post(
                    "/a2a/task/complete",
                    task_id=open_task["id"],
                    result=build_valid_result(schema, PART_COUNT),
                )
                steps, worked = steps + 1, True
    assert hub_server.admin.get_run(task)["answer"]
    return task, steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        database = (
            stack.enter_context(serve_postgres(durable=True)).format("postgres") if options.postgres else ""
        )
        cluster = stack.enter_context(run_cluster(database))
        hub_server = stack.enter_context(open_harness(cluster))
        agents, hub = (
            [hub_server.create_node(hub_server.admin) for _ in range(AGENT_COUNT)],
            psutil.Process(cluster.pid),
        )
        print(
            "| Mode | Steps | Median ms | Fastest ms | Median ms a step | Hub CPU ms a step |",
            "|---" * 6 + "|",
            sep="\n",
        )
        for strategy in STRATEGIES:
            times, cpu = [], 0
            for _ in range(options.rounds):
                before, started_at = sum(hub.cpu_times()[:2]), time.perf_counter()
                task, steps = run_goal(hub_server, agents, strategy)
                times.append((time.perf_counter() - started_at) * 1000)
                cpu += (sum(hub.cpu_times()[:2]) - before) * 1000 / options.rounds
                hub_server.admin.post(f"/bounty/{task}/accept")
            median_ms = statistics.median(times)
            figures = f"{median_ms:.0f} | {min(times):.0f} | {median_ms / steps:.1f} | {cpu / steps:.1f}"
            print(f"| `{strategy}` | {steps} | {figures} |")


if __name__ == "__main__":
    main()
