import pytest

from tests.support.p2pa_peer import ScriptedPeer

pytestmark = pytest.mark.anyio


async def test_presence_tracks_seat_and_unchanged_record_emits_no_event(cluster):
    first, second = await cluster.add_connected_members("one", "other")
    ada, bob = first.create_agent("ada"), second.create_agent("bob")
    for _ in range(2):
        await bob.announce_self(role="tester", capabilities=["pytest"], model="m1")
    await cluster.advance_time(3600)
    (listed,) = (await ada.list_agents(idle_only=True))["agents"]
    assert (listed["address"], listed["role"], listed["model"], listed["live"]) == (
        bob.address,
        "tester",
        "m1",
        True,
    )
    bob.detach_seat()
    await cluster.advance_time()
    assert "No agents" in await ada.list_agents(idle_only=True)
    events = (await ada.recent_peer_events())["events"]
    assert [(event["holder"], event["status"]) for event in events] == [
        (second.id, "idle"),
        (second.id, "offline"),
    ]


async def test_future_presence_record_goes_stale_and_malformed_one_is_unlisted(cluster):
    member = cluster.add_member("solo")
    ada = member.create_agent("ada")
    future_peer, malformed_peer = (
        await ScriptedPeer(member, "early").connect(),
        await ScriptedPeer(member, "broken").connect(),
    )
    presence_record = {"role": "oracle", "status": "idle", "at": "2099-01-01T00:00:00.000Z"}
    await future_peer.send_frame(
        type="update",
        ops=[future_peer.make_signed_op(f"@agent/{future_peer.id}", value=presence_record, at=80_000_000)],
    )
    await malformed_peer.send_frame(
        type="update", ops=[malformed_peer.make_signed_op(f"@agent/{malformed_peer.id}", value={"role": 7})]
    )

    async def get_liveness():
        return {agent["nodeId"]: agent["live"] for agent in (await ada.list_agents())["agents"]}

    assert await get_liveness() == {member.id: True, future_peer.id: True}
    await cluster.advance_time(301)
    assert await get_liveness() == {member.id: True, future_peer.id: False}


async def test_synchronized_nodes_report_equal_hashes(cluster):
    first, second = await cluster.add_connected_members("one", "other")
    ada, bob = first.create_agent("ada"), second.create_agent("bob")
    await cluster.advance_time()
    initial_health = await ada.sync_health()
    await ada.set_add(key="s", value=1)
    await ada.create_task(title="T")
    await bob.next_task(wait_seconds=1)
    ada_health, bob_health = await ada.sync_health(), await bob.sync_health()
    for name in ("stateHash", "claimsHash", "tasksHash"):
        assert initial_health[name] != ada_health[name] == bob_health[name]
    assert (
        ada_health["claimsHeldHere"],
        ada_health["claimsHeldByPeers"],
        ada_health["keys"],
        ada_health["agentsLive"],
    ) == (
        0,
        1,
        1,
        2,
    )
    assert ada_health["protocol"] == {
        "speaks": 4,
        "oldestSupported": 3,
        "peers": [{"nodeId": second.id, "version": 4}],
    }


async def test_briefing_includes_tasks_questions_failures_and_steering(cluster):
    first, second = await cluster.add_connected_members("one", "other")
    ada, bob = first.create_agent("ada"), second.create_agent("bob")
    for task_id, deps in {
        "mine": [],
        "seen": [],
        "overnight": [],
        "doomed": [],
        "stranded": ["doomed"],
    }.items():
        await ada.create_task(title=task_id, task_id=task_id, deps=deps)
    await ada.update_task(task_id="mine", assignee="ada", progress="half way")
    await ada.complete_task(task_id="seen")
    await ada.announce_self(role="dev")
    ada.detach_seat()
    await cluster.advance_time()
    await first.stop()
    await bob.complete_task(task_id="overnight")
    await bob.fail_task(task_id="doomed", reason="no disk", requeue=False)
    corr = (await bob.ask_peer(node_id="ada", question="Which database?"))["corr"]
    second.node.state.replica.put_record("steering", {"text": "Tests first"}, "human")

    first.start()
    await cluster.connect(first, second)
    briefing = await first.create_agent("ada").announce_self(role="dev")
    for expected_text in (
        ada.address,
        "half way",
        corr,
        "Which database?",
        "overnight: done by bob",
        "no disk",
        "Tests first",
    ):
        assert expected_text in briefing
    assert "stranded: waits on doomed, which is failed" in briefing
    assert "seen" not in briefing


async def test_briefing_stays_under_2_kb_and_counts_omitted_items(cluster):
    member = cluster.add_member("solo")
    ada, bob = member.create_agent("a" * 48), member.create_agent("b" * 48)
    member.node.state.replica.put_record("steering", "é" * 5000, "human")
    for number in range(30):
        await bob.create_task(
            title="長" * 200, task_id=f"{number:x<128}"[:125] + f"{number:03}", assignee=ada.address
        )
        await bob.create_task(title="Stuck", deps=["ghost"])
        await bob.create_task(title="Done", task_id=f"done{number}")
        await bob.complete_task(task_id=f"done{number}")
        await bob.ask_peer(node_id=ada.address, question="😀" * 500)
    briefing = await ada.announce_self(role="dev")
    assert len(briefing.encode()) < 2000
    assert briefing.count(" more: ") == 4
    assert briefing.count("corr=") >= 1
