from msgspec.structs import replace

from covey.hub.modes import base, pipeline, steps
from covey.hubclient.runs import PlanPart
from tests.hub.modes.steps.driver import ModeDriver

PLAN = [PlanPart("Draft", number=1), PlanPart("Edit", number=2)]


def test_each_step_reads_previous_output_and_last_is_answer():
    run = ModeDriver(pipeline.MODE, plan=PLAN)
    assert list(run.offers) == ["step-01"]
    first = run.complete_task("step-01", "a")
    assert run.offers["step-02"].inputs == [first]
    last = run.complete_task("step-02", "b")
    assert run.answer.work.submission_id == last
    assert run.percentages == {("contributor", "a"): 45, ("contributor", "b"): 45, ("aggregator", "b"): 10}


def test_steps_are_sorted_by_dependency():
    run = ModeDriver(pipeline.MODE, plan=[replace(PLAN[0], depends_on=[2]), PLAN[1]])
    assert run.offers["step-01"].title == "Edit"


def test_rejected_answer_repeats_only_last_step():
    run = ModeDriver(pipeline.MODE, plan=PLAN)
    run.complete_task("step-01", "a")
    run.complete_task("step-02", "b")
    run.send_event(base.SentBack("Again"))
    assert {key: offer.feedback for key, offer in run.offers.items()} == {"step-02": "Again"}
    run.complete_task("step-02", "c")
    assert {node_id for _, node_id in run.percentages} == {"a", "c"}


def test_failed_step_ends_run():
    assert ModeDriver(pipeline.MODE, plan=PLAN).send_event(base.Failed("step-01")) == [
        steps.FAILOVERS_EXHAUSTED
    ]
