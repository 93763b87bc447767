"""Deleted tasks, values and set elements leave every file of every node, and do not return."""

import asyncio
import base64
import contextlib
import random
import sqlite3

import pytest

from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.node.report.render import MAX_ROWS
from covey.node.report.writer import ARCHIVE_FILE, ReportWriter
from covey.node.storage import scrubber
from covey.node.storage.migrations import MIGRATIONS
from covey.protocol.deletion import DELETION_PREFIX, DeletionRecord, compute_creation_checksum
from covey.protocol.delivery import CheckReport, MergeRecord
from tests.support.p2pa_peer import ScriptedPeer
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio

SECRET = "hunter2secret"
LARGE_RESULT = SECRET + base64.b64encode(random.Random(0).randbytes(100_000)).decode()


@pytest.fixture
async def agents(cluster):
    a, b = await cluster.add_connected_members("a", "b")
    return a.create_agent("ada"), b.create_agent("bob")


@pytest.fixture
async def report_writers(agents, tmp_path):
    tasks = []
    for agent in agents:
        (directory := tmp_path / agent.member.name).mkdir()
        tasks.append(asyncio.create_task(ReportWriter(agent.member.node, StateDirectory(directory)).run()))
    yield
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def list_files_containing(directory, text):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return sorted(path.name for path in paths if text.encode() in path.read_bytes())


def count_live_chunks(member):
    return sum(cell.is_live for _, _, cell in member.node.state.replica.iter_cells("@covey/chunk/"))


async def call_operation(agent, name, **arguments):
    return (await agent.member.operations.call_tool(agent.caller, name, arguments, is_program=True)).result


async def delete_tasks(agent, *task_ids):
    return await call_operation(agent, "delete_tasks", task_ids=list(task_ids))


async def populate_task(cluster, ada, bob):
    """Create the task `t`, with SECRET in every field and record that can hold text."""
    git = {"commit": "1" * 40, "branch": SECRET, "check": {"passed": False, "command": "c", "log": SECRET}}
    await cluster.advance_time()
    await ada.create_task(
        title=f"Title {SECRET}", detail=SECRET * 1000, task_id="t", files=[SECRET], assignee=bob.address
    )
    await cluster.advance_time()
    await bob.next_task()
    await bob.update_task(task_id="t", progress=SECRET)
    await call_operation(bob, "record_attempt", task_id="t", git=git)
    await call_operation(bob, "suspend_task", task_id="t", question=SECRET)
    await call_operation(bob, "answer_task", task_id="t", answer=SECRET)
    await bob.fail_task(task_id="t", reason=SECRET)
    await bob.claim_task(task_id="t", note=SECRET)
    await bob.complete_task(task_id="t", result=LARGE_RESULT, git=git)
    await cluster.advance_time()
    await ada.complete_task(task_id="t", result=f"{LARGE_RESULT} late")
    tasks = ada.member.node.tasks
    record = MergeRecord("rejected", git["commit"], detail=SECRET, check=CheckReport(False, SECRET))
    tasks.delivery.record_merge(ada.caller.actor, tasks.backlog.get_task("t"), record, ())


async def test_deleted_task_leaves_every_file_of_every_node(cluster, agents, report_writers, tmp_path):
    ada, bob = agents
    await ada.create_task(title="Unrelated", task_id="other", anywhere=True, needs=["nobody"])
    await populate_task(cluster, ada, bob)
    for number in range(MAX_ROWS):
        await ada.push_context(key="k", value=number)
        await cluster.advance_time(0.05)
    await cluster.advance_time(10)
    assert list_files_containing(tmp_path, SECRET).count(ARCHIVE_FILE) == 2

    await delete_tasks(ada, "t")
    await cluster.advance_time(10)
    assert list_files_containing(tmp_path, SECRET) == []
    assert list_files_containing(tmp_path, "Unrelated").count(ARCHIVE_FILE) == 2
    for agent in agents:
        assert count_live_chunks(agent.member) == 0
        assert [task["taskId"] for task in (await agent.list_tasks(status="all"))["tasks"]] == ["other"]
        view = await agent.get_task("t")
        assert (view["title"], view["status"], "result" in view) == ("(deleted)", "done", False)


