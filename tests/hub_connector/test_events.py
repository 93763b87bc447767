import pytest

from covey.hub import events as hub_events
from covey.hub_connector import events
from covey.hubclient.events import EventView
from covey.hubclient.runs import Moment

TASK_FIELDS = hub_events.TaskFields(
    task_id="t1", parent_task_id=None, title="Parse", role="builder", signals="", bounty_amount=1.0
)
FAILOVER = hub_events.TaskFailedOver(**TASK_FIELDS, node_id="n1", reason="timeout")


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (
            hub_events.TaskAnnounced(**TASK_FIELDS, announcement="task_available"),
            events.TaskOffered("t1", "Parse", "builder"),
        ),
        (hub_events.TaskPushed(**TASK_FIELDS, assignment_id="a1", expires_at=""), events.TaskAssigned("a1")),
        (FAILOVER, events.AssignmentRevoked()),
        (hub_events.RunCancelled("t1", None), events.AssignmentRevoked()),
        (hub_events.NodePresumedGone(), events.SeatExpired()),
        (hub_events.TeamDissolved(task_id="t1", team_id="t1"), events.TeamChanged()),
        (hub_events.DirectMessageSent("n2", "hi"), events.Notice('{"content":"hi"}', None, "n2")),
    ],
)
def test_seat_decodes_event_that_hub_encodes(sent, expected):
    event_type, payload = hub_events.encode_event(sent)
    event = EventView("e1", 1, event_type, payload | {"future_id": 1}, "normal", "", None)
    assert events.decode_seat_event(event) == expected


@pytest.mark.parametrize(
    ("sent", "expected"),
    [(FAILOVER, events.Failover("Parse", "timeout")), (hub_events.PlanReady("t1"), None)],
)
def test_decode_failover_ignores_other_event_types(sent, expected):
    assert events.decode_failover(Moment(1, "", "building", *hub_events.encode_event(sent))) == expected
