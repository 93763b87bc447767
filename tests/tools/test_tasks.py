import asyncio
import json
import re

import pytest

from covey.node.tasks import planner
from tests.support.p2pa_peer import ScriptedPeer
from tests.support.repositories import commit_files, create_repository, run_git
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio

DAY_MS = 86_400_000


@pytest.fixture
async def ada(cluster):
    return cluster.add_member("solo").create_agent("ada")


async def create_tasks(agent, **deps_by_id):
    for task_id, deps in deps_by_id.items():
        await agent.create_task(title=task_id.title(), task_id=task_id, deps=deps.split())
    await asyncio.sleep(0.1)


async def drain_backlog(agent):
    order = []
    while isinstance(task := await agent.next_task(), dict):
        order.append(task["taskId"])
        await agent.complete_task(task_id=task["taskId"])
    return order


async def test_tasks_are_leased_by_priority_then_age_after_dependencies(ada):
    await create_tasks(ada, z="", y="", late="z")
    await ada.create_task(title="Urgent", task_id="urgent", priority=9, deps=["y"])
    assert await drain_backlog(ada) == ["z", "y", "urgent", "late"]


async def test_generated_id_derives_from_title_and_explicit_id_must_be_unique(ada):
    assert re.match(
        r'Created task "fix-the-login-[0-9a-f]{6}"', await ada.create_task(title="Fix the login!")
    )
    await create_tasks(ada, taken="")
    with pytest.raises(ToolError, match="already exists"):
        await ada.create_task(title="Again", task_id="taken")


@pytest.mark.parametrize(
    ("invalid_arguments", "expected_error"),
    [
        ({"title": "😀" * 101}, "202 characters"),
        ({"detail": "x" * 100_001}, "detail"),
        ({"task_id": "a b"}, "cannot be a task id"),
        ({"deps": ["a/b"]}, "cannot be a task id"),
        ({"needs": list("abcdefghi")}, "the limit is 8"),
        ({"assignee": "nobody"}, "No agent or node"),
        ({"files": ["../secret"]}, "outside"),
        ({"replaces": "ghost"}, "No task"),
    ],
    ids=lambda given: str(given)[:20],
)
async def test_rejected_task_writes_nothing(ada, invalid_arguments, expected_error):
    await ada.outbox_status()
    initial_op_seq = ada.member.node.state.replica.last_seq
    with pytest.raises(ToolError, match=expected_error):
        await ada.create_task(**{"title": "T", "files": ["a.py"]} | invalid_arguments)
    assert ada.member.node.state.replica.last_seq == initial_op_seq


async def test_open_task_limit_is_enforced(ada, monkeypatch):
    monkeypatch.setattr(planner, "MAX_OPEN_TASKS", 1)
    await create_tasks(ada, first="")
    with pytest.raises(ToolError, match="which is the limit"):
        await create_tasks(ada, second="")


async def test_no_work_reply_lists_reasons(team):
    ada, bob = team
    await create_tasks(ada, held="", waits="held", resting="")
    await ada.create_task(title="Rust", needs=["rust"], task_id="rust")
    await ada.create_task(title="Hers", assignee="ada")
    await ada.update_task(task_id="resting", paused=True)
    await ada.claim_task(task_id="held")
    reply = await bob.next_task()
    for expected_text in (
        "5 open",
        "1 blocked",
        "1 leased",
        "1 paused",
        "1 needing",
        "1 assigned",
        ada.address,
        '"rust"',
    ):
        assert expected_text in reply
    await bob.announce_self(role="dev", capabilities=["rust", "go"])
    assert "No work" in await bob.next_task(capability="go")
    assert (await bob.next_task(capability="rust"))["taskId"] == "rust"


async def test_third_failure_fails_task_and_lists_blocked_dependents(ada):
    await create_tasks(ada, flaky="", next="flaky", last="next")
    for attempt in (1, 2):
        await ada.next_task()
        assert f"after {attempt} of 3" in await ada.fail_task(task_id="flaky", reason="timeout")
    assert (await ada.next_task())["lastError"] == "timeout"
    assert "is failed (3 attempts). That strands next, last" in await ada.fail_task(
        task_id="flaky", reason="no"
    )
    assert "already failed" in await ada.complete_task(task_id="flaky")


