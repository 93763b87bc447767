from covey.hub import events
from covey.hub.db.tables import DeliberationRules
from covey.hub.modes import base, deliberation
from tests.hub.modes.steps.driver import MERGED, RUN_ID, ModeDriver

ANALYSIS = {"reasoning": "Because", "confidence": 1, "conclusion": "Yes"}
SYNTHESIS = MERGED | {"consensus": [], "dissent": [], "insights": ["Insight"]}


def complete_round(run, number, stance):
    for index, node_id in enumerate("ab", 1):
        run.complete_task(f"round-{number}-analysis-{index}", node_id, ANALYSIS)
    assert [len(offer.inputs) for offer in run.offers.values()] == [2, 2]
    for index, node_id in enumerate("ab", 1):
        run.complete_task(f"round-{number}-critique-1-{index}", node_id, ANALYSIS | {"dialog_type": stance})
    return run.complete_task(f"round-{number}-synthesis", "m", SYNTHESIS)


def test_disagreement_starts_another_round_and_agreement_ends_run():
    run = ModeDriver(deliberation.MODE, team=["a", "b"])
    synthesis = complete_round(run, 1, "disagree")
    assert run.offers["round-2-analysis-1"].inputs == [synthesis]
    complete_round(run, 2, "agree")
    assert [summary.convergence for summary in run.report.rounds] == [0, 1]
    assert run.effects[0] == base.Notify(events.DeliberationCompleted(RUN_ID, 1), ["a", "b"])
    assert run.percentages == {("contributor", "a"): 45, ("contributor", "b"): 45, ("aggregator", "m"): 10}
    assert run.answer.learnt.lessons == ["Insight"]


def test_last_round_answers_without_convergence():
    run = ModeDriver(deliberation.MODE, team=["a", "b"], deliberation=DeliberationRules(max_rounds=1))
    complete_round(run, 1, "challenge")
    assert run.answer.text == "Merged"


def test_timeout_drops_silent_participant_and_stale_timer_is_ignored():
    run = ModeDriver(deliberation.MODE, team=["a", "b"])
    run.complete_task("round-1-analysis-2", "b", ANALYSIS)
    run.send_event(base.TimerFired("round-1-analysis"))
    assert run.effects[0] == base.Withdraw("round-1-analysis-1")
    assert [offer.preferred for offer in run.offers.values()] == ["b"]
    assert run.send_event(base.TimerFired("round-1-analysis")) == []


def test_timeout_without_any_analysis_fails_run():
    (effect,) = ModeDriver(deliberation.MODE, team=["a", "b"]).send_event(base.TimerFired("round-1-analysis"))
    assert isinstance(effect, base.Fail)


def test_repeated_stances_add_no_weight():
    stances = [*[deliberation.Stance("agree", 1, "a")] * 4, deliberation.Stance("disagree", 1, "b")]
    assert deliberation.compute_convergence(stances) == 0.5
