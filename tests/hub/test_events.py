"""The JSON form of events, which clients and stored rows depend on."""

from types import SimpleNamespace

import pytest

from covey.hub import events

TASK_FIELDS = events.TaskFields(
    task_id="run-1", parent_task_id="run", title="Part", role="solver", signals="", bounty_amount=2
)
TEAM_IDS = events.TeamIds(task_id="run", team_id="run", session_id="run")


@pytest.mark.parametrize(
    ("event", "expected_type", "expected_payload"),
    [
        (events.PhaseChanged("run", "open"), "phase_changed", {"task_id": "run", "phase": "open"}),
        (
            events.PhaseChanged("run", "settled", reason=None),
            "phase_changed",
            {"task_id": "run", "phase": "settled", "reason": None},
        ),
        (events.ChatReplied("run", "plan"), "chat_reply", {"task_id": "run", "type": "plan"}),
        (events.NodePresumedGone(), "presumed_gone", {}),
        (events.TaskAnnounced(**TASK_FIELDS, announcement="revision_needed"), "revision_needed", TASK_FIELDS),
        (
            events.TaskPushed(**TASK_FIELDS, assignment_id="work", expires_at="2027"),
            "work_assigned",
            TASK_FIELDS | {"assignment_id": "work", "expiresAt": "2027"},
        ),
        (
            events.TaskFailedOver(**TASK_FIELDS, node_id="node", reason="", failover_count=1),
            "subtask_failover",
            TASK_FIELDS | {"node_id": "node", "reason": "", "failoverRetries": 1},
        ),
        (
            events.MemberLeft("node", **TEAM_IDS),
            "session_message",
            TEAM_IDS | {"from_node_id": "node", "msg_type": "left"},
        ),
        (
            events.PeerMessageSent("node", {"text": "\ud800"}, **TEAM_IDS),
            "peer_message",
            TEAM_IDS | {"from_node_id": "node", "message": {"text": "\ud800"}},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_event_encodes_to_documented_json(event, expected_type, expected_payload):
    assert events.encode_event(event) == (expected_type, expected_payload)


def test_decode_event_returns_only_matching_type():
    event = events.ReviewCompleted("run", 2, {"run-1": 80})
    event_type, payload = events.encode_event(event)
    stored = SimpleNamespace(type=event_type, payload=payload)
    assert events.decode_event(stored, events.ReviewCompleted) == event
    assert events.decode_event(stored, events.PhaseChanged) is None