async def test_next_task_returns_when_task_is_created(team):
    ada, bob = team
    waiting = asyncio.create_task(bob.next_task(wait_seconds=45))
    await asyncio.sleep(10)
    await create_tasks(ada, fresh="")
    assert waiting.done()
    assert waiting.result()["taskId"] == "fresh"


async def test_cancelled_next_task_releases_lease(cluster, team):
    ada, bob = team
    await create_tasks(ada, work="")
    cluster.streams[ada.member, bob.member].writable.clear()
    call = asyncio.create_task(bob.next_task())
    await asyncio.sleep(0.1)
    call.cancel()
    cluster.streams[ada.member, bob.member].writable.set()
    await cluster.advance_time()
    assert (await ada.next_task())["taskId"] == "work"


async def test_leases_in_their_grace_period_do_not_hide_other_work(team):
    ada, bob = team
    for number in range(6):
        await ada.create_task(title="Top", task_id=f"top{number}", priority=9)
        await ada.next_task(ttl_seconds=1)
    await create_tasks(ada, humble="")
    await asyncio.sleep(5)
    assert (await bob.next_task())["taskId"] == "humble"


async def test_task_completed_during_claim_is_not_assigned(cluster, team):
    ada, bob = team
    await create_tasks(ada, work="")
    (stream := cluster.streams[ada.member, bob.member]).writable.clear()
    await ada.complete_task(task_id="work")
    asyncio.get_running_loop().call_later(0.1, stream.writable.set)
    assert "No work" in await bob.next_task()


async def test_result_survives_later_remote_failure_including_for_p2pa(cluster, team):
    ada, bob = team
    await create_tasks(ada, work="")
    p2pa_peer = await ScriptedPeer(ada.member).connect()
    await cluster.disconnect(ada.member, bob.member)
    await ada.complete_task(task_id="work", result=42)
    await asyncio.sleep(1)
    await bob.fail_task(task_id="work", reason="gave up")
    await cluster.connect(ada.member, bob.member)
    for agent in team:
        record = await agent.get_task("work")
        assert (record["status"], record["result"], record["completedBy"]) == ("done", 42, ada.address)
    rewritten = p2pa_peer.get_received_ops("update")[-1]["entry"]
    assert (rewritten["attempts"], rewritten["result"]) == (1, 42)


async def test_old_tasks_are_unlisted_but_satisfy_dependencies_and_keep_generation(ada):
    member = ada.member
    await create_tasks(ada, old="")
    await ada.next_task()
    await ada.complete_task(task_id="old", result="kept")
    await ada.create_task(title="Later", task_id="later", deps=["old"])
    member.clock_offset_ms = 8 * DAY_MS
    await member.restart()
    ada = member.create_agent("ada")
    assert (await ada.list_tasks(status="all"))["counts"]["done"] == 0
    assert (await ada.next_task())["dependencies"][0]["result"] == "kept"
    assert "generation 1" in await ada.claim_task(task_id="old")


async def test_update_replicates_and_notifies_holder_once(cluster, team):
    ada, bob = team
    await create_tasks(ada, work="")
    await bob.next_task()
    assert "other/bob" in await ada.update_task(task_id="work", title="New", detail="More", priority=8)
    await cluster.advance_time()
    (notice,) = await bob.read_messages()
    assert "title, detail, priority changed" in notice["text"]
    record = await bob.get_task("work")
    assert (record["title"], record["detail"], record["priority"], record["heldByYou"]) == (
        "New",
        "More",
        8,
        True,
    )


async def test_concurrent_update_and_completion_both_apply(cluster, team):
    ada, bob = team
    await create_tasks(ada, work="")
    await asyncio.gather(
        bob.complete_task(task_id="work", result=1), ada.update_task(task_id="work", detail="Edit")
    )
    await cluster.advance_time()
    for agent in team:
        record = await agent.get_task("work")
        assert (record["status"], record["result"], record["detail"]) == ("done", 1, "Edit")


async def test_reassigning_leased_task_releases_it_and_keeps_progress(cluster, team):
    ada, bob = team
    await ada.create_task(title="Work", task_id="work", assignee="bob")
    assert "assigned to others" in await ada.next_task()
    await cluster.advance_time()
    assert "Assigned to you" in (await bob.read_messages())[0]["text"]
    await bob.next_task()
    await bob.update_task(task_id="work", progress="parser done")
    await ada.update_task(task_id="work", assignee="ada")
    assignment = await ada.next_task(wait_seconds=5)
    assert (assignment["progress"], assignment["progressBy"]) == ("parser done", bob.address)
    assert "has moved" in (await bob.read_messages())[0]["text"]


