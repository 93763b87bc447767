"""Whose instructions and decisions a worker's node accepts. The nodes are a chain: home - peer - unpaired."""

import pytest

from covey.gdocs.steering import DEBOUNCE_SECONDS, set_steering
from covey.operations.supervision import compute_update_id

pytestmark = pytest.mark.anyio


async def call_operation(agent, name, **arguments):
    reply = await agent.member.operations.call_tool(agent.caller, name, arguments, is_program=True)
    return reply.result


@pytest.fixture
async def chain(cluster):
    home, peer = await cluster.add_connected_members("home", "peer")
    unpaired = cluster.add_member("unpaired")
    await cluster.connect(peer, unpaired)
    worker = home.create_agent("worker", is_worker=True)
    await worker.announce_self(role="worker")
    await worker.create_task(title="Title", task_id="t")
    await worker.next_task()
    return worker, *(member.create_agent("human", is_user=True) for member in (peer, unpaired))


async def test_only_a_paired_node_decides_a_request(cluster, chain):
    worker, peer, unpaired = chain

    async def get_permission_choice():
        await cluster.advance_time()
        state = await call_operation(worker, "request_permission", task_id="t", digest="1", description="run")
        await cluster.advance_time()
        return state.choice

    assert await get_permission_choice() is None
    assert (await call_operation(unpaired, "decide_permission", task_id="t", choice="allow")).choice
    assert await get_permission_choice() is None
    await call_operation(peer, "decide_permission", task_id="t", choice="deny")
    assert await get_permission_choice() == "deny"


async def test_only_a_paired_node_instructs_and_its_reply_says_when(cluster, chain):
    worker, peer, unpaired = chain
    await call_operation(worker, "request_permission", task_id="t", digest="1", description="run")

    async def list_updates():
        await cluster.advance_time()
        arguments = {"known_ids": [compute_update_id("edit", "Title", "")], "reads_mail": True}
        result = await call_operation(
            worker, "sync_instructions", task_id="t", timing="next_turn", **arguments
        )
        await cluster.advance_time()
        return [(update.kind, update.instruction and update.instruction.text) for update in result.updates]

    assert await list_updates() == []
    assert "gets it" not in await unpaired.update_task(task_id="t", title="From the unpaired node")
    await call_operation(unpaired, "answer_task", task_id="t", answer="From the unpaired node")
    assert "in its next turn" in await peer.send_peer_message(message="First", node_id=worker.address)
    assert await list_updates() == [("instruction", "First")]

    await cluster.disconnect(worker.member, peer.member)
    assert "once its node is connected" in await peer.send_peer_message(message="Second")
    await cluster.connect(worker.member, peer.member)
    assert await list_updates() == [("instruction", "First"), ("instruction", "Second")]


async def test_own_edit_needs_no_turn_and_a_document_is_sent_once_its_typing_ends(cluster, chain):
    worker = chain[0]

    async def list_updates():
        result = await call_operation(
            worker, "sync_instructions", task_id="t", timing="during_turn", known_ids=[]
        )
        return [(update.kind, update.needs_turn) for update in result.updates]

    await worker.update_task(task_id="t", detail="My own notes")
    set_steering(worker.member.node, "Tests fi", "document")
    assert await list_updates() == [("edit", False)]
    await cluster.advance_time(DEBOUNCE_SECONDS + 1)
    assert await list_updates() == [("steering", True), ("edit", False)]