async def test_deletion_holds_against_peer_that_returns_with_old_and_new_text(cluster, agents, tmp_path):
    ada, bob = agents
    await ada.create_task(title=SECRET, task_id="t")
    await cluster.advance_time()
    await bob.next_task()
    await cluster.disconnect(ada.member, bob.member)
    await delete_tasks(ada, "t")
    await ada.member.restart()
    await bob.update_task(task_id="t", progress=SECRET)
    await bob.complete_task(task_id="t", result=LARGE_RESULT)
    await cluster.connect(bob.member, joiner := cluster.add_member("joiner"))
    for member in (bob.member, joiner):
        await cluster.connect(ada.member, member)
    await cluster.advance_time(5)
    assert list_files_containing(tmp_path, SECRET) == []
    for member in cluster.members:
        assert (member.node.tasks.backlog.get_task("t").status, count_live_chunks(member)) == ("cancelled", 0)


async def test_p2pa_peer_gets_textless_entries_and_cannot_restore_text(cluster, agents, tmp_path):
    ada, _ = agents
    await ada.create_task(title=SECRET, task_id="t")
    await ada.next_task()
    peer = await ScriptedPeer(ada.member).connect()
    old_ops = peer.get_received_ops("snapshot")
    await delete_tasks(ada, "t")
    await cluster.advance_time()
    entries = {op["key"]: op["entry"] for op in peer.get_received_ops("update")}
    assert (entries["@task/t"]["title"], entries["@claim/t"]["released"]) == ("(deleted)", True)
    await peer.stream.close()
    await peer.connect(snapshot=old_ops)
    await cluster.advance_time(3)
    assert list_files_containing(tmp_path, SECRET) == []


async def test_holder_is_stopped_and_its_result_is_not_stored(cluster, agents, tmp_path):
    ada, bob = agents
    await ada.create_task(title="Task", task_id="t", files=["a.py"])
    await ada.create_task(title="Dependent", task_id="dependent", deps=["t"])
    await cluster.advance_time()
    await bob.next_task()
    assert (await delete_tasks(ada, "t")).stranded == ["dependent"]
    await cluster.advance_time()
    (notice,) = await bob.read_messages()
    assert (notice["kind"], notice["text"]) == ("lease_lost", "This task was deleted. Stop working on it.")
    assert "kept" not in await bob.complete_task(task_id="t", result=LARGE_RESULT)
    assert (list_files_containing(tmp_path, SECRET), count_live_chunks(bob.member)) == ([], 0)
    assert "Reserved" in await ada.reserve_files(paths=["a.py"])
    for call in (bob.claim_task(task_id="t"), bob.create_task(title="Again", task_id="t")):
        with pytest.raises(ToolError, match="was deleted"):
            await call
    with pytest.raises(CoveyError, match="was deleted"):
        await call_operation(ada, "retry_task", task_id="t")


async def test_dependents_follow_status_and_successors_of_deleted_tasks(agents):
    ada, _ = agents
    for task_id in ("finished", "replaced"):
        await ada.create_task(title=SECRET, task_id=task_id)
    await ada.create_task(title="Dependent", task_id="dependent", deps=["finished", "replaced"])
    await ada.complete_task(task_id="finished", result=SECRET)
    retry_id = (await call_operation(ada, "create_task", title=SECRET, replaces="replaced")).task.task_id
    result = await delete_tasks(ada, "finished", "replaced")
    assert (result.copies, result.stranded) == ([retry_id], [])
    await ada.member.restart()
    assert (await ada.get_task("dependent"))["blockedBy"] == [retry_id]
    await ada.complete_task(task_id=retry_id)
    assert (await ada.next_task(wait_seconds=10))["taskId"] == "dependent"


async def test_equal_result_of_another_task_survives(cluster, agents):
    ada, bob = agents
    await cluster.disconnect(ada.member, bob.member)
    for agent, task_id in ((bob, "kept"), (ada, "t")):
        await agent.create_task(title="Task", task_id=task_id)
        await agent.complete_task(task_id=task_id, result=LARGE_RESULT)
        await cluster.advance_time()
    await delete_tasks(ada, "t")
    await cluster.connect(ada.member, bob.member)
    tasks = ada.member.node.tasks
    assert tasks.results.load_result(tasks.backlog.get_task("kept").result) == LARGE_RESULT


async def test_different_task_with_same_id_survives(cluster, agents):
    ada, bob = agents
    await cluster.disconnect(ada.member, bob.member)
    await ada.create_task(title=SECRET, task_id="t")
    await bob.create_task(title="Different", task_id="t")
    await delete_tasks(ada, "t")
    await cluster.connect(ada.member, bob.member)
    assert [task["title"] for task in (await ada.list_tasks())["tasks"]] == ["Different"]