async def test_only_creator_or_human_can_cancel_leased_task(cluster, team):
    ada, bob = team
    await create_tasks(ada, first="", second="", after="first")
    await bob.next_task()
    await bob.next_task()
    with pytest.raises(ToolError, match="its creator"):
        await ada.member.create_agent("cy").fail_task(task_id="first", reason="no", outcome="cancelled")
    assert "strands after" in await ada.fail_task(task_id="first", reason="dropped", outcome="cancelled")
    human_agent = ada.member.create_agent("human", attached=False, is_user=True)
    await human_agent.fail_task(task_id="second", reason="dropped", outcome="cancelled")
    await cluster.advance_time()
    assert [notice["text"] for notice in await bob.read_messages()] == [
        "The task you hold is now cancelled (dropped). Stop working on it."
    ] * 2
    assert "No leases" in await ada.list_claims()


async def test_mistyped_dependency_is_reported_and_can_be_corrected(ada):
    await create_tasks(ada, parser="")
    reply = await ada.create_task(title="Use it", task_id="use", deps=["parsre"])
    assert 'no task "parsre" exists (did you mean "parser"?)' in reply
    with pytest.raises(ToolError, match="still waits for parsre"):
        await ada.complete_task(task_id="use")
    await ada.update_task(task_id="use", deps=["parser"])
    assert await drain_backlog(ada) == ["parser", "use"]


async def test_dependency_cycles_are_rejected(ada):
    await create_tasks(ada, a="ghost", b="a", c="b")
    with pytest.raises(ToolError, match="a -> c -> b -> a"):
        await ada.update_task(task_id="a", deps=["c"])
    for cyclic in (
        {"task_id": "ghost", "deps": ["c"]},
        {"task_id": "d", "deps": ["d"]},
        {"replaces": "a", "deps": ["c"]},
    ):
        with pytest.raises(ToolError, match="cycle"):
            await ada.create_task(title="T", **cyclic)


async def test_concurrently_created_cycle_is_reported_as_stuck(cluster, team):
    ada, bob = team
    await create_tasks(ada, a="", b="")
    await asyncio.gather(ada.update_task(task_id="a", deps=["b"]), bob.update_task(task_id="b", deps=["a"]))
    await cluster.advance_time()
    assert "a: its deps make a cycle" in await ada.announce_self(role="dev")


async def test_dependents_wait_for_every_part_of_a_split_task(ada):
    await create_tasks(ada, base="", big="base", after="big")
    for part in ("part1", "part2"):
        assert "after will wait" in await ada.create_task(title=part, task_id=part, replaces="big")
    assert (await ada.get_task("after"))["blockedBy"] == ["part1", "part2"]
    assert await drain_backlog(ada) == ["base", "part1", "part2", "after"]


async def test_replacement_task_includes_previous_result_and_feedback(ada):
    await create_tasks(ada, draft="", publish="draft")
    await ada.complete_task(task_id="draft", result="first try")
    await ada.create_task(title="Redo", task_id="redo", replaces="draft", detail="Too long")
    redo = await ada.next_task()
    assert (redo["taskId"], redo["detail"], redo["replaces"]["result"]) == ("redo", "Too long", "first try")
    await ada.complete_task(task_id="redo", result="second try")
    assert [dep["result"] for dep in (await ada.next_task())["dependencies"]] == ["second try"]


async def read_result(agent, task_id):
    pages, cursor = [], "result:0"
    while cursor:
        text = await agent.call_tool("list_tasks", task_id=task_id, cursor=cursor)
        assert len(text.encode()) < 8000
        notice, _, page = text.partition("\n\n")
        pages.append(page)
        cursor = (cursor_match := re.search(r'cursor="(.+?)"', notice)) and cursor_match[1]
    return "".join(pages)


async def test_8_mib_result_replicates_intact(cluster, team):
    ada, bob = team
    result = cluster.rng.randbytes(4 * 2**20).hex()
    await create_tasks(ada, big="", after="big")
    with pytest.raises(ToolError, match="8 MiB"):
        await ada.complete_task(task_id="big", result=result + "!")
    await ada.complete_task(task_id="big", result=result)
    assignment = await bob.next_task(wait_seconds=30)
    assert len(json.dumps(assignment)) < 8000
    assert "cursor='result:0'" in assignment["dependencies"][0]["more"]
    assert await read_result(bob, "big") == result


