"""Covey and a real P2PA. P2PA_DIR is the directory that holds the package.json of an installed copy."""

import json

import pytest

from covey.operations import table
from covey.operations.deletion import DeleteTasks
from tests.interop.hyperswarm_setup import get_public_key, list_transports
from tests.interop.p2pa import P2PA_DIR, P2pa, supports_tasks
from tests.support.tool_client import ToolError
from tests.support.waiting import wait_until_async

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(not P2PA_DIR, reason="P2PA_DIR is not set"),
    pytest.mark.timeout(300),
]

EDGE_CASE_JSON = {"é😀": [1e21, 1.5e-7, 0.1, "\u2028", None], "10": 1, "9": {}}


@pytest.fixture
def p2pa(tmp_path, dht):
    return P2pa(tmp_path / "old", dht)


@pytest.fixture
def paired_machine(hyperswarm_machine, p2pa):
    p2pa.pair_with(machine := hyperswarm_machine("near"))
    return machine


async def wait_for_convergence(*agents, timeout_seconds=60):
    async def digests_match():
        names = ["stateHash", "claimsHash", *["tasksHash"] * supports_tasks()]
        healths = [await agent.sync_health() for agent in agents]
        return len({tuple(health.get(name) or "" for name in names) for health in healths}) == 1

    await wait_until_async(digests_match, timeout_seconds)


async def get_value(agent, key):
    return json.loads(await agent.call_for_data("pull_context", key=key))


async def wait_for_peers(machine, peer_count=1):
    await wait_until_async(lambda: len(list_transports(machine)) == peer_count, 60)


async def assert_never_disconnected(p2pa_agent, machine, p2pa):
    assert (await p2pa_agent.sync_health())["rejectedConnections"] == 0
    log = (machine.path / "node.log").read_text()
    assert log.partition("Connected to " + p2pa.id[:8])[2].count("Disconnected from " + p2pa.id[:8]) == 0, log


def write_values(machine, values):
    with machine.open_client() as client:
        client.call(table.OverrideContext(values=json.dumps(values)))


async def test_state_sets_leases_tasks_and_messages_sync_both_ways(p2pa, paired_machine):
    async with p2pa.connect_agent() as p2pa_agent:
        await p2pa_agent.push_context(key="before-old", value=EDGE_CASE_JSON)
        await p2pa_agent.set_add(key="files", value="old.py")
        await p2pa_agent.send_peer_message(message="queued while you were away")
        async with paired_machine.connect_agent("ada") as covey_agent:
            await covey_agent.push_context(key="before-new", value=EDGE_CASE_JSON)
            await wait_for_peers(paired_machine)
            await covey_agent.wait_for_event("message", text="queued while you were away")
            await wait_for_convergence(p2pa_agent, covey_agent)
            assert (
                await get_value(p2pa_agent, "before-new")
                == await get_value(covey_agent, "before-old")
                == EDGE_CASE_JSON
            )

            await covey_agent.set_add(key="files", value="new.py")
            await covey_agent.delete_context(key="before-old")
            await p2pa_agent.set_add(key="files", value="also.py")
            await p2pa_agent.delete_context(key="before-new")
            await wait_for_convergence(p2pa_agent, covey_agent)
            await p2pa_agent.set_remove(key="files", value="new.py")
            await covey_agent.set_remove(key="files", value="old.py")
            await wait_for_convergence(p2pa_agent, covey_agent)
            assert await covey_agent.get_document() == {"files": ["also.py"]}

            for holder, competitor, job in (
                (p2pa_agent, covey_agent, "theirs"),
                (covey_agent, p2pa_agent, "ours"),
            ):
                await holder.claim_task(task_id=job)
                await wait_for_convergence(p2pa_agent, covey_agent)
                with pytest.raises(ToolError, match=r"held|claimed"):
                    await competitor.claim_task(task_id=job)
                await holder.release_task(task_id=job)
                await wait_for_convergence(p2pa_agent, covey_agent)
                await competitor.claim_task(task_id=job)

            for requester, responder, responder_id, requester_key in (
                (p2pa_agent, covey_agent, get_public_key(paired_machine)[:16], p2pa.key),
                (covey_agent, p2pa_agent, p2pa.id, get_public_key(paired_machine)),
            ):
                corr = (await requester.ask_peer(node_id=responder_id, question="Café?"))["corr"]
                await responder.wait_for_event("message", corr=corr, text="Café?")
                await responder.reply_to_peer(to=requester_key, corr=corr, answer="Oui 😀")
                await requester.wait_for_event("message", corr=corr, text="Oui 😀")

            await covey_agent.create_task(title="From Covey", task_id="a")
            if supports_tasks():
                await p2pa_agent.wait_for_event("task", taskId="a")
                assert (await p2pa_agent.next_task())["taskId"] == "a"
                await p2pa_agent.complete_task(task_id="a", result={"lines": 3})
                await covey_agent.wait_for_event("task_done", taskId="a")
                assert (await covey_agent.get_task("a"))["result"] == {"lines": 3}
                await p2pa_agent.create_task(title="From P2PA", task_id="b", deps=["a"])
                assert (await covey_agent.next_task(wait_seconds=30))["taskId"] == "b"
                await covey_agent.complete_task(task_id="b", result="shipped")
                assert "shipped" in (await p2pa_agent.wait_for_event("task_done", taskId="b"))["text"]
            await covey_agent.announce_self(role="reviewer")
            await wait_for_convergence(p2pa_agent, covey_agent)
            assert "reviewer" in [agent["role"] for agent in (await p2pa_agent.list_agents())["agents"]]
            await wait_until_async(lambda: is_outbox_empty(covey_agent))
            await wait_until_async(p2pa.is_outbox_acknowledged)
            await assert_never_disconnected(p2pa_agent, paired_machine, p2pa)


