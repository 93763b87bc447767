"""Times a six-part goal whose agents respond instantly. Run it from the project's root:

python -m bench.swarm [RUNS]

Each time runs from just before the goal is submitted until its answer has been read: a plan, six parts, a
review and a merge, so nine tasks in four stages. Nodes and hub are real processes, and every write is synced.
The agents are threads of this process that call next_task and complete_task.
"""

import asyncio
import contextlib
import re
import statistics
import sys
import tempfile
import threading
import time

import psutil

from covey.errors import CoveyError
from covey.hub_connector.membership import read_membership
from covey.hubclient.client import HubClient
from covey.hubclient.runs import NewGoal
from covey.operations.hub import ShowHub
from covey.operations.table import CompleteTask, NextTask
from tests.support.machines import Machine

PART_COUNT = 6
WARM_UP_RUNS = 3


def build_result(task):
    if task.role == "planner":
        return {"subtasks": [{"title": f"Part {n}", "body": f"Do part {n}."} for n in range(PART_COUNT)]}
    if task.role == "reviewer":
        return {"scores": [{"task_id": d.task_id, "score": 90, "feedback": ""} for d in task.dependencies]}
    return f"{len(task.dependencies)} merged" if task.role == "aggregator" else "built"


def run_agent(machine):
    with contextlib.suppress(CoveyError, OSError), machine.open_client("instant", attach=True) as node:
        while True:
            if task := node.call(NextTask(wait_seconds=30)).task:
                node.call(CompleteTask(task_id=task.task_id, result=build_result(task)))


async def time_goals(host, runs, processes):
    membership, times = read_membership(host.state_directory), []
    async with HubClient(membership.url, membership.token) as hub:
        for number in range(WARM_UP_RUNS + runs):
            if number == WARM_UP_RUNS:
                cpu_before = get_cpu_seconds(processes)
            await asyncio.sleep(0.2)
            started_at = time.perf_counter()
            goal = await hub.submit(NewGoal(title=f"Goal {number}", strategy="pdri", amount=10))
            run = await hub.outcome(goal.task_id)
            times.append(time.perf_counter() - started_at)
            assert run.answer == f"{PART_COUNT} merged", run
            await hub.accept(goal.task_id)
    return times[WARM_UP_RUNS:], [
        (b - a) / runs for a, b in zip(cpu_before, get_cpu_seconds(processes), strict=True)
    ]


def get_cpu_seconds(groups):
    return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]


def run_benchmark(name, agents_by_node, runs):
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as exit_stack:
        settings = {"hub_port": 0, "hub_embeddings": "off", "transports": "iroh"}
        host, *guests = machines = [Machine(root, f"node{n}", **settings) for n in range(len(agents_by_node))]
        for machine in machines:
            exit_stack.callback(machine.stop_node)
        host.run_command("up", "--hub", "--work")
        join_arguments = host.run_command("hub", "share").stdout.split("covey ")[1].splitlines()[0].split()
        for guest in guests:
            guest.run_command("join", re.search(r"p2pa1\.\S+", host.run_command("invite").stdout)[0])
            guest.run_command(*join_arguments)
        for machine, agents in zip(machines, agents_by_node, strict=True):
            for _ in range(agents):
                threading.Thread(target=run_agent, args=(machine,), daemon=True).start()
        with host.open_client() as node:
            hub_process = psutil.Process(node.call(ShowHub()).pid)
        processes = [[hub_process], [psutil.Process(machine.get_status().pid) for machine in machines]]
        times, (hub_cpu, nodes_cpu) = asyncio.run(time_goals(host, runs, processes))
    print(
        f"{name}: median {statistics.median(times) * 1000:.0f} ms, best {min(times) * 1000:.0f}, "
        f"worst {max(times) * 1000:.0f}; CPU for each goal, with its payment: hub {hub_cpu * 1000:.0f} ms, "
        f"nodes {nodes_cpu * 1000:.0f} ms"
    )


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 20
    run_benchmark("Three agents on one node", [3], count)
    run_benchmark("Three nodes, two through the tunnel", [1, 1, 1], count)
