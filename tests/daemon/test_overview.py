"""The operations that list work, what needs a user, and the team, on the backlog."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from covey.errors import CoveyError
from covey.operations import table
from covey.operations.deletion import DeleteTasks
from covey.operations.delivery import AnswerTask, RecordMerges, RetryTask, SuspendTask
from covey.operations.supervision import DecidePermission, RequestPermission
from covey.operations.work import DismissFailure, ListAttention, ListTeam, ListWork, WaitForChange
from covey.protocol.delivery import GitState, MergeRecord
from tests.support.listings import wait_for_listing
from tests.support.repositories import create_repository

COMMIT = "a" * 40


def list_states(client, **filters):
    return {item.name: item.state for item in client.call(ListWork(**filters)).items}


def list_attention(client):
    return [(item.kind, item.name) for item in client.call(ListAttention()).items]


def test_listings_follow_each_change_on_another_machine(machine):
    laptop, desktop = machine("laptop").start_node(), machine("desktop").start_node()
    laptop.pair_with(desktop)
    with laptop.open_client("human", is_user=True) as user, desktop.open_client("ada", attach=True) as ada:
        assert list_states(user) == {}
        for name in ("ask", "permit", "fail", "protected", "drop", "free"):
            ada.call(table.CreateTask(task_id=name, title=name.upper()))
        for name, dependency in {"after-fail": "fail", "a": "drop", "b": "drop", "later": "free"}.items():
            ada.call(table.CreateTask(task_id=name, title=name, deps=[dependency]))
        for name in ("ask", "permit", "fail", "protected"):
            ada.call(table.ClaimTask(task_id=name))
        ada.call(SuspendTask(task_id="ask", question="Which port?"))
        ada.call(RequestPermission(task_id="permit", digest="0" * 16, description="run `make deploy`"))
        ada.call(table.FailTask(task_id="fail", reason="No disk", requeue=False))
        ada.call(table.FailTask(task_id="drop", reason="Obsolete", outcome="cancelled"))
        ada.call(table.CompleteTask(task_id="protected", git=GitState(COMMIT, base=COMMIT)))
        ada.call(RecordMerges(records={"protected": MergeRecord("needs_approval", COMMIT, detail=".ci/run")}))
        expected = [("permission", "permit"), ("question", "ask"), ("approval", "protected")]
        expected += [("failure", "fail"), ("stuck", "a")]
        wait_for_listing(
            user, ListAttention(), lambda each: [(i.kind, i.name) for i in each.items] == expected
        )

        items = user.call(ListAttention()).items
        assert [item.key for item in items] == [item.key for item in ada.call(ListAttention()).items]
        assert [item.text for item in items] == [
            "run `make deploy`",
            "Which port?",
            "changes protected paths: .ci/run",
            "No disk",
            "waits on drop, which is cancelled",
        ]
        assert list_states(user, states=["stuck", "ready", "waiting"]) == {
            "after-fail": "stuck",
            "a": "stuck",
            "b": "stuck",
            "free": "ready",
            "later": "waiting",
        }
        team = user.call(ListTeam())
        agent = team.agents[0]
        assert (agent.name, agent.state, agent.holds) == ("desktop/ada", "waiting", ["permit"])
        assert agent.waiting_for == "permission to run `make deploy`"
        assert [(each.name, each.link) for each in team.machines] == [
            ("laptop", "local"),
            ("desktop", "connected"),
        ]

        user.call(DecidePermission(task_id="permit", choice="allow"))
        user.call(AnswerTask(task_id="ask", answer="80"))
        user.call(DismissFailure(task_id="fail"))
        user.call(DeleteTasks(task_ids=["protected", "a"]))
        assert list_attention(user) == [("stuck", "b")]
        user.call(RetryTask(task_id="fail"))
        assert list_states(user, task_ids=["permit", "ask", "fail", "after-fail", "protected"]) == {
            "permit": "running",
            "ask": "ready",
            "after-fail": "waiting",
            "fail": "cancelled",
        }


def test_work_is_paginated_by_project_and_wait_returns_at_a_change(machine, tmp_path):
    laptop = machine("laptop").start_node()
    repository = create_repository(tmp_path / "shop")
    with laptop.open_client(working_directory=str(repository)) as client, laptop.open_client() as watcher:
        for number in range(7):
            client.call(
                table.CreateTask(task_id=f"t:{number}", title="T", priority=number, anywhere=number < 2)
            )
        client.call(table.CompleteTask(task_id="t:6"))
        shop, other = client.call(ListWork(limit=0)).projects
        assert (shop.name, shop.counts, other.key) == ("shop", {"ready": 4, "unmerged": 1}, "")
        names, cursor = [], None
        for _ in range(3):
            page = client.call(ListWork(project=shop.key, limit=2, cursor=cursor))
            names, cursor = names + [item.name for item in page.items], page.cursor
        assert (names, cursor) == (["t:5", "t:4", "t:3", "t:2", "t:6"], None)
        with pytest.raises(CoveyError, match="not a cursor"):
            client.call(ListWork(cursor="ready:x"))

        assert watcher.call(WaitForChange(version=page.version, timeout_seconds=0)).version == page.version
        with ThreadPoolExecutor() as executor:
            change = executor.submit(watcher.call, WaitForChange(version=page.version))
            client.call(table.UpdateTask(task_id="t:0", paused=True))
            assert change.result(30).version != page.version
        assert list_states(client, project="") == {"t:1": "ready", "t:0": "paused"}