async def is_outbox_empty(agent):
    return (await agent.sync_health())["outboxPending"] == 0


async def test_indirect_node_converges_live_and_after_snapshot_closes(p2pa, paired_machine, machine):
    indirect_machine = machine("far", topic=p2pa.topic)
    indirect_machine.pair_with(paired_machine)
    async with p2pa.connect_agent() as p2pa_agent, indirect_machine.connect_agent("bob") as bob:
        paired_machine.start_node()
        await wait_for_peers(paired_machine, 2)
        await p2pa_agent.push_context(key="from-old", value=1)
        await p2pa_agent.set_add(key="s", value="old")
        await bob.push_context(key="from-far", value=2)
        await bob.set_add(key="s", value="far")
        await bob.claim_task(task_id="job", ttl_seconds=600)
        await bob.create_task(title="From far")
        await wait_for_convergence(p2pa_agent, bob, timeout_seconds=20)
        assert await get_value(p2pa_agent, "from-far") == 2
        await assert_never_disconnected(p2pa_agent, paired_machine, p2pa)

        # Write more ops than one snapshot may hold, so that the rest wait for the next connection.
        last = table.PullContext(prefix="k2999")
        for round_number in range(4):
            write_values(indirect_machine, {f"k{number}": round_number for number in range(3000)})
            with paired_machine.open_client() as client:
                await wait_until_async(lambda: client.call(last).values == {"k2999": round_number})  # noqa: B023
        await wait_for_convergence(p2pa_agent, bob, timeout_seconds=180)
        assert await get_value(p2pa_agent, "k2999") == 3
        assert (await p2pa_agent.sync_health())["rejectedConnections"] == 0
        assert (paired_machine.path / "node.log").read_text().count("'resync'") == 1


@pytest.mark.parametrize("policy", ["allow-unsigned", "require-signatures"])
async def test_sets_over_entry_limit_sync_to_late_joiner_both_ways(p2pa, paired_machine, policy):
    p2pa.run_command("auth", policy)
    paired_machine.run_command("auth", policy)
    async with paired_machine.connect_agent() as covey_agent:
        for number in range(300):
            await covey_agent.set_add(key="ours", value=f"{number:0250}")
        await covey_agent.set_remove(key="ours", value=f"{0:0250}")
        await covey_agent.create_task(title="Tried once", task_id="t")
        await covey_agent.fail_task(task_id="t", reason="flaky")
    paired_machine.stop_node()
    async with p2pa.connect_agent() as p2pa_agent:
        for number in range(30):
            await p2pa_agent.set_add(key="theirs", value=f"{number:03000}")
        async with paired_machine.connect_agent() as covey_agent:
            await wait_for_peers(paired_machine)
            await wait_for_convergence(p2pa_agent, covey_agent)
            assert len(await get_value(p2pa_agent, "ours")) == 299
            with paired_machine.open_client() as client:
                assert len(client.call(table.PullContext(key="theirs")).values["theirs"]) == 30
            assert (await p2pa_agent.sync_health())["rejectedConnections"] == 0


