"""The current node opens the release's state directory, and replicates with a released node."""

import re

import pytest

from tests.contracts.assertions import assert_contains
from tests.contracts.installation import AgentError
from tests.support.waiting import wait_until

# Larger than one op, so it is stored and replicated in chunks.
LARGE_RESULT = {"rows": [f"row {index} é" for index in range(30_000)]}
VALUE = {"text": "naïve ☃", "numbers": [1, 2.5, None], "enabled": True}
TASK_STATUSES = {
    "done": "done",
    "failed": "failed",
    "cancelled": "cancelled",
    "leased": "open",
    "retried": "open",
    "paused": "open",
    "dependent": "open",
}


def join_team(inviter, joiner):
    token = re.search(r"covey join (\S+)", inviter.run_command("invite", "--team"))[1]
    joiner.run_command("join", token)


def read_messages(agent, wait=0):
    return [event["text"] for event in agent.inbox(wait) if event["kind"] == "message"]


def populate_node(writer):
    writer.announce("builder", ["python"])
    writer.set("value", VALUE)
    writer.set("deleted", 1)
    writer.delete("deleted")
    for element in ("a", "b", "c"):
        writer.set_add("tags", element)
    writer.set_remove("tags", "b")
    for task_id in TASK_STATUSES:
        dependencies = ["done", "leased"] if task_id == "dependent" else []
        writer.add_task(f"Task {task_id}", "Detail", task_id=task_id, deps=dependencies, anywhere=True)
    for task_id in ("done", "failed", "retried", "leased"):
        writer.claim(task_id)
    writer.complete("done", LARGE_RESULT)
    writer.fail("failed", "Permanent error", requeue=False)
    writer.fail("retried", "Transient error")
    writer.cancel("cancelled")
    writer.update_task("paused", paused=True)
    writer.claim("deploy-lock", "Deploying")


def assert_populated(reader):
    assert reader.get("value") == VALUE
    assert reader.get("deleted") is None
    assert sorted(reader.get("tags")) == ["a", "c"]
    tasks = {task_id: reader.task(task_id) for task_id in TASK_STATUSES}
    assert {task_id: task["status"] for task_id, task in tasks.items()} == TASK_STATUSES
    assert tasks["done"]["result"] == LARGE_RESULT
    assert tasks["failed"]["lastError"] == "Permanent error"
    assert tasks["retried"]["attempts"] == 1
    assert tasks["paused"]["paused"]
    assert tasks["dependent"]["blockedBy"] == ["leased"]
    assert tasks["leased"]["seat"] == "writer"
    for name in ("leased", "deploy-lock"):
        with pytest.raises(AgentError, match="writer"):
            reader.claim(name)


def test_current_node_opens_release_state(create_installation):
    release, peer = create_installation("release", "laptop"), create_installation("release", "desktop")
    release.run_command("config", "set", "lease_seconds", 900)
    writer = release.open_agent("writer")
    peer.open_agent("remote").announce("tester")
    populate_node(writer)
    writer.reserve_files("src/main.py", "Editing")
    join_team(release, peer)
    wait_until(lambda: any(agent["role"] == "tester" for agent in writer.agents()))
    peer.close()
    reader = release.open_agent("reader")
    reader.announce("reviewer")
    writer.say("Read before the upgrade", "reader")
    assert read_messages(reader) == ["Read before the upgrade"]
    writer.say("Unread", "reader")
    assert writer.say("Queued", "remote")["queued"] == 1
    release.close()
    expected_export = release.export_state()
    expected_topic = release.run_command("config", "get", "topic")

    current = create_installation("current", "laptop")
    assert_contains(current.export_state(), expected_export)
    assert current.run_command("config", "get", "topic") == expected_topic
    assert current.run_command("config", "get", "lease_seconds") == "900"
    reader, writer = current.open_agent("reader"), current.open_agent("writer")
    assert_populated(reader)
    assert read_messages(reader) == ["Unread"]
    with pytest.raises(AgentError, match="writer"):
        reader.reserve_files("src/main.py")
    assert writer.task("leased")["heldByYou"]
    assert [agent["role"] for agent in reader.agents("python")] == ["builder"]
    assert writer.complete("leased", 42)["unblocked"] == ["dependent"]

    # The stored identity, team and addresses reconnect the peer without a new invite.
    remote = peer.open_agent("remote")
    assert wait_until(lambda: read_messages(remote, wait=1)) == ["Queued"]
    wait_until(lambda: remote.task("leased").get("result") == 42)