@pytest.mark.parametrize(
    "result", [{"rows": ["é😀"] * 9000}, "x" * 9000, {"covey:chunked": "0" * 64}], ids=len
)
async def test_large_results_of_any_type_round_trip(ada, result):
    await create_tasks(ada, work="")
    await ada.complete_task(task_id="work", result=result)
    text = await read_result(ada, "work")
    assert (text if isinstance(result, str) else json.loads(text)) == result


async def test_assignment_reports_commit_missing_from_checkout(cluster, tmp_path):
    main = create_repository(tmp_path / "main")
    run_git(main, "worktree", "add", "-b", "feature", tmp_path / "feature")
    member = cluster.add_member("solo")
    ada, bob = member.create_agent("ada", tmp_path / "feature"), member.create_agent("bob", main)
    await create_tasks(ada, work="", first="work", second="work")
    done = commit_files(tmp_path / "feature", {"a.py": "pass"})
    (tmp_path / "feature" / "forgotten.py").write_text("")
    assert "uncommitted changes" in await ada.complete_task(task_id="work")

    assignment = await bob.next_task()
    (dep,) = assignment["dependencies"]
    assert (dep["branch"], dep["commit"], dep["dirty"], dep["commitMissing"]) == ("feature", done, True, True)
    assert done[:12] in assignment["note"]
    run_git(main, "merge", "feature")
    assert "commitMissing" not in (await bob.next_task())["dependencies"][0]


async def test_a_task_is_offered_only_in_clones_of_its_repository(cluster, tmp_path):
    first, second = await cluster.add_connected_members("one", "other")
    app, unrelated = create_repository(tmp_path / "app"), create_repository(tmp_path / "unrelated")
    run_git(tmp_path, "clone", app, "copy")
    ada = first.create_agent("ada", app)
    await create_tasks(ada, local="")
    await ada.create_task(title="Research", task_id="general", anywhere=True)
    await cluster.advance_time()
    unrelated_agent = second.create_agent("stranger", unrelated)
    assert await drain_backlog(unrelated_agent) == ["general"]
    assert "1 belonging elsewhere" in await unrelated_agent.next_task()
    assert (await unrelated_agent.list_tasks())["tasks"][0]["elsewhere"]
    assert await drain_backlog(second.create_agent("cousin", tmp_path / "copy")) == ["local"]


async def test_reply_warns_that_p2pa_will_not_see_update(ada):
    await create_tasks(ada, work="")
    assert "P2PA" not in await ada.update_task(task_id="work", priority=1)
    p2pa_peer = await ScriptedPeer(ada.member).connect()
    assert "P2PA peers will not see this" in await ada.update_task(task_id="work", priority=2)
    await asyncio.sleep(1)
    assert not [
        op
        for op in p2pa_peer.get_received_ops("snapshot") + p2pa_peer.get_received_ops("update")
        if "@covey/" in op["key"]
    ]


async def test_task_list_and_assignment_fit_size_budget(ada):
    titles = ["Split the token module", "Port the session store", "Update the login tests"]
    ids = []
    for number in range(12):
        created = await ada.create_task(title=titles[number % 3], deps=ids[-1:] * (number % 4 == 3))
        ids.append(created.split('"')[1])
    assert len(await ada.call_tool("list_tasks")) < 1500
    await ada.create_task(title="Move token parsing out of auth.py", detail="x" * 67, priority=9)
    assert len(await ada.call_tool("next_task")) < 600


async def test_pagination_skips_no_task_when_tasks_complete(ada):
    await create_tasks(ada, **{f"task{number:03}": "" for number in range(400)})
    listed_ids, cursor = [], None
    while True:
        page = await ada.list_tasks(cursor=cursor)
        listed_ids += [task["taskId"] for task in page["tasks"]]
        await ada.complete_task(task_id=listed_ids[-1])
        if not (cursor := page.get("cursor")):
            break
    assert listed_ids == [f"task{number:03}" for number in range(400)]
    with pytest.raises(ToolError, match="not a cursor"):
        await ada.list_tasks(cursor="7")


