import pytest

from covey.hub.errors import ApiError
from covey.hub.modes import base, session
from covey.hubclient.teamwork import BoardChanges, CardEdit, NewCard
from tests.hub.modes.steps.driver import MERGED, RUN_ID, ModeDriver


def start_with_board():
    run = ModeDriver(session.MODE, origin="node")
    cards = [
        NewCard("First", contribution_weight=0.2),
        NewCard("Second", depends_on=["First"], contribution_weight=0.4),
    ]
    run.send_command(BoardChanges(cards, session_id=RUN_ID))
    return run


def test_board_offers_tasks_in_dependency_order_then_merges():
    run = start_with_board()
    assert list(run.offers) == ["part-01"]
    first = run.complete_task("part-01", "a")
    assert run.offers["part-02"].inputs == [first]
    run.complete_task("part-02", "b")
    assert list(run.offers) == ["merge"]
    run.complete_task("merge", "m", MERGED)
    assert run.percentages == {("contributor", "a"): 30, ("contributor", "b"): 60, ("aggregator", "m"): 10}


def test_converge_withdraws_unfinished_tasks_and_closes_board():
    run = start_with_board()
    run.complete_task("part-01", "a")
    assert run.send_command(session.Converge())[0] == base.Withdraw("part-02")
    with pytest.raises(ApiError) as raised:
        run.send_command(BoardChanges([NewCard("Late")], session_id=RUN_ID))
    assert raised.value.code == "session_closed"


@pytest.mark.parametrize(
    ("command", "expected_code"),
    [
        (session.Converge(), "nothing_to_merge"),
        (BoardChanges([NewCard("Loop", depends_on=["Loop"])], session_id=RUN_ID), "dependency_cycle"),
        (BoardChanges(update_tasks=[CardEdit("missing")], session_id=RUN_ID), "task_not_found"),
    ],
)
def test_invalid_command_is_rejected(command, expected_code):
    with pytest.raises(ApiError) as raised:
        start_with_board().send_command(command)
    assert raised.value.code == expected_code


def test_compaction_accumulates_decisions_and_survives_failure():
    run = start_with_board()
    for number in (1, 2):
        run.send_command(session.Compact(number, "Messages", [f"asset-{number}"]))
        run.complete_task(
            "compact", "a", {"summary": f"Summary {number}", "decisions": [f"Decision {number}"]}
        )
    run.send_command(session.Compact(3, "Messages", []))
    assert run.send_event(base.Failed("compact")) == []
    assert run.state.compacting is None
    assert run.state.digest == session.Digest(
        2, "Summary 2", ["Decision 1", "Decision 2"], ["asset-1", "asset-2"]
    )
