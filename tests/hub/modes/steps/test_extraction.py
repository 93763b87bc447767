from covey.hub.modes import base, extraction
from tests.hub.modes.steps.driver import ModeDriver


def test_result_is_stored_as_graph_without_lessons():
    run = ModeDriver(extraction.MODE)
    assert (run.offers["extract"].thinking, run.offers["extract"].housekeeping) == (True, True)
    entity = {"name": "Redis", "description": "A cache"}
    run.complete_task("extract", "hub", {"entities": [entity], "relations": [], "lessons": ["Unrequested"]})
    (close,) = run.effects
    assert ([entity.name for entity in close.learnt.entities], close.learnt.lessons) == (["Redis"], [])


def test_failure_closes_run_with_nothing_learnt():
    assert ModeDriver(extraction.MODE).send_event(base.Failed("extract")) == [base.Close()]
