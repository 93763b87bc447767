import pytest
from msgspec.structs import replace

from covey.hub import events
from covey.hub.errors import ApiError
from covey.hub.modes import base, chat
from covey.hubclient.runs import PlanPart
from tests.hub.modes.steps.driver import RUN_ID, ModeDriver

CLARIFICATION = {"type": "clarify", "content": "Which one?"}


def test_conversation_alternates_until_plan_is_confirmed():
    run = ModeDriver(chat.MODE)
    run.complete_task("turn-1", "a", CLARIFICATION)
    assert base.NotifyOwner(events.ChatReplied(RUN_ID)) in run.effects
    run.send_command(chat.UserMessage("The blue one"))
    assert all(text in run.offers["turn-3"].context for text in ("Brief", "Which one?", "The blue one"))
    run.complete_task("turn-3", "b", {"type": "plan", "content": "Plan", "subtasks": [{"title": "Paint"}]})
    assert (run.state.planner, run.state.turns[-1].subtasks) == ("b", [PlanPart("Paint", number=1)])
    assert run.send_command(chat.Confirmed("goal")) == [base.Close()]


def test_message_is_rejected_while_reply_is_pending():
    with pytest.raises(ApiError) as raised:
        ModeDriver(chat.MODE).send_command(chat.UserMessage("More"))
    assert raised.value.code == "reply_pending"


def test_each_turn_shows_its_own_charge_and_failure_keeps_conversation_open():
    run = ModeDriver(chat.MODE)
    run.goal = replace(run.goal, model_cents=100)
    run.complete_task("turn-1", "a", CLARIFICATION)
    run.send_command(chat.UserMessage("More"))
    run.goal = replace(run.goal, model_cents=350)
    run.send_event(base.Failed("turn-3"))
    assert [(turn.type, turn.credits_charged) for turn in run.state.turns[1::2]] == [
        ("clarify", 1),
        ("error", 2.5),
    ]
    assert not run.state.is_reply_pending
