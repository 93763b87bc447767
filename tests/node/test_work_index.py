"""The incremental index behind the listings, on virtual time."""

import contextlib
import random

import pytest

from covey.daemon.overview.attention import AttentionCollector
from covey.daemon.overview.names import Names
from covey.daemon.overview.report import read_evicted_tasks
from covey.daemon.overview.work_index import WorkIndex
from covey.node.limits import EVICT_AFTER
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio


def read_view(node, index, collector):
    node.tasks.queue.requeue_expired()
    index.apply_changes()
    return {group: list(keys) for group, keys in index.groups.items()}, collector.collect_items(
        Names(node), ()
    )


def create_view(node):
    index = WorkIndex(node)
    return index, AttentionCollector(node, index)


@pytest.mark.parametrize("seed", range(3))
async def test_updated_index_equals_a_new_one_after_any_change(cluster, seed):
    rng, members = random.Random(seed), await cluster.add_connected_members("a", "b")
    agents, node = [member.create_agent() for member in members], members[0].node
    view, task_ids, states = create_view(node), [f"t{number}" for number in range(25)], set()
    for _ in range(200):
        task_id, deps = rng.choice(task_ids), rng.sample(task_ids, rng.randrange(2))
        tool, arguments = rng.choice(
            [
                ("create_task", {"title": "T", "deps": deps}),
                ("create_task", {"title": "T", "replaces": rng.choice(task_ids)}),
                ("update_task", {"deps": deps}),
                ("update_task", {"paused": rng.random() < 0.3, "priority": rng.randrange(10)}),
                ("claim_task", {"ttl_seconds": 2}),
                ("complete_task", {}),
                ("fail_task", {"reason": "No", "retry_delay_seconds": 1, "requeue": rng.random() < 0.5}),
                ("fail_task", {"reason": "No", "outcome": "cancelled"}),
            ]
        )
        with contextlib.suppress(ToolError):
            await rng.choice(agents).call_tool(tool, task_id=task_id, **arguments)
        await cluster.advance_time(0.3)
        current = read_view(node, *view)
        assert current == read_view(node, *create_view(node))
        states |= {state for _, state in current[0]}
    assert states >= {"ready", "running", "waiting", "stuck", "failed", "done", "cancelled"}


async def test_evicted_failure_leaves_its_dependent_needing_a_user_and_stays_in_long_reports(cluster):
    member = cluster.add_member("a")
    agent, node = member.create_agent(), member.node
    await agent.create_task(task_id="base", title="Base")
    await agent.create_task(task_id="next", title="Next", deps=["base"])
    await agent.claim_task(task_id="base")
    await agent.fail_task(task_id="base", reason="No disk", requeue=False)
    view = create_view(node)
    assert [item.key for item in read_view(node, *view)[1]] == ["failure:base"]
    member.clock_offset_ms = 2 * EVICT_AFTER
    node.tasks.backlog.evict_old_tasks()
    assert [item.key for item in read_view(node, *view)[1]] == ["stuck:next"]
    assert [task.id for task in await read_evicted_tasks(node, 0)] == ["base"]
