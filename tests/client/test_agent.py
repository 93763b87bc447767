"""`from covey import Agent`, against a real node."""

import contextlib
import dataclasses
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from covey import CoveyError, NodeGone
from covey.client.rpc import RpcClient
from covey.operations import table
from tests.support.workers import create_agent, start_machine


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with start_machine(tmp_path_factory.mktemp("api")) as machine:
        yield machine


@pytest.fixture
def ann(node):
    with create_agent(node, "ann") as agent:
        yield agent
        for task in agent.tasks():
            agent.cancel(task)


@pytest.fixture
def bob(node):
    with create_agent(node, "bob", role="tester", capabilities="python") as agent:
        yield agent


@contextlib.contextmanager
def drop_first_reply(operation_type):
    """Let the first `operation_type` call take effect, then raise NodeGone in place of its reply."""
    send_request, dropped_replies = RpcClient.send_request, []

    def send_and_drop(client, operation, *arguments):
        reply = send_request(client, operation, *arguments)
        if isinstance(operation, operation_type) and not dropped_replies:
            dropped_replies.append(reply)
            raise NodeGone
        return reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RpcClient, "send_request", send_and_drop)
        yield
    assert dropped_replies


def test_importing_covey_loads_no_submodules():
    code = (
        "import sys, covey; print([name for name in sys.modules if name.startswith(('covey.', 'msgspec'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_documented_example_runs(node):
    page = (Path(__file__).parents[2] / "docs/reference/python.md").read_text("utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert (
        subprocess.check_output([sys.executable, "-c", example], env=node.env, cwd=node.cwd).strip() == b"13"
    )


def test_shared_values_and_sets_round_trip(ann, bob):
    @dataclasses.dataclass
    class Plan:
        steps: tuple

    ann.set("api/plan", Plan((1, "two")))
    ann.set("api/null", None)
    ann.set_add("api/set", "a")
    bob.set_add("api/set", "b")
    bob.set_remove("api/set", "a")
    assert bob.state("api/") == {"api/plan": {"steps": [1, "two"]}, "api/null": None, "api/set": ["b"]}
    ann.delete("api/plan")
    assert (bob.get("api/plan", "gone"), bob.get("api/null", "gone")) == ("gone", None)


@pytest.mark.parametrize("value", [[float("nan")], object(), 2**70 + 1])
def test_non_json_value_is_rejected(ann, value):
    with pytest.raises(CoveyError, match="JSON"):
        ann.set("api/odd", value)


def test_task_lifecycle_unblocks_dependent(ann, bob):
    first = ann.add_task("First", needs="python")
    second = ann.add_task("Second", deps=first)
    assert ann.next_task() is None
    bob.release(bob.next_task())
    bob.fail(bob.next_task(), "Traceback\n" * 200 + "KeyError")
    assignment = bob.next_task()
    assert (assignment.attempts, assignment.last_error[-8:]) == (1, "KeyError")
    bob.update_task(assignment, progress="half")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ann.next_task, wait=30)
        assert bob.complete(assignment, ["x" * 100_000]).unblocked == [second.task_id]
        assert waiting.result().dependencies[0].result == ["x" * 100_000]
    assert ann.task(first).completed_by == bob.address


def test_locks_and_reservations_are_exclusive(ann, bob):
    ann.claim("deploy", "until noon")
    ann.reserve_files("src/")
    with pytest.raises(CoveyError, match="until noon"):
        bob.claim("deploy")
    with pytest.raises(CoveyError, match=ann.address):
        bob.reserve_files(["src/app.py"])
    ann.release("deploy")
    assert ann.release_files() == ["src/**"]
    assert bob.claim("deploy").confirmed


def test_ask_leaves_other_messages_unread(ann, bob, node):
    def answer_question():
        (question,) = bob.inbox(wait=30)
        bob.say("by the way", to="ann")
        bob.reply(question, f"{question.text} Yes.")

    with ThreadPoolExecutor() as pool:
        answering = pool.submit(answer_question)
        assert ann.ask("bob", "Ready?") == "Ready? Yes."
        answering.result()
    with pytest.raises(TimeoutError):
        ann.ask("bob", "Still there?", timeout=0)
    assert [message.text for message in ann.inbox()] == ["by the way"]
    assert ann.inbox() == []


def test_events_are_delivered_once(ann, bob):
    ann.events()
    bob.set("api/seen", 1)
    bob.say("look", to="ann")
    assert [(event.kind, event.keys) for event in ann.events(wait=30)] == [
        ("state", ["api/seen"]),
        ("message", []),
    ]
    assert ann.events() == ann.inbox() == []


def test_closed_seat_is_reusable_immediately(node, ann):
    for _ in range(20):
        with create_agent(node, "ann") as second:
            assert second.name == "ann-2"


def test_dropped_reply_does_not_duplicate_operation(ann, bob):
    with drop_first_reply(table.CreateTask):
        task = ann.add_task("Once")
    ann.claim(ann.add_task("Held all along"))
    with drop_first_reply(table.NextTask):
        assert ann.next_task().task_id == task.task_id
    assert len(ann.tasks()) == len(ann.tasks(mine=True)) == 2
    with drop_first_reply(table.FailTask):
        assert ann.fail(task, "flaky").task.attempts == 1
    with drop_first_reply(table.CompleteTask):
        ann.complete(ann.next_task(), "result")
    assert (ann.task(task).result, ann.task(task).late_results) == ("result", [])
    bob.inbox()
    with drop_first_reply(table.SendPeerMessage), pytest.raises(NodeGone):
        ann.say("once", to="bob")
    assert len(bob.inbox()) == 1


def test_agent_keeps_seat_and_lease_after_node_crash(node, ann, monkeypatch):
    monkeypatch.setenv("COVEY_NETWORK", "local")
    ann.add_task("Spans a crash")
    task = ann.next_task()
    node.kill_node()
    assert ann.task(task).held_by_you
    node.stop_node()
    node.start_node()
    ann.say("A call that was never sent is safe to repeat.")
    assert (ann.name, ann.task(task).held_by_you) == ("ann", True)
    assert ann.complete(task, 1).task.status == "done"


def test_commas_separate_capabilities_and_ids(ann):
    first, second = ann.add_task("One").task_id, ann.add_task("Two").task_id
    task = ann.task(ann.add_task("Both", needs="a, b", deps=f"{first},{second}"))
    assert (task.needs, task.deps) == (["a", "b"], [first, second])
    ann.announce("tester", "a,b")
    assert next(agent.capabilities for agent in ann.agents() if agent.is_self) == ["a", "b"]
