"""Outcomes that partitioned nodes give to one task: the earliest completion stands, and none is lost."""

import shutil

import pytest

from covey.protocol.delivery import GitState, MergeRecord
from covey.protocol.hlc import DAY_MS
from tests.support.p2pa_peer import ScriptedPeer

pytestmark = pytest.mark.anyio

FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40


@pytest.fixture
async def agents(cluster):
    """Two agents on partitioned nodes, which both have the tasks `t` and `dependent`."""
    a, b = await cluster.add_connected_members("a", "b")
    ada, bob = a.create_agent("ada"), b.create_agent("bob")
    await ada.create_task(title="Task", task_id="t")
    await ada.create_task(title="Dependent", task_id="dependent", deps=["t"])
    await cluster.advance_time()
    await cluster.disconnect(a, b)
    return ada, bob


async def complete_in_order(cluster, *completions):
    for agent, result, commit in completions:
        await agent.complete_task(task_id="t", result=result, git={"commit": commit})
        await cluster.advance_time(10)


async def read_notices(agent):
    return [(mail["taskId"], mail["text"]) for mail in await agent.read_messages()]


async def list_merge_candidates(agent):
    reply = await agent.member.operations.call_tool(
        agent.caller, "list_merge_candidates", {}, is_program=True
    )
    return reply.result.candidates


@pytest.mark.parametrize(
    "second_result", ["second", "first", "x" * 100_000], ids=["other", "equal", "chunked"]
)
async def test_earliest_completion_stands_and_later_one_is_kept(cluster, agents, second_result):
    ada, bob = agents
    await complete_in_order(cluster, (bob, "first", FIRST_COMMIT), (ada, second_result, SECOND_COMMIT))
    await cluster.connect(ada.member, bob.member)
    for agent in agents:
        await agent.member.restart()
        view = await agent.get_task("t")
        assert (view["result"], view["completedBy"], view["commit"]) == ("first", bob.address, FIRST_COMMIT)
        assert "lastError" not in view
        assert [(late["completedBy"], late["commit"]) for late in view["lateResults"]] == [
            (ada.address, SECOND_COMMIT)
        ]
        tasks = agent.member.node.tasks
        assert tasks.results.load_result(tasks.backlog.get_task("t").late_results[0].result) == second_result
        ((task_id, text),) = await read_notices(agent)
        assert (task_id, f"result of {bob.address} stands" in text) == ("t", True)


async def test_duplicate_of_evicted_task_is_reported(cluster, agents):
    ada, bob = agents
    await complete_in_order(cluster, (bob, "first", FIRST_COMMIT))
    ada.member.clock_offset_ms = bob.member.clock_offset_ms = 8 * DAY_MS
    await bob.member.restart()
    await complete_in_order(cluster, (ada, "second", SECOND_COMMIT))
    await cluster.connect(ada.member, bob.member)
    assert ((await bob.get_task("t"))["result"], len(await read_notices(bob))) == ("first", 1)


@pytest.mark.parametrize("action", ["claim_task", "complete_task"])
async def test_dependent_that_used_replaced_result_is_marked(cluster, agents, action):
    ada, bob = agents
    await complete_in_order(cluster, (ada, "first", FIRST_COMMIT), (bob, "second", SECOND_COMMIT))
    await bob.call_tool(action, task_id="dependent")
    await cluster.connect(ada.member, bob.member)
    for agent in agents:
        assert (await agent.get_task("dependent"))["staleDeps"] == ["t"]
        assert 'a result of "t"' in dict(await read_notices(agent))["dependent"]


async def test_dependent_that_used_standing_result_is_not_marked(cluster, agents):
    ada, bob = agents
    await complete_in_order(cluster, (ada, "first", FIRST_COMMIT), (bob, "second", SECOND_COMMIT))
    await ada.complete_task(task_id="dependent")
    await cluster.connect(ada.member, bob.member)
    assert "staleDeps" not in await bob.get_task("dependent")


@pytest.mark.parametrize("second_seat", ["bob", "eve"])
async def test_commit_belongs_to_standing_completion_when_one_node_completes_twice(
    cluster, agents, second_seat, tmp_path
):
    ada, bob = agents
    await bob.member.stop()
    shutil.copy(bob.member.database, tmp_path / "backup")
    bob.member.start()
    await cluster.connect(ada.member, bob.member)
    await complete_in_order(cluster, (bob, "first", FIRST_COMMIT))
    await bob.member.stop()
    shutil.copy(tmp_path / "backup", bob.member.database)
    bob.member.start()
    await complete_in_order(cluster, (bob.member.create_agent(second_seat), "second", SECOND_COMMIT))
    await cluster.connect(ada.member, bob.member)
    for agent in agents:
        task = agent.member.node.tasks.backlog.get_task("t")
        assert (task.result, task.git.commit) == ("first", FIRST_COMMIT)
        assert [(late.result, late.git.commit) for late in task.late_results] == [("second", SECOND_COMMIT)]


