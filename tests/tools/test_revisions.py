"""A result records the revision of the task that its author had read."""

import pytest

pytestmark = pytest.mark.anyio


async def get_revisions(agent, task_id):
    (task,) = (await agent.list_tasks(task_id=task_id))["tasks"]
    return task.get("revision"), task.get("answeredRevision")


async def test_result_answers_the_revision_that_its_holder_last_read(cluster, team):
    ada, bob = team
    for task_id in ("unread", "read"):
        await ada.create_task(title="Old", task_id=task_id)
        await ada.next_task()
        await cluster.advance_time()
        await bob.update_task(task_id=task_id, title="New")
        await bob.update_task(task_id=task_id, title="New", priority=1)
    await cluster.advance_time()
    await ada.list_tasks(task_id="read")

    assert "answers revision 1, but it was edited to 2" in await ada.complete_task(task_id="unread")
    assert "revision" not in await ada.complete_task(task_id="read")
    await cluster.advance_time()
    assert [await get_revisions(bob, task_id) for task_id in ("unread", "read")] == [(2, 1), (2, 2)]


async def test_edit_on_a_disconnected_node_is_later_than_the_result(cluster):
    first, second = await cluster.add_connected_members("one", "other")
    ada, bob = first.create_agent("ada"), second.create_agent("bob")
    await ada.create_task(title="Old", task_id="t")
    await ada.next_task()
    await cluster.advance_time()
    await cluster.disconnect(first, second)
    await bob.update_task(task_id="t", detail="Bob's")
    await ada.update_task(task_id="t", title="Ada's")
    await ada.complete_task(task_id="t")
    await cluster.connect(first, second)
    await cluster.advance_time()

    assert await get_revisions(ada, "t") == await get_revisions(bob, "t") == (3, 2)
