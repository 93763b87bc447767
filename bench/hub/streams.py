"""Measures open event streams and cross-process notifications: python -m bench.hub.streams [--streams N]

Each stream belongs to its own node. A direct message is timed from just before it is sent until it arrives on
the recipient's stream, and a bounty until it appears on a live page.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import psutil

from bench.hub.http_client import Connection, read_events
from covey.config.hub_settings import HubSettings
from covey.config.state_directory import StateDirectory
from covey.hub.identity import users
from covey.hub.server.assembly import create_hub
from covey.system.rlimits import raise_open_file_limit
from tests.hub.harness import build_envelope
from tests.hub.postgres import serve_postgres
from tests.hub.services import HubProcess, Redis

LIMIT_MB = 500
SAMPLES = 100


async def post_json(connection, token, path, body):
    status, reply = await connection.fetch_response(path, token, body)
    assert status == 200, reply
    return json.loads(reply)


async def register_node(connection, token):
    welcome = (await post_json(connection, "", "/a2a/hello", build_envelope("hello", {"join_token": token})))[
        "payload"
    ]
    return welcome["your_node_id"], welcome["node_secret"]


async def measure_streams(serving, other, token, count):
    local, remote, process = (
        Connection(serving.url),
        Connection(other.url),
        psutil.Process(serving.process.pid),
    )
    nodes = [await register_node(remote, token) for _ in range(count)]
    inboxes = {node: asyncio.Queue() for node, _ in nodes}
    idle = process.memory_info().rss

    async def follow_stream(node, secret):
        async for event in read_events(serving.url, "/a2a/events/stream", secret):
            inboxes[node].put_nowait(event)
        raise EOFError("A stream ended")

    async def time_message(connection, node):
        started_at = time.perf_counter()
        await post_json(connection, nodes[0][1], "/a2a/dm", {"recipient_node_id": node, "content": "Hello"})
        assert (await asyncio.wait_for(inboxes[node].get(), 20))["type"] == "dm"
        return time.perf_counter() - started_at

    async with asyncio.TaskGroup() as group:
        listeners = [group.create_task(follow_stream(*node)) for node in nodes]
        # Verify that every stream delivers.
        for node in inboxes:
            await time_message(remote, node)
        times = [
            [await time_message(connection, random.choice(nodes)[0]) for _ in range(SAMPLES)]
            for connection in (local, remote)
        ]
        times += await time_page_updates(serving.url, token, local, remote)
        assert json.loads((await local.fetch_response("/events/stats", token))[1])["listeners"] >= count
        loaded = process.memory_info().rss
        for listener in listeners:
            listener.cancel()
    local.close()
    remote.close()
    return idle / 1e6, loaded / 1e6, times


async def time_page_updates(url, token, *connections):
    """Time from posting a bounty through each of `connections` until an open page shows it."""
    times = [[] for _ in connections]
    async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=20) as browser:
        response = await browser.post("/sign-in", json={"secret": token})
        browser.headers["authorization"] = f"Bearer {response.json()['key']}"
        async with browser.stream("GET", "/bounties", headers={"accept": "text/event-stream"}) as page:
            lines = page.aiter_lines()
            for number in range(SAMPLES // 2):
                await asyncio.sleep(0.05)
                started_at, title = time.perf_counter(), f"Bounty {number}."
                await post_json(
                    connections[number % 2], token, "/bounty/create", {"title": title, "min_reputation": 100}
                )
                while title not in await anext(lines):
                    pass
                times[number % 2].append(time.perf_counter() - started_at)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--redis", action="store_true", help="wake through Redis instead of NOTIFY")
    options = parser.parse_args()
    raise_open_file_limit()
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = {"hub_database": stack.enter_context(serve_postgres(durable=True)).format("postgres")}
        if options.redis:
            settings["redis_url"] = stack.enter_context(Redis(root / "redis")).url
        with contextlib.closing(create_hub(StateDirectory(root), HubSettings(**settings))) as hub:
            token = hub.run_transaction(lambda tx: users.issue_token(tx, users.get_user(tx, "admin"), "user"))
        hubs = [stack.enter_context(HubProcess(root / name, **settings)) for name in ("serving", "other")]
        idle, loaded, times = asyncio.run(measure_streams(*hubs, token, options.streams))
    print(f"{idle:.0f} MB idle, {loaded:.0f} MB with {options.streams:,} streams open")
    names = [
        f"{reader}, through {process} process"
        for reader in ("Stream", "Page")
        for process in ("its own", "another")
    ]
    for name, samples in zip(names, times, strict=True):
        print(
            f"{name}: median {statistics.median(samples) * 1000:.1f} ms, worst {max(samples) * 1000:.1f} ms"
        )
    if loaded >= LIMIT_MB:
        sys.exit(f"That is over {LIMIT_MB} MB.")


if __name__ == "__main__":
    main()
