"""Tasks whose detail or dependencies exceed the limits of a v4 entry."""

import pytest

from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio

LONG_DETAIL = "".join(f'Step {number}: 🐦 "é"\x01\n' for number in range(5000))


@pytest.mark.parametrize("detail", ["x" * 4000, "x" * 4001, "\x01" * 100_000, LONG_DETAIL], ids=len)
async def test_long_detail_reaches_peer_whole_and_survives_restart(cluster, detail):
    first, second = await cluster.add_connected_members("first", "second")
    await first.create_agent("ada").create_task(title="Long", task_id="long", detail=detail)
    await cluster.advance_time()
    await second.restart()
    assert (await second.create_agent("bob").next_task())["detail"] == detail


async def test_v4_entry_holds_start_of_detail_and_says_that_it_continues(cluster):
    member = cluster.add_member("solo")
    await member.create_agent("ada").create_task(title="Long", task_id="long", detail=LONG_DETAIL)
    head, marker = member.node.tasks.backlog.require_task("long").entry.detail.split("… [")
    assert LONG_DETAIL.startswith(head)
    assert marker.startswith("continued in the Covey records")


async def test_concurrent_edits_never_mix_two_details(cluster):
    members = await cluster.add_connected_members("first", "second")
    ada, bob = (member.create_agent() for member in members)
    await ada.create_task(title="Long", task_id="long", detail=LONG_DETAIL)
    await cluster.advance_time()
    await cluster.disconnect(*members)
    await ada.update_task(task_id="long", detail="a" * 50_000)
    await cluster.advance_time()
    await bob.update_task(task_id="long", detail="b" * 9_000)
    await cluster.connect(*members)
    assert {(await agent.get_task("long"))["detail"] for agent in (ada, bob)} == {"b" * 9_000}
    await ada.update_task(task_id="long", detail="Short")
    assert (await ada.get_task("long"))["detail"] == "Short"


async def test_id_collision_keeps_both_long_details(cluster):
    members = [cluster.add_member(name) for name in ("first", "second")]
    ada, bob = (member.create_agent() for member in members)
    await ada.create_task(title="Long", task_id="long", detail=LONG_DETAIL + "a")
    await bob.create_task(title="Long", task_id="long", detail=LONG_DETAIL + "b")
    await cluster.connect(*members)
    await cluster.advance_time()
    details = {task.detail for task in members[0].node.tasks.backlog.iter_open_tasks()}
    assert details == {LONG_DETAIL + "a", LONG_DETAIL + "b"}


async def test_task_waits_for_more_dependencies_than_v4_entry_holds(cluster):
    ada = cluster.add_member("solo").create_agent("ada")
    deps = [f"part-{number:02}" for number in range(40)]
    for task_id in deps:
        await ada.create_task(title="Part", task_id=task_id)
    await ada.create_task(title="Whole", task_id="whole", deps=deps)
    for task_id in deps[:-1]:
        await ada.complete_task(task_id=task_id)
    assert (await ada.get_task("whole"))["blockedBy"] == ["part-39"]
    with pytest.raises(ToolError, match="the limit is 400"):
        await ada.update_task(task_id="whole", deps=[f"d{number}" for number in range(401)])
