import pytest

from covey.hub.errors import ApiError
from covey.hub.modes import base, single
from covey.hubclient.accounts import Policy
from covey.hubclient.tasks import Decomposition, Subtask, Verification
from tests.hub.modes.steps.driver import RUN_ID, ModeDriver


def start_decomposed(verification=None, weights=(0.5, 0.25), **terms):
    run = ModeDriver(single.MODE, **terms)
    subtasks = [Subtask(f"Part {number}", weight) for number, weight in enumerate(weights)]
    run.send_command(Decomposition(RUN_ID, subtasks, verification), "proposer")
    return run


def test_solver_of_root_task_gets_whole_bounty_and_first_offer_of_rework():
    run = ModeDriver(single.MODE)
    assert run.effects == [base.Offer(key="root")]
    run.complete_task("root", "a")
    assert (run.percentages, run.answer.needs_acceptance) == ({("solver", "a"): 100}, True)
    assert run.send_event(base.SentBack("Again")) == [base.Offer(key="root", feedback="Again", preferred="a")]


def test_merge_follows_last_part_and_pays_by_weight():
    run = start_decomposed()
    second = run.complete_task("part-02", "b")
    assert run.effects == []
    first = run.complete_task("part-01", "a")
    assert run.offers["merge"].inputs == [first, second]
    run.complete_task("merge", "c")
    assert run.percentages == {
        ("proposer", "proposer"): 5,
        ("solver", "a"): 50,
        ("solver", "b"): 25,
        ("aggregator", "c"): 10,
    }


@pytest.mark.parametrize(
    ("weights", "expected_code"),
    [((0.5,), "invalid_subtasks"), ((0.5, 0), "invalid_subtasks"), ((0.5, 0.36), "weights_exceed_limit")],
)
def test_invalid_decomposition_is_rejected(weights, expected_code):
    with pytest.raises(ApiError) as raised:
        start_decomposed(weights=weights)
    assert raised.value.code == expected_code


def test_rejected_part_returns_to_author_then_fails_over_then_fails_run():
    run = start_decomposed(
        Verification("judge", max_revision_rounds=1), policy=Policy(max_failover_retries=1)
    )

    def reject_part(author):
        run.complete_task("part-01", author)
        assert run.offers["check-part-01"].excluded == [author]
        run.complete_task("check-part-01", "judge", {"verdict": "disagree", "feedback": "Wrong"})
        return run.effects[0]

    assert reject_part("a").preferred == "a"
    assert reject_part("a").avoided == ["a"]
    assert reject_part("b").preferred == "b"
    assert isinstance(reject_part("b"), base.Fail)


def test_peer_check_is_reserved_for_earlier_solver_and_skipped_on_timeout():
    run = start_decomposed(Verification("peer"))
    run.complete_task("part-01", "a")
    assert run.effects == []
    run.complete_task("part-02", "b")
    assert run.offers["check-part-02"].reserved_for == "a"
    (timer,) = run.list_effects(base.SetTimer)
    run.send_event(base.TimerFired(timer.name))
    assert (run.effects[0], list(run.offers)) == (base.Withdraw("check-part-02"), ["merge"])
    assert run.send_event(base.TimerFired(timer.name)) == []
