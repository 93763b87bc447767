"""Benchmark workloads. Every task is a bounty of one credit, which goes into escrow."""

import asyncio
import random
import secrets
import time

import psutil

from bench.hub.cluster import Connection
from covey.hub.db import counters, tables
from covey.hub.identity import users

PAUSE_SECONDS = 0.01
SKILLS = [f"skill{number}" for number in range(300)]


def build_bounty(number, **fields):
    return {"title": f"Tune query {number}", "signals": "sql", "amount": 1, **fields}


def check_completed(cluster, count):
    assert cluster.hub.run_transaction(lambda tx: counters.sum_counter(tx, "completed"), write=False) == count


async def measure_single_requests(cluster, count, clients, paid=False):
    """Return tasks per second, at three requests per task. With `paid`, tasks are orders, which pay on
    completion.
    """
    pairs = [
        (await Connection.open(cluster, cluster.token, n), await Connection.open_for_new_node(cluster, n))
        for n in range(clients)
    ]

    async def run_client(owner, node, numbers):
        order = {"execution_mode": "exclusive", "provider_node_id": node.node_id} if paid else {}
        for number in numbers:
            task_id = (await owner.post("/bounty/create", build_bounty(number, **order)))["task_id"]
            await node.post("/a2a/task/claim", {"task_id": task_id})
            await node.post("/a2a/task/complete", {"task_id": task_id, "result": "Add an index."})

    async def run_tasks(numbers):
        started_at = time.perf_counter()
        await asyncio.gather(*(run_client(*pair, numbers) for pair in pairs))
        return time.perf_counter() - started_at

    await run_tasks(iter(range(clients)))
    seconds = await run_tasks(iter(range(count)))
    check_completed(cluster, count + clients)
    return count / seconds


async def measure_batches(cluster, count, workers, batch_size):
    """Return tasks created per second, and tasks claimed and completed per second."""
    owner = await Connection.open(cluster, cluster.token)
    nodes = [await Connection.open_for_new_node(cluster, number) for number in range(workers)]

    async def run_worker(node):
        while claimed := (await node.post("/a2a/task/claim-batch", {"limit": batch_size}))["tasks"]:
            results = [{"task_id": task["task_id"], "result": "Add an index."} for task in claimed]
            await node.post("/a2a/task/complete-batch", {"results": results})

    started_at = time.perf_counter()
    for start in range(0, count, batch_size):
        bounties = [build_bounty(number) for number in range(start, min(start + batch_size, count))]
        await owner.post("/bounty/create-batch", {"bounties": bounties})
    fill_seconds = time.perf_counter() - started_at
    # The baselines are also analysed before draining.
    if not cluster.hub.database.is_sqlite:
        cluster.hub.run_transaction(lambda tx: tx.connection.exec_driver_sql("ANALYZE"))
    started_at = time.perf_counter()
    await asyncio.gather(*map(run_worker, nodes))
    drain_seconds = time.perf_counter() - started_at
    check_completed(cluster, count)
    return count / fill_seconds, count / drain_seconds


async def measure_dispatch_latency(cluster, count, signals=lambda: "sql"):
    """Return the ms from posting each task until a long-polling worker has read its event."""
    owner, node = await Connection.open(cluster, cluster.token), await Connection.open_for_new_node(cluster)
    await node.post("/a2a/worker/register", {"domains": ["sql", "tune", "query"]})
    times = []
    for number in range(count + 1):
        waiting = node.post("/a2a/events/poll", {})
        await asyncio.sleep(PAUSE_SECONDS)
        started_at, posting = (
            time.perf_counter(),
            owner.post("/bounty/create", build_bounty(number, signals=signals())),
        )
        (event,) = (await waiting)["events"]
        times.append((time.perf_counter() - started_at) * 1000)
        assert event["task_id"] == (await posting)["task_id"]
    return times[1:]


def add_agents(hub, count):
    """Add `count` online workers, each with a history, three random skills and one shared skill."""
    rng = random.Random(1)

    def insert_nodes(tx):
        owner = users.get_user(tx, "admin").id
        for _ in range(count):
            node = tables.Node(
                f"node_{secrets.token_hex(6)}",
                secrets.token_hex(32),
                tx.now,
                tx.now - rng.randrange(300_000),
                owner,
                reputation=rng.uniform(5, 25),
                worker_enabled=True,
                domains=["code", *rng.sample(SKILLS, 3)],
            )
            tables.nodes.insert_rows(tx, node)
            counters.increment_counter(tx, "completed", node.id, rng.randrange(1, 100))
            counters.increment_counter(tx, "lapsed", node.id, rng.randrange(10))

    hub.run_transaction(insert_nodes)


async def measure_dispatch(cluster, count, agents):
    """Like `measure_dispatch_latency`, where the polling worker matches best and others partially."""
    add_agents(cluster.hub, agents)
    owner = await Connection.open(cluster, cluster.token)
    # The hub loads all nodes for the first task, and rereads them for two seconds.
    for _ in range(2):
        await owner.post("/bounty/create", build_bounty(0))
        # The hub may be embedding their skills.
        while psutil.Process(cluster.pid).cpu_percent(2.1) > 20:
            pass
    rng = random.Random(2)
    return await measure_dispatch_latency(cluster, count, lambda: f"sql,code,{rng.choice(SKILLS)}")
