from covey.hub.modes import base, pdri, steps
from covey.hubclient.accounts import Policy
from covey.hubclient.runs import PlanDecision, PlanPart
from tests.hub.modes.steps.driver import MERGED, RUN_ID, ModeDriver, make_scores

PLAN = [PlanPart("First", number=1), PlanPart("Second", weight=3, number=2, depends_on=[1])]


def start_built(**terms):
    run = ModeDriver(pdri.MODE, plan=PLAN, planner="planner", **terms)
    run.complete_task("part-01", "a")
    run.complete_task("part-02", "b")
    return run


def test_dependent_part_is_offered_with_result_of_its_dependency():
    run = ModeDriver(pdri.MODE, plan=PLAN)
    assert list(run.offers) == ["part-01"]
    assert [draft.task.key for draft in run.list_effects(base.Draft)] == ["part-02"]
    first = run.complete_task("part-01", "a")
    assert run.offers["part-02"].inputs == [first]


def test_plan_waits_for_confirmation_and_feedback_replans():
    run = ModeDriver(pdri.MODE, confirm_plan=True)
    run.complete_task("plan", "planner", {"subtasks": [{"title": "A"}, {"title": "B"}]})
    assert run.effects == [base.SetPhase("confirming")]
    run.send_command(PlanDecision(RUN_ID, feedback="Shorter"))
    assert run.offers["plan"].feedback == "Shorter"
    run.send_command(PlanDecision(RUN_ID))
    assert list(run.offers) == ["part-01", "part-02"]


def test_only_part_below_threshold_is_reworked():
    run = start_built(approval="supervised")
    assert run.offers["review-1"].avoided == ["a", "b"]
    run.complete_task("review-1", "r", make_scores({"part-01": 70, "part-02": 69}))
    assert (list(run.offers), run.report.iteration) == (["part-02"], 2)
    assert "Fix part-02." in run.offers["part-02"].feedback
    run.complete_task("part-02", "c")
    run.complete_task("review-2", "r", make_scores({"part-02": 90}))
    run.complete_task("merge", "m", MERGED)
    assert (run.answer.review_score, run.answer.needs_acceptance) == (80, False)
    assert run.percentages == {
        ("planner", "planner"): 5,
        ("builder", "a"): 20,
        ("builder", "c"): 60,
        ("reviewer", "r"): 5,
        ("aggregator", "m"): 10,
    }


def test_best_attempt_is_merged_and_needs_acceptance_when_iterations_run_out():
    run = start_built(approval="autonomous", policy=Policy(max_iterations=2))
    first_attempts = run.offers["review-1"].inputs
    run.complete_task("review-1", "r", make_scores({"part-01": 90, "part-02": 60}))
    run.complete_task("part-02", "c")
    run.complete_task("review-2", "r", make_scores({"part-02": 10}))
    assert run.offers["merge"].inputs == first_attempts
    run.complete_task("merge", "m", MERGED)
    assert run.answer.needs_acceptance


def test_self_review_does_not_count_as_supervision():
    run = start_built(approval="supervised")
    run.complete_task("review-1", "a", make_scores({"part-01": 100, "part-02": 100}))
    run.complete_task("merge", "m", MERGED)
    assert (run.report.independent, run.answer.needs_acceptance) == (False, True)


def test_failed_review_still_merges_but_failed_merge_ends_run():
    run = start_built()
    run.send_event(base.Failed("review-1"))
    assert list(run.offers) == ["merge"]
    assert run.send_event(base.Failed("merge")) == [steps.FAILOVERS_EXHAUSTED]