@pytest.mark.parametrize(
    ("inviter_version", "joiner_version"), [("release", "current"), ("current", "release")]
)
def test_release_and_current_nodes_sync_both_ways(create_installation, inviter_version, joiner_version):
    inviter = create_installation(inviter_version, "laptop")
    joiner = create_installation(joiner_version, "desktop")
    writer, reader = inviter.open_agent("writer"), joiner.open_agent("reader")
    populate_node(writer)
    writer.set("last", True)
    reader.announce("reviewer")
    reader.set("before_join", VALUE)
    join_team(inviter, joiner)
    wait_until(lambda: reader.get("last") and writer.get("before_join") == VALUE)
    assert_populated(reader)

    reader.claim("retried")
    reader.complete("retried", LARGE_RESULT)
    reader.set_add("tags", "d")
    writer.set_remove("tags", "a")
    wait_until(lambda: sorted(writer.get("tags")) == sorted(reader.get("tags")) == ["c", "d"])
    assert writer.task("retried")["result"] == LARGE_RESULT
    for sender, recipient, seat in ((writer, reader, "reader"), (reader, writer, "writer")):
        sender.say(f"Hello {seat}", seat)
        assert wait_until(lambda recipient=recipient: read_messages(recipient, wait=1)) == [f"Hello {seat}"]


def create_shared_task(create_installation, first_version, second_version, title):
    first, second = (
        create_installation(first_version, "laptop"),
        create_installation(second_version, "desktop"),
    )
    first.open_agent("ada").add_task(title, task_id="t", anywhere=True)
    join_team(first, second)
    wait_until(lambda: second.open_agent("bob").tasks())
    return first, second


@pytest.mark.parametrize(
    ("first_version", "second_version"), [("release", "current"), ("current", "release")]
)
def test_release_node_shows_earliest_completion(create_installation, first_version, second_version):
    first, second = create_shared_task(create_installation, first_version, second_version, "Task")
    second.close()
    first.open_agent("ada").complete("t", "earliest")
    first.close()
    second.open_agent("bob").complete("t", "latest")
    second.close()
    readers = first.open_agent("ada"), second.open_agent("bob")
    wait_until(lambda: [reader.task("t")["result"] for reader in readers] == ["earliest"] * 2)
    current_reader = readers[second_version == "current"]
    wait_until(
        lambda: [late["result"] for late in current_reader.task("t").get("lateResults", [])] == ["latest"]
    )


def test_deletion_holds_against_release_node_and_applies_at_its_upgrade(create_installation, tmp_path):
    current, release = create_shared_task(create_installation, "current", "release", "hunter2secret")
    release_agent = release.open_agent("bob")
    current.run_command("task", "delete", "t")
    wait_until(lambda: release_agent.task("t")["status"] == "cancelled")
    release_agent.complete("t", "hunter2secret")
    release_agent.set("last", True)
    wait_until(lambda: current.open_agent("ada").get("last"))
    release.close()
    assert create_installation("current", "desktop").open_agent("bob").task("t")["title"] == "(deleted)"

    def list_files_with_text():
        paths = (path for name in ("laptop", "desktop") for path in (tmp_path / name).rglob("*"))
        return [
            path
            for path in paths
            if path.suffix in (".db", ".db-wal", ".md") and b"hunter2secret" in path.read_bytes()
        ]

    wait_until(lambda: not list_files_with_text())