async def test_unknown_id_or_worker_deletes_nothing(agents):
    ada, _ = agents
    await ada.create_task(title="Task", task_id="t")
    with pytest.raises(CoveyError, match="No task"):
        await delete_tasks(ada, "t", "typo")
    with pytest.raises(CoveyError, match="Only a user"):
        await delete_tasks(ada.member.create_agent("worker", is_worker=True), "t")
    assert (await ada.get_task("t"))["status"] == "open"


@pytest.mark.parametrize("add_count", [1, 3, 500])
async def test_deleted_value_and_removed_element_leave_every_file(
    cluster, agents, report_writers, tmp_path, add_count
):
    ada, bob = agents
    await bob.push_context(key="k", value="overwritten")
    await cluster.advance_time()
    await ada.push_context(key="k", value=SECRET * 2000)
    await ada.set_add(key="s", value="kept")
    for _ in range(add_count):
        await ada.set_add(key="s", value=SECRET)
    await cluster.advance_time(10)
    assert list_files_containing(tmp_path, SECRET)

    await ada.delete_context(key="k")
    await bob.set_remove(key="s", value=SECRET)
    await cluster.advance_time(10)
    assert list_files_containing(tmp_path, SECRET) == []
    for agent in agents:
        assert ((await agent.get_document())["s"], SECRET in str(await agent.check_conflicts())) == (
            ["kept"],
            False,
        )


@pytest.mark.parametrize("is_large_and_in_use", [False, True])
async def test_no_copy_remains_in_rebalanced_pages(cluster, tmp_path, monkeypatch, is_large_and_in_use):
    member = cluster.add_member("a")
    if is_large_and_in_use:
        monkeypatch.setattr(scrubber, "_MAX_BYTES_WHILE_IN_USE", 0)
        monkeypatch.setattr(scrubber, "_MAX_DEFERRAL_MS", 5_000)
        member.create_agent()
    document, rng, keys = member.node.state.document, random.Random(1), []
    for number in range(3000):
        keys.append(f"k{rng.random()}")
        document.put_values({keys[-1]: (SECRET if number % 2 else "") + "." * rng.randrange(3000)}, "ada")
    await cluster.advance_time()
    for key in keys[1::2]:
        document.delete_key(key, "ada")
    await cluster.advance_time(10 if is_large_and_in_use else 2)
    assert list_files_containing(tmp_path, SECRET) == []


async def test_reader_delays_scrub_without_blocking_node(cluster, tmp_path):
    ada = cluster.add_member("a").create_agent()
    await ada.push_context(key="k", value=SECRET)
    with contextlib.closing(sqlite3.connect(ada.member.database, isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM ops")
        await ada.delete_context(key="k")
        await cluster.advance_time(3)
        await ada.push_context(key="other", value=1)
    await cluster.advance_time(3)
    assert list_files_containing(tmp_path, SECRET) == []


async def test_upgrade_erases_what_release_kept(cluster, agents, tmp_path):
    ada, _ = agents
    await ada.create_task(title=SECRET, task_id="t")
    await ada.complete_task(task_id="t", result=LARGE_RESULT)
    await ada.set_add(key="s", value=SECRET)
    select_ops = "SELECT seq, key, id, retire_at, body FROM ops"
    rows = set(ada.member.node.store.read(select_ops))
    await delete_tasks(ada, "t")
    await ada.set_remove(key="s", value=SECRET)
    rows |= {row for row in ada.member.node.store.read(select_ops) if "chunk" not in row[1]}
    with contextlib.closing(sqlite3.connect(tmp_path / "upgraded.db")) as database:
        database.executescript(f"{MIGRATIONS[0]}; PRAGMA user_version=1")
        database.executemany("INSERT INTO ops VALUES (?, ?, ?, ?, ?)", rows)
        database.commit()
    upgraded = cluster.add_member("upgraded")
    assert upgraded.node.tasks.backlog.get_task("t").title == "(deleted)"
    await cluster.advance_time(3)
    assert (list_files_containing(tmp_path, SECRET), count_live_chunks(upgraded)) == ([], 0)


async def test_deletion_record_without_stubs_gives_same_state_after_restart(agents):
    ada, _ = agents
    await ada.create_task(title=SECRET, task_id="t")
    backlog = ada.member.node.tasks.backlog
    checksum = compute_creation_checksum(backlog.get_task("t").entry)
    ada.member.node.state.replica.put_record(DELETION_PREFIX + "t", DeletionRecord("cancelled", (checksum,)))
    expected_digest = backlog.get_digest()
    await ada.member.restart()
    assert ada.member.node.tasks.backlog.get_digest() == expected_digest
    assert (await ada.get_task("t"))["status"] == "cancelled"
