"""Injects faults under load and checks that nothing acknowledged is lost or duplicated: python -m
bench.hub.faults

Three hub processes share PostgreSQL (with durable commits), Redis and S3. Each of 200 agents has an owner who
posts a bounty, one in four with a file. The agent claims it, reads the file and submits a result, and the
owner accepts. Every request goes to a random process, and is retried with the same Idempotency-Key until it
gets a response. Every agent follows its own event stream, and resumes it with Last-Event-ID.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from bench.hub.http_client import Connection, read_events
from covey.config.hub_settings import HubSettings
from covey.config.state_directory import StateDirectory
from covey.hub.core import event_log, ledger
from covey.hub.db import tables
from covey.hub.identity import users
from covey.hub.server.assembly import create_hub
from tests.hub.harness import HubHarness, build_envelope
from tests.hub.postgres import run_postgres
from tests.hub.services import S3, HubProcess, Redis

CREDITS, BOUNTY = 10_000, 1
TIMEOUT_SECONDS = 120


@dataclass
class Agent:
    """The credentials of one simulated agent, and what the hub has acknowledged to it."""

    user_id: str
    user_token: str
    node_id: str = ""
    secret: str = ""
    completed_tasks: dict = field(default_factory=dict)
    """Each confirmed task, with the text of its files and result."""
    received_events: list = field(default_factory=list)
    connections: dict = field(default_factory=dict)


class LoadGenerator:
    """Drives the agents against a set of hub processes."""

    def __init__(self, urls, pause):
        self.urls, self.pause = urls, pause
        self.fault, self.is_stopping = "No fault", False
        self.response_counts, self.tasks_by_fault = Counter(), Counter()

    async def send_request(self, agent, token, path, body=None):
        key, deadline = secrets.token_hex(8), time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            url = random.choice(self.urls)
            connection = agent.connections.setdefault(url, Connection(url))
            try:
                status, reply = await connection.fetch_response(path, token, body, {"idempotency-key": key})
            except OSError, EOFError:
                self.response_counts["no answer"] += 1
                await asyncio.sleep(0.05)
                continue
            self.response_counts[status if status != 503 else json.loads(reply)["error"]] += 1
            if status == 200:
                return json.loads(reply)
            assert status == 503, (path, status, reply)
            await asyncio.sleep(random.uniform(0.5, 1.5))
        raise TimeoutError(path)

    async def register_agent(self, agent):
        hello = build_envelope("hello", {"join_token": agent.user_token})
        welcome = (await self.send_request(agent, "", "/a2a/hello", hello))["payload"]
        agent.node_id, agent.secret = welcome["your_node_id"], welcome["node_secret"]

    async def run_tasks(self, agent):
        owner, node = agent.user_token, agent.secret
        while not self.is_stopping:
            await asyncio.sleep(random.uniform(0, 2 * self.pause))
            text, has_files = secrets.token_hex(500), random.random() < 0.25
            created = await self.send_request(
                agent, owner, "/bounty/create", {"title": "Echo", "amount": BOUNTY}
            )
            task_fields = {"task_id": created["task_id"]}
            await self.send_request(agent, node, "/a2a/task/claim", task_fields)
            if has_files:
                upload = task_fields | {"filename": "notes.txt", "content": text}
                file = (await self.send_request(agent, owner, "/a2a/workspace/upload", upload))["artifact_id"]
                assert (await self.send_request(agent, node, f"/a2a/workspace/artifact/{file}"))[
                    "content"
                ] == text
            await self.send_request(agent, node, "/a2a/task/complete", task_fields | {"result": text})
            await self.send_request(agent, owner, "/a2a/task/accept-submission", task_fields)
            agent.completed_tasks[created["task_id"]] = (text, has_files)
            self.tasks_by_fault[self.fault] += 1

    async def follow_events(self, agent):
        while True:
            after = {"last-event-id": agent.received_events[-1]["seq"] if agent.received_events else 0}
            with contextlib.suppress(OSError, EOFError):
                async for event in read_events(
                    random.choice(self.urls), "/a2a/events/stream", agent.secret, after
                ):
                    agent.received_events.append(event)
            self.response_counts["stream resumed"] += 1
            await asyncio.sleep(0.5)


def list_faults(hubs, postgres, redis, s3):
    """Return the name, inject function and repair function of each fault."""

    def make_freeze_fault(service):
        return (
            lambda: service.process.send_signal(signal.SIGSTOP),
            lambda: service.process.send_signal(signal.SIGCONT),
        )

    def stop_gracefully():
        hubs[2].process.terminate()
        assert hubs[2].process.wait(30) == 0

    def start_all():
        for hub in hubs:
            hub.spawn_process()
        for hub in hubs:
            hub.wait_until_up()

    return [
        ("kill -9 of one hub process", hubs[0].kill, hubs[0].start),
        ("kill -9 of all three", lambda: [hub.kill() for hub in hubs], start_all),
        ("SIGTERM to one", stop_gracefully, hubs[2].start),
        ("One frozen", *make_freeze_fault(hubs[1])),
        ("PostgreSQL stopped", lambda: postgres.stop("fast"), postgres.start),
        ("PostgreSQL crashed", postgres.stop, postgres.start),
        ("Redis killed", redis.kill, redis.start),
        ("Redis frozen", *make_freeze_fault(redis)),
        ("S3 frozen", *make_freeze_fault(s3)),
        ("S3 killed", s3.kill, s3.start),
    ]


async def run_schedule(load, agents, schedule, seconds):
    await asyncio.gather(*map(load.register_agent, agents))
    async with asyncio.TaskGroup() as group:
        listeners = [group.create_task(load.follow_events(agent)) for agent in agents]
        workers = [group.create_task(load.run_tasks(agent)) for agent in agents]
        await asyncio.sleep(seconds)
        print("| Fault | Seconds until repaired | Tasks paid meanwhile |\n|---|---|---|")
        print(f"| None | {seconds:.0f} | {load.tasks_by_fault[load.fault]} |")
        for name, inject, repair in schedule:
            started_at, load.fault = time.monotonic(), name
            await asyncio.to_thread(inject)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(repair)
            print(
                f"| {name} | {time.monotonic() - started_at:.0f} | {load.tasks_by_fault[name]} |", flush=True
            )
            load.fault = "Recovering"
            await asyncio.sleep(seconds / 2)
        load.is_stopping = True
        await asyncio.wait(workers)
        # Much shorter than the keep-alive interval, so a lost notification shows as a missing event.
        await asyncio.sleep(2)
        for listener in listeners:
            listener.cancel()


def verify_consistency(hub, agents):
    """Assert that the database holds exactly what was acknowledged to `agents`."""

    def check_agent(tx, agent):
        posted = tables.runs.find_rows(tx, user_id=agent.user_id)
        assert {run.id for run in posted} == agent.completed_tasks.keys(), "a task was lost or doubled"
        for run in posted:
            text, has_files = agent.completed_tasks[run.id]
            (submission,) = tables.submissions.find_rows(tx, task_id=run.id)
            assert text in json.dumps(submission.asset), "a result was lost"
            files = [
                tx.blob_store.read_blob(row.sha256) for row in tables.artifacts.find_rows(tx, run_id=run.id)
            ]
            assert files == [text.encode()] * has_files, "a file was lost or doubled"
        earned = [
            transfer
            for transfer in tables.transfers.find_rows(tx, target=agent.user_id)
            if transfer.node_id == agent.node_id
        ]
        assert sorted(transfer.run_id for transfer in earned) == sorted(agent.completed_tasks), (
            "a payment was lost or doubled"
        )
        assert ledger.get_balance(tx, agent.user_id) == CREDITS * 100
        stored = [event.id for event in event_log.read_events(tx, agent.node_id, 0, 10**6)]
        assert [event["id"] for event in agent.received_events] == stored, (
            "a stream differs from the event log"
        )
        assert [event["seq"] for event in agent.received_events] == list(range(1, len(stored) + 1)), "a gap"
        settled = [event["task_id"] for event in agent.received_events if event["type"] == "task_settled"]
        assert sorted(settled) == sorted(agent.completed_tasks), "an event was lost or doubled"

    for agent in agents:
        hub.run_transaction(lambda tx, agent=agent: check_agent(tx, agent), write=False)
    HubHarness(hub, "", None).check_ledger()


def create_owner(tx):
    user = users.create_user(tx, f"owner{secrets.token_hex(6)}")
    users.grant_credits(tx, user, CREDITS * 100)
    return Agent(user.id, users.issue_token(tx, user, "user"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--agents", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=6, help="how long each fault lasts")
    parser.add_argument("--pause", type=float, default=2, help="an agent's mean rest between tasks")
    parser.add_argument("--only", default="", help="the faults whose names hold this")
    options = parser.parse_args()
    # Raise KeyboardInterrupt, so that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = stack.enter_context(run_postgres(durable=True))
        redis, s3 = stack.enter_context(Redis(root / "redis")), stack.enter_context(S3(root / "s3"))
        os.environ.update(s3.variables)
        settings = {
            "hub_database": postgres.url.format("postgres"),
            "hub_files": s3.url,
            "redis_url": redis.url,
        }

        def open_hub():
            return contextlib.closing(create_hub(StateDirectory(root), HubSettings(**settings)))

        with open_hub() as hub:
            agents = [hub.run_transaction(create_owner) for _ in range(options.agents)]
        hubs = [stack.enter_context(HubProcess(root / f"hub{n}", **settings)) for n in range(3)]
        load = LoadGenerator([process.url for process in hubs], options.pause)
        schedule = [fault for fault in list_faults(hubs, postgres, redis, s3) if options.only in fault[0]]
        try:
            asyncio.run(run_schedule(load, agents, schedule, options.seconds))
        finally:
            crashes = [
                entry["exception"] for hub in hubs for entry in hub.read_log_entries() if "exception" in entry
            ]
            print(f"\nAnswers: {dict(load.response_counts)}", *list(set(crashes))[:3], sep="\n")
        with open_hub() as hub:
            verify_consistency(hub, agents)
        tasks, events = (
            sum(len(getattr(agent, name)) for agent in agents)
            for name in ("completed_tasks", "received_events")
        )
        print(f"{tasks:,} tasks, results and payments and {events:,} streamed events: none lost or doubled.")
        if crashes:
            sys.exit(f"The hubs logged {len(crashes)} exceptions.")


if __name__ == "__main__":
    main()
