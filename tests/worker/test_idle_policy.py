"""When `--until-empty` waits."""

import pytest

from covey.operations.results import AgentView, TaskView
from covey.worker.idle_policy import forecast_work


def create_agent(seat, *capabilities, role="worker", live=True):
    return AgentView(
        address=f"node/{seat}",
        node_id="node",
        role=role,
        capabilities=list(capabilities),
        status="idle",
        at="",
        age_ms=0,
        live=live,
        is_self=seat == "me",
    )


def create_task(name, *blockers, held_by="", **fields):
    lease_fields = {"holder": "node", "seat": held_by} if held_by else {}
    return TaskView(
        task_id=name, title=name, status="open", blocked_by=list(blockers), **lease_fields, **fields
    )


TEAM = [
    create_agent("me"),
    create_agent("mate"),
    create_agent("gpu", "gpu"),
    create_agent("gone", "tpu", live=False),
    create_agent("ann", role="dev"),
]


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ([create_task("a", held_by="ann"), create_task("b", "a")], "coming"),
        ([create_task("a", held_by="ann")], "none"),
        ([create_task("a", held_by="mate")], "coming"),
        ([create_task("a", held_by="gpu", needs=["gpu"])], "none"),
        ([create_task("a", held_by="ann"), create_task("b", "a", needs=["gpu"])], "none"),
        ([create_task("a", held_by="ann"), create_task("b", "a", "failed-or-unknown")], "none"),
        ([create_task("a", "b"), create_task("b", "a")], "none"),
        ([create_task("a", paused=True), create_task("b", "a")], "none"),
        ([create_task("a", attempts=3), create_task("b", "a")], "none"),
        ([create_task("a", needs=["gpu"]), create_task("b", "a")], "possible"),
        (
            [
                create_task("a", needs=["gpu"]),
                create_task("b", "a"),
                create_task("c", held_by="gpu", needs=["gpu"]),
            ],
            "coming",
        ),
        ([create_task("a", needs=["tpu"]), create_task("b", "a")], "none"),
        ([create_task("a", assignee="node/ann"), create_task("b", "a")], "possible"),
        ([create_task("a", elsewhere=True)], "none"),
        ([create_task("waits-for-files")], "coming"),
    ],
)
def test_a_worker_waits_only_for_work_that_can_reach_it(tasks, expected):
    assert forecast_work(tasks, TEAM, untrusted_count=0) == expected


def test_what_is_behind_an_untrusted_task_is_not_waited_for():
    assert forecast_work([create_task("a"), create_task("b", "a")], TEAM[:1], untrusted_count=1) == "none"


def test_a_worker_started_by_a_command_does_not_wait_for_that_commands_task():
    assert (
        forecast_work([create_task("a", held_by="mate"), create_task("b", "a")], TEAM, 0, parent_seat="mate")
        == "none"
    )