async def test_write_burst_keeps_connection_and_reports_entries_over_p2pa_limit(p2pa, paired_machine):
    async with p2pa.connect_agent() as p2pa_agent, paired_machine.connect_agent() as covey_agent:
        await wait_for_peers(paired_machine)
        with paired_machine.open_client() as client:
            for number in range(5000):
                client.call(table.PushContext(key=f"k{number}", value=number))
        await wait_for_convergence(p2pa_agent, covey_agent, timeout_seconds=120)
        assert paired_machine.get_status().problems == ()
        write_values(paired_machine, {f"more{number}": number for number in range(7000)})
        assert "no room for 2,00" in paired_machine.get_status().problems[0]
        await covey_agent.send_peer_message(message="after the burst")
        await wait_until_async(lambda: is_outbox_empty(covey_agent), 120)
        await assert_never_disconnected(p2pa_agent, paired_machine, p2pa)
        paired_machine.stop_node()
        paired_machine.start_node()
        await wait_for_peers(paired_machine)
        await covey_agent.send_peer_message(message="after the snapshot")
        await wait_until_async(lambda: is_outbox_empty(covey_agent), 120)
        assert 2000 <= paired_machine.get_status().peers[0].left_out <= 2002
        assert (await p2pa_agent.sync_health())["rejectedConnections"] == 0


async def test_open_p2pa_and_covey_nodes_connect_by_topic(p2pa, hyperswarm_machine):
    p2pa.run_command("auth", "open")
    node = hyperswarm_machine("open", auth="open", topic=p2pa.topic)
    async with node.connect_agent() as covey_agent, p2pa.connect_agent() as p2pa_agent:
        await covey_agent.push_context(key="k", value=1)
        await wait_for_peers(node)
        await wait_for_convergence(p2pa_agent, covey_agent)
        assert await get_value(p2pa_agent, "k") == 1


async def test_imported_node_replaces_p2pa_node_for_its_peer(p2pa, hyperswarm_machine, tmp_path, dht):
    source, destination = P2pa(tmp_path / "mover", dht), hyperswarm_machine("successor")
    source.run_command("pair", p2pa.token, "--adopt-topic")
    p2pa.run_command("pair", source.create_invite())
    async with p2pa.connect_agent() as peer_agent, source.connect_agent() as source_agent:
        await source_agent.set_add(key="s", value=1)
        await peer_agent.set_add(key="s", value=2)
        await source_agent.claim_task(task_id="job")
        await peer_agent.send_peer_message(message="seen before the move")
        await source_agent.wait_for_event("message")
        await wait_for_convergence(peer_agent, source_agent)
        assert "running" in destination.run_expecting_error("import", source.state_directory)
    async with source.connect_agent() as source_agent:
        await source_agent.send_peer_message(message="queued before the move")
        await source_agent.push_context(key="k", value=EDGE_CASE_JSON)
    destination.run_command("import", source.state_directory)
    async with p2pa.connect_agent() as peer_agent, destination.connect_agent() as covey_agent:
        await peer_agent.wait_for_event("message", text="queued before the move")
        await wait_for_convergence(peer_agent, covey_agent)
        assert await get_value(peer_agent, "k") == EDGE_CASE_JSON
        assert sorted(await get_value(covey_agent, "s")) == [1, 2]
        assert await covey_agent.read_messages() == []


@pytest.mark.parametrize("is_p2pa_first", [True, False])
async def test_p2pa_converges_on_earliest_completion_and_on_deletion(p2pa, paired_machine, is_p2pa_first):
    if not supports_tasks():
        pytest.skip("P2PA 0.8 has no tasks")

    async def get_results(agent):
        return [task.get("result") for task in (await agent.list_tasks(status="all"))["tasks"]]

    async def complete_on_covey(result):
        async with paired_machine.connect_agent("ada") as agent:
            await agent.complete_task(task_id="t", result=result)
        paired_machine.stop_node()

    async with p2pa.connect_agent() as p2pa_agent, paired_machine.connect_agent("ada") as covey_agent:
        await wait_for_peers(paired_machine)
        await covey_agent.create_task(title="hunter2secret", task_id="t")
        await wait_for_convergence(p2pa_agent, covey_agent)
    if not is_p2pa_first:
        await complete_on_covey("earliest")
    paired_machine.stop_node()
    async with p2pa.connect_agent() as p2pa_agent:
        await p2pa_agent.complete_task(task_id="t", result="earliest" if is_p2pa_first else "latest")
    if is_p2pa_first:
        await complete_on_covey("latest")

    async with p2pa.connect_agent() as p2pa_agent, paired_machine.connect_agent("ada") as covey_agent:
        await wait_for_convergence(p2pa_agent, covey_agent)
        assert await get_results(p2pa_agent) == await get_results(covey_agent) == ["earliest"]
        assert [late["result"] for late in (await covey_agent.get_task("t"))["lateResults"]] == ["latest"]
        with paired_machine.open_client() as client:
            client.call(DeleteTasks(task_ids=["t"]))
        await wait_for_convergence(p2pa_agent, covey_agent)
        (task,) = (await p2pa_agent.list_tasks(status="all"))["tasks"]
        assert (task["title"], task["result"]) == ("(deleted)", None)
