"""Whether a node's and a hub's memory stay flat under steady work: python -m bench.hub.soak [MINUTES]

Every two seconds the hub gets a goal with a file, which three agents on the node plan, build, review and
merge, watched through an event stream and a live page. Then two scripts connect to the node afresh, write
state, send mail and add a task of the node's own. Memory is flat if, over the second half of the run,
each process grows by less than 0.5% a minute.
"""

import asyncio
import contextlib
import secrets
import statistics
import sys
import tempfile
import threading
import time

import httpx2
import psutil

from bench.swarm import PART_COUNT, run_agent
from covey.hub_connector.membership import read_membership
from covey.hubclient.client import HubClient
from covey.hubclient.files import Attachment
from covey.hubclient.runs import NewGoal
from covey.operations import table
from covey.operations.hub import ShowHub
from tests.support.machines import Machine

ROUND_INTERVAL_SECONDS = 2
SAMPLE_SECONDS = 10
MAX_GROWTH_PERCENT_PER_MINUTE = 0.5


def exercise_node(machine, number):
    with (
        machine.open_client("writer", attach=True) as writer,
        machine.open_client("reader", attach=True) as reader,
    ):
        reader.call(table.RecentPeerEvents(limit=1))
        for key in range(10):
            writer.call(
                table.PushContext(key=f"key{(number * 10 + key) % 200}", value=secrets.token_hex(500))
            )
        writer.call(table.SendPeerMessage(message=f"Round {number}", node_id="reader"))
        assert reader.call(table.AwaitPeerEvent(timeout_seconds=10)).events
        writer.call(table.CreateTask(title=f"Chore {number}", anywhere=True))


async def exercise_hub(hub, browser, number):
    notes = Attachment(filename="notes.txt", content=secrets.token_hex(20_000))
    goal = await hub.submit(NewGoal(title=f"Goal {number}", strategy="pdri", amount=1, attachments=[notes]))
    async with contextlib.AsyncExitStack() as streams:
        for path in (f"/swarm/{goal.task_id}", f"/events/swarm/{goal.task_id}"):
            (await streams.enter_async_context(browser.stream("GET", path))).raise_for_status()
        assert (await hub.outcome(goal.task_id)).answer == f"{PART_COUNT} merged"
        await hub.accept(goal.task_id)


async def run_soak(machine, processes, minutes):
    """Return samples of each process's resident megabytes, and the number of rounds."""
    url, token = (
        read_membership(machine.state_directory).url,
        machine.run_command("hub", "token").stdout.strip(),
    )
    headers = {"authorization": f"Bearer {token}", "accept": "text/event-stream"}
    samples, started_at, rounds = [], time.monotonic(), 0
    async with (
        HubClient(url, token) as hub,
        httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=60) as browser,
    ):
        response = (await browser.post("/sign-in", json={"secret": token})).raise_for_status()
        browser.headers["authorization"] = f"Bearer {response.json()['key']}"
        while (elapsed := time.monotonic() - started_at) < minutes * 60:
            if elapsed >= len(samples) * SAMPLE_SECONDS:
                samples.append((elapsed / 60, *(process.memory_info().rss / 1e6 for process in processes)))
            await asyncio.wait_for(exercise_hub(hub, browser, rounds), 120)
            await asyncio.to_thread(exercise_node, machine, rounds)
            rounds += 1
            await asyncio.sleep(started_at + rounds * ROUND_INTERVAL_SECONDS - time.monotonic())
    return samples, rounds


def main(minutes):
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        machine = Machine(root, "soak", hub_port=0, hub_embeddings="off")
        stack.callback(machine.stop_node)
        machine.run_command("up", "--hub", "--work")
        for _ in range(3):
            threading.Thread(target=run_agent, args=(machine,), daemon=True).start()
        with machine.open_client() as node:
            processes = [psutil.Process(machine.get_status().pid), psutil.Process(node.call(ShowHub()).pid)]
        samples, rounds = asyncio.run(run_soak(machine, processes, minutes))
    times, *sizes = zip(*samples, strict=True)
    half, growths = len(times) // 2, []
    print(f"{rounds} goals of {PART_COUNT + 3} tasks in {minutes:g} minutes")
    for name, megabytes in zip(("Node", "Hub"), sizes, strict=True):
        slope = statistics.linear_regression(times[half:], megabytes[half:]).slope
        growths.append(100 * slope / megabytes[-1])
        each_minute = " ".join(f"{size:.1f}" for size in (*megabytes[:: 60 // SAMPLE_SECONDS], megabytes[-1]))
        print(f"{name}, MB each minute: {each_minute}; second half {slope:+.2f} MB a minute")
    if max(growths) >= MAX_GROWTH_PERCENT_PER_MINUTE:
        sys.exit("Memory is not flat.")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 10)