async def test_every_late_result_of_one_seat_is_kept(agents):
    ada, _ = agents
    for result in ("standing", "late 1", "late 2", "late 1"):
        await ada.complete_task(task_id="t", result=result)
    assert sorted(late["result"] for late in (await ada.get_task("t"))["lateResults"]) == ["late 1", "late 2"]


async def test_v4_join_shows_standing_result_while_its_author_is_offline(cluster, agents):
    ada, bob = agents
    await complete_in_order(cluster, (bob, "first", FIRST_COMMIT), (ada, "second", SECOND_COMMIT))
    await cluster.connect(bob.member, relay := cluster.add_member("relay"))
    await bob.member.stop()
    await cluster.connect(ada.member, relay)
    await cluster.advance_time(2)
    last_seq = relay.node.state.replica.last_seq
    await cluster.advance_time(10)
    assert relay.node.state.replica.last_seq == last_seq
    peer = await ScriptedPeer(relay).connect()
    (entry,) = [op["entry"] for op in peer.get_received_ops("snapshot") if op["key"] == "@task/t"]
    assert (entry["result"], "sig" in entry) == ("first", True)


async def test_standing_commit_needs_approval_after_duplicate_was_merged(cluster, agents):
    ada, bob = agents
    await complete_in_order(cluster, (bob, "first", FIRST_COMMIT), (ada, "second", SECOND_COMMIT))
    tasks = ada.member.node.tasks
    record = MergeRecord("merged", SECOND_COMMIT)
    tasks.delivery.record_merge(ada.caller.actor, tasks.backlog.get_task("t"), record, ())
    await cluster.connect(ada.member, bob.member)
    (candidate,) = await list_merge_candidates(bob)
    assert (candidate.git, candidate.was_duplicate_merged) == (GitState(FIRST_COMMIT), True)
    assert (await bob.get_task("t"))["merge"] == "needs_approval"


@pytest.mark.parametrize("is_cancelled_first", [True, False])
async def test_completion_of_cancelled_task_is_reported_and_needs_approval(
    cluster, agents, is_cancelled_first
):
    ada, bob = agents
    # With an attempt counted, the completion's entry contains the cancellation's.
    await bob.fail_task(task_id="t", reason="flaky")
    if is_cancelled_first:
        await ada.fail_task(task_id="t", reason="obsolete", outcome="cancelled")
        await cluster.advance_time()
    await complete_in_order(cluster, (bob, "result", FIRST_COMMIT))
    await ada.fail_task(task_id="t", reason="obsolete", outcome="cancelled")
    await cluster.connect(ada.member, bob.member)
    for agent in agents:
        view = await agent.get_task("t")
        assert (view["result"], view["cancelledBy"], view["merge"]) == (
            "result",
            ada.address,
            "needs_approval",
        )
        assert [candidate.was_cancelled for candidate in await list_merge_candidates(agent)] == [True]
        ((_, text),) = await read_notices(agent)
        assert f"{ada.address} cancelled this task, but {bob.address} completed it" in text

    tasks = ada.member.node.tasks
    record = MergeRecord("merged", FIRST_COMMIT)
    task = tasks.delivery.record_merge(ada.caller.actor, tasks.backlog.get_task("t"), record, ())
    assert task.merge_state == "merged"


async def test_task_with_later_failure_is_evicted_alike_in_memory_and_at_restart(cluster, agents):
    ada, bob = agents
    await complete_in_order(cluster, (ada, "first", FIRST_COMMIT))
    ada.member.clock_offset_ms = bob.member.clock_offset_ms = 8 * DAY_MS
    await bob.fail_task(task_id="t", reason="late")
    replica, backlog = ada.member.node.state.replica, ada.member.node.tasks.backlog
    for op in bob.member.node.state.replica.get_cell("@task/t").ops:
        replica.merge_op(op)
    backlog.evict_old_tasks()
    expected_ids = list(backlog.recent)
    backlog.load()
    assert list(backlog.recent) == expected_ids
