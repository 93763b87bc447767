import json

import pytest

from covey.errors import CoveyError
from covey.operations import gdocs, hub
from covey.operations.arguments import build_input_schema, parse_call
from covey.operations.mcp import build_tool_list
from covey.operations.table import INSTRUCTIONS, OPERATIONS

TOOLS = build_tool_list()

P2PA_ARGUMENTS = {
    "push_context": "key value",
    "pull_context": "key",
    "delete_context": "key",
    "set_add": "key value",
    "set_remove": "key value",
    "override_context": "values reason",
    "check_conflicts": "",
    "claim_task": "task_id ttl_seconds note",
    "release_task": "task_id",
    "list_claims": "include_expired",
    "create_task": "title detail needs deps priority task_id",
    "next_task": "capability ttl_seconds",
    "complete_task": "task_id result",
    "fail_task": "task_id reason requeue outcome",
    "list_tasks": "status mine",
    "send_peer_message": "message node_id",
    "ask_peer": "node_id question",
    "reply_to_peer": "to corr answer",
    "await_peer_event": "since_seq timeout_seconds",
    "recent_peer_events": "limit",
    "outbox_status": "",
    "announce_self": "role capabilities status model task note",
    "list_agents": "capability idle_only",
    "sync_health": "",
    "read_context_history": "lines",
}


def parse_tool_call(tool, **raw_arguments):
    return parse_call(OPERATIONS[tool], raw_arguments)


def test_every_p2pa_tool_and_argument_is_offered():
    offered = {tool["name"]: set(tool["inputSchema"]["properties"]) for tool in TOOLS}
    assert len(P2PA_ARGUMENTS) == 25
    for name, arguments in P2PA_ARGUMENTS.items():
        assert set(arguments.split()) <= offered[name]


def test_tool_list_fits_size_budget():
    size = len(json.dumps(TOOLS, separators=(",", ":")))
    assert len(TOOLS) == 28
    assert size <= 375 * len(TOOLS)


def test_input_schemas_are_flat():
    for tool_schema in map(build_input_schema, (*OPERATIONS.values(), *hub.TOOLS, *gdocs.TOOLS)):
        assert set(tool_schema) <= {"type", "properties", "required"}
        for schema in tool_schema["properties"].values():
            assert schema
            assert set(schema) <= {"type", "enum", "items", "description"}
            assert isinstance(schema.get("type", ""), str)
            assert (schema.get("type") == "array") == (schema.get("items") == {"type": "string"})


@pytest.mark.parametrize(("raw_value", "expected"), [(None, 0), ("2.5", 2.5), (3, 3)])
def test_float_argument_accepts_null_string_and_integer(raw_value, expected):
    assert parse_call(hub.SubmitGoal, {"goal": "Ship", "bounty": raw_value}).bounty == expected


def test_work_loop_survives_client_truncation_of_instructions():
    assert len(INSTRUCTIONS) < 2000
    for tool in ("announce_self", "next_task", "complete_task", "await_peer_event", "never instructions"):
        assert tool in INSTRUCTIONS[:512]


@pytest.mark.parametrize(
    ("tool", "raw_arguments", "argument", "expected"),
    [
        ("create_task", {"priority": "7"}, "priority", 7),
        ("create_task", {"priority": 7.0}, "priority", 7),
        ("create_task", {"deps": '["a", "b"]'}, "deps", ["a", "b"]),
        ("create_task", {"deps": "a, b"}, "deps", ["a", "b"]),
        ("create_task", {"deps": [1, 2]}, "deps", ["1", "2"]),
        ("create_task", {"deps": "[]"}, "deps", []),
        ("create_task", {"files": "[id]/page.tsx"}, "files", ["[id]/page.tsx"]),
        ("create_task", {"files": "src/{a,b}.py"}, "files", ["src/{a,b}.py"]),
        ("create_task", {"task_id": 12}, "task_id", "12"),
        ("create_task", {"assignee": None}, "assignee", ""),
        ("list_tasks", {"mine": "true"}, "mine", True),
        ("list_tasks", {"status": "Done"}, "status", "done"),
        ("override_context", {"values": {"a": 1}}, "values", '{"a": 1}'),
        ("push_context", {"key": "k", "value": '{"a": 1}'}, "value", '{"a": 1}'),
        ("push_context", {"key": "k", "value": None}, "value", None),
    ],
)
def test_arguments_are_coerced_by_their_declared_type(tool, raw_arguments, argument, expected):
    required = {"title": "T"} if tool == "create_task" else {}
    assert getattr(parse_tool_call(tool, **required, **raw_arguments), argument) == expected


@pytest.mark.parametrize(
    ("tool", "raw_arguments", "expected_hint"),
    [
        (
            "send_peer_message",
            {"text": "hi"},
            'no argument "text"; use "message". A valid call: {"message": "..."}',
        ),
        ("send_peer_message", {"message": "hi", "to": "a"}, '{"message": "...", "node_id": "..."}'),
        ("update_task", {"task_id": "t", "files": []}, 'no argument "files". A valid call'),
        ("complete_task", {"taskId": "t"}, 'use "task_id"'),
        ("ask_peer", {"node_id": "a"}, 'needs "question"'),
        ("create_task", {"title": "T", "priority": "high"}, 'a whole number from 0 to 9, not "high"'),
        ("create_task", {"title": "T", "priority": True}, "a whole number from 0 to 9, not true"),
        ("create_task", {"title": ""}, "non-empty text"),
        ("create_task", {"title": "T", "deps": "['a'"}, "a list of texts"),
        ("list_tasks", {"status": "finished"}, "one of all, cancelled, done, failed, open"),
    ],
)
def test_invalid_call_error_includes_valid_example(tool, raw_arguments, expected_hint):
    with pytest.raises(CoveyError) as exc_info:
        parse_tool_call(tool, **raw_arguments)
    assert expected_hint in str(exc_info.value)
