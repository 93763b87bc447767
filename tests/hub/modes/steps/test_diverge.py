from covey.hub.modes import base, diverge, steps
from tests.hub.modes.steps.driver import MERGED, ModeDriver, make_scores


def test_answers_are_blind_then_paid_by_rank():
    run = ModeDriver(diverge.MODE, team=["a", "b"], approval="supervised")
    assert base.SetPhase(base.BLIND_PHASE) in run.effects
    assert [(offer.preferred, offer.inputs) for offer in run.offers.values()] == [("a", None), ("b", None)]
    run.complete_task("answer-1", "a")
    assert run.effects == []
    run.complete_task("answer-2", "b")
    assert run.offers["merge"].avoided == ["a", "b"]
    run.complete_task("merge", "judge", MERGED | make_scores({"answer-1": 60, "answer-2": 90}))
    assert run.percentages == {("solver", "b"): 60, ("solver", "a"): 30, ("aggregator", "judge"): 10}
    assert (run.report.scores["answer-2"].rank, run.answer.needs_acceptance) == (1, False)


def test_after_timeout_first_answer_is_judged_and_others_are_withdrawn():
    run = ModeDriver(diverge.MODE, team=["a", "b"])
    assert run.send_event(base.TimerFired("converge")) == []
    answer = run.complete_task("answer-2", "b")
    assert (run.list_effects(base.Withdraw), run.offers["merge"].inputs) == (
        [base.Withdraw("answer-1")],
        [answer],
    )


def test_run_fails_only_when_every_solver_has_failed():
    run = ModeDriver(diverge.MODE, team=["a", "b"])
    assert run.send_event(base.Failed("answer-1")) == []
    assert run.send_event(base.Failed("answer-2")) == [steps.FAILOVERS_EXHAUSTED]
