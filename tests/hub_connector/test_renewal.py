"""An agent that is still working keeps its hub step. The node and the hub run in the test's process."""

import asyncio
import contextlib

import pytest

from covey.config.state_directory import StateDirectory
from covey.hub.db import tables
from covey.hub_connector import agent_session
from covey.hub_connector.connector import HubConnector
from covey.hub_connector.registration import join_hub
from tests.hub.harness import run_hub
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.anyio


@pytest.fixture
def hub_server(tmp_path):
    with run_hub(tmp_path, "") as server:
        yield server


@contextlib.asynccontextmanager
async def claim_task(member, hub_server, directory):
    """Attach a worker's seat on `member`, and yield its session once it has claimed the open task."""
    membership = await join_hub(hub_server.url, hub_server.create_user().token, "laptop")
    membership.work = True
    member.create_agent("builder", is_worker=True)
    connector = HubConnector(member.node, StateDirectory(directory), membership, lambda: None, lambda: None)
    try:
        session = connector.ensure_session("builder")
        session.has_requested_work, session.assignments.requester_directory = True, str(directory)
        await wait_until_async(session.assignments.take_ready_assignment)
        yield session
    finally:
        await connector.close()


async def advance_with_heartbeats(hub_server, session, minutes):
    """Advance the hub's clock by `minutes`, and wait for one of the session's heartbeats every 2 minutes."""

    def has_recent_heartbeat():
        (node,) = hub_server.find_rows(tables.nodes, id=record.assignment.node_id)
        return hub_server.hub.clock() - node.seen_at < 10_000

    (record,) = session.assignments.store.by_task_id.values()
    for _ in range(minutes // 2):
        await asyncio.to_thread(hub_server.advance_clock, 2)
        await wait_until_async(has_recent_heartbeat)


@pytest.mark.parametrize(
    ("policy", "bounty_fields", "expected_state"),
    [
        ({}, {}, "in_progress"),
        ({"subtaskTimeoutMs": 1_800_000}, {}, "expired"),
        ({}, {"ttlMs": 1_800_000}, "expired"),
    ],
)
async def test_working_agent_keeps_step_unless_owner_set_time_limit(
    cluster, hub_server, tmp_path, monkeypatch, policy, bounty_fields, expected_state
):
    monkeypatch.setattr(agent_session, "_HEARTBEAT_SECONDS", 0.02)
    owner = hub_server.create_user()
    owner.put("/task/swarm-policy", **policy)
    task_id = owner.create_bounty(**bounty_fields)
    async with claim_task(cluster.add_member("laptop"), hub_server, tmp_path) as session:
        await advance_with_heartbeats(hub_server, session, 36)

    assert [row.state for row in hub_server.find_rows(tables.assignments, task_id=task_id)] == [
        expected_state
    ]
