import pytest

from covey.hub.modes import base, sealed
from tests.hub.modes.steps.driver import ModeDriver


def start_partitioned():
    run = ModeDriver(sealed.MODE)
    run.send_command(sealed.BlobsPartitioned("tool", {"part1": ["x", "y", "z"], "part2": ["w"]}))
    return run


def test_parts_advertise_their_share_of_blobs_after_fee():
    assert [offer.weight for offer in start_partitioned().offers.values()] == [0.675, 0.225]


def test_part_completed_without_results_is_reoffered_to_other_nodes():
    run = start_partitioned()
    run.complete_task("part1", "a")
    assert run.effects == [base.Offer(key="part1", excluded=["a"])]


@pytest.mark.parametrize("is_completed_by_worker", [True, False])
def test_answer_waits_for_claimed_part_or_grace_period(is_completed_by_worker):
    run = start_partitioned()
    assert run.send_command(sealed.SubtaskExecuted("part1", is_claimed=True)) == []
    assert run.send_command(sealed.SubtaskExecuted("part2", is_claimed=False)) == [base.Withdraw("part2")]
    (timer,) = run.send_command(sealed.ResultsIndexed(run.make_work("hub"), 4, {"a": 2}))
    if is_completed_by_worker:
        run.complete_task("part1", "a")
    else:
        run.send_event(base.TimerFired(timer.name))
    assert {node_id: part for (_, node_id), part in run.percentages.items()} == {"a": 45, None: 55}