async def test_sixteen_agents_share_backlog_fairly_despite_clock_skew(cluster):
    members = await cluster.add_connected_members("a", "b", "c", "d")
    members[0].clock_offset_ms = -3000
    agents = [member.create_agent(f"agent{number}") for member in members for number in range(4)]
    await create_tasks(agents[0], **{f"t{number}": "" for number in range(320)})

    async def run_agent(agent):
        done = []
        while isinstance(task := await agent.next_task(), dict):
            await asyncio.sleep(0.01)
            await agent.complete_task(task_id=task["taskId"])
            done.append(task["taskId"])
        return done

    task_ids_by_agent = await asyncio.gather(*map(run_agent, agents))
    assert sorted(task for share in task_ids_by_agent for task in share) == sorted(
        f"t{number}" for number in range(320)
    )
    assert min(map(len, task_ids_by_agent)) >= 10


async def test_replacing_dependency_notifies_dependent_holder_and_keeps_late_result(cluster, team):
    ada, bob = team
    await create_tasks(ada, draft="", publish="draft")
    await ada.complete_task(task_id="draft")
    await bob.next_task(wait_seconds=5)
    assert f"publish (held by {bob.address})" in await ada.create_task(
        title="Redo", task_id="redo", replaces="draft"
    )
    await cluster.advance_time()
    assert "now waits for redo" in (await bob.read_messages())[0]["text"]
    with pytest.raises(ToolError, match=r"still waits for redo.*result was kept"):
        await bob.complete_task(task_id="publish", result="my work")
    assert (await bob.get_task("publish"))["lateResults"][0]["result"] == "my work"


async def test_explicit_task_id_respects_pause_and_assignee_and_warns_of_mistakes(team):
    ada, bob = team
    await ada.create_task(title="Hers", task_id="hers", assignee="ada")
    await create_tasks(ada, resting="", waits="resting")
    await ada.update_task(task_id="resting", paused=True)
    await asyncio.sleep(0.1)
    for tool in (bob.claim_task, bob.complete_task):
        for task_id, expected_error in {"hers": "is assigned to", "resting": "is paused"}.items():
            with pytest.raises(ToolError, match=expected_error):
                await tool(task_id=task_id)
    assert "cannot be completed before resting" in await bob.claim_task(task_id="waits")
    assert 'Did you mean "resting"' in await bob.claim_task(task_id="restign")


async def test_capabilities_are_case_insensitive_and_persist_and_unmet_needs_are_reported(team):
    ada, bob = team
    await bob.announce_self(role="dev", capabilities=["Python"])
    assert '"Python"' in await bob.announce_self(role="dev", status="idle")
    await asyncio.sleep(0.1)
    assert "No agent has" not in await ada.create_task(title="Right", task_id="right", needs=["python"])
    assert "No agent has" in await ada.create_task(title="Typo", task_id="typo", needs=["pyhton"])
    assert 'typo: needs "pyhton", which no agent' in await ada.announce_self(role="lead")
    assert (await bob.next_task(wait_seconds=5))["taskId"] == "right"
    (busy,) = (await ada.list_agents(capability="python"))["agents"]
    assert (busy["status"], busy["task"]) == ("working", "right")


@pytest.mark.parametrize("done_by", [(), ("ada",), ("bob",), ("ada", "bob")], ids="+".join)
async def test_tasks_with_colliding_ids_both_survive_with_their_dependents(cluster, done_by):
    first, second = cluster.add_member("one"), cluster.add_member("other")
    agents = {"ada": first.create_agent("ada"), "bob": second.create_agent("bob")}
    for name, agent in agents.items():
        await agent.create_task(title=f"By {name}", task_id="docs")
        await agent.create_task(title="Publish", task_id=f"after-{name}", deps=["docs"])
        if name in done_by:
            await agent.complete_task(task_id="docs", result=name)
        await cluster.advance_time()
    await cluster.connect(first, second)
    for reader in agents.values():
        for name in agents:
            (dep,) = (await reader.get_task(f"after-{name}"))["deps"]
            dependency_task = await reader.get_task(dep)
            expected = ("done", name) if name in done_by else ("open", None)
            assert (dependency_task["title"], dependency_task["status"], dependency_task.get("result")) == (
                f"By {name}",
                *expected,
            )
    assert "goes on as" in str([await agent.read_messages() for agent in agents.values()])
