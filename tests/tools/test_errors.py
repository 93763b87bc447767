"""Error codes and details, and advice in the caller's own terms."""

import re
from pathlib import Path

import pytest

from covey.errors import CoveyError
from covey.operations.admin import GetStatus
from covey.operations.table import OPERATIONS

pytestmark = pytest.mark.anyio

PYTHON_REFERENCE = Path(__file__).parents[2] / "docs/reference/python.md"
TOOL_NAME = re.compile("|".join(OPERATIONS))
ERROR_CASES = [
    ("nope", {}, "unknown_tool", {"tool": "nope"}),
    ("status", {}, "unknown_tool", {"tool": "status"}),
    ("list_tasks", {"cursor": "?"}, "invalid_cursor", {}),
    ("list_tasks", {"task_id": "zzzzzzzz"}, "task_not_found", {"task_id": "zzzzzzzz", "suggestion": ""}),
    ("list_tasks", {"task_id": "parsr"}, "task_not_found", {"suggestion": "parser"}),
    ("create_task", {"title": "Other", "task_id": "parser"}, "task_exists", {"status": "open"}),
    ("create_task", {"title": "Other", "task_id": "old"}, "task_exists", {"status": "done"}),
    ("update_task", {"task_id": "old", "priority": 1}, "task_closed", {"task_id": "old"}),
    ("update_task", {"task_id": "parser"}, "invalid_argument", {}),
    ("update_task", {"task_id": "parser", "deps": ["tests"]}, "dependency_cycle", {}),
    ("complete_task", {"task_id": "tests"}, "task_blocked", {"blocked_by": ["parser"]}),
    ("claim_task", {"task_id": "parser"}, "lease_held", {"task_id": "parser"}),
    ("claim_task", {"task_id": "paused"}, "task_paused", {"task_id": "paused"}),
    ("claim_task", {"task_id": "assigned"}, "task_assigned", {"task_id": "assigned"}),
    ("pull_context", {"key": "plan"}, "key_not_found", {"key": "plan"}),
    ("set_remove", {"key": "plan", "value": 1}, "key_not_found", {"key": "plan"}),
    ("send_peer_message", {"message": "Hi", "node_id": "zzzzzz"}, "agent_not_found", {"suggestion": ""}),
]


@pytest.fixture
async def member(cluster):
    member = cluster.add_member("laptop")
    owner = member.create_agent("owner")
    for task_id in ("parser", "old", "paused"):
        await owner.call_tool("create_task", title=task_id, task_id=task_id)
    await owner.call_tool("create_task", title="tests", task_id="tests", deps=["parser"])
    await owner.call_tool("create_task", title="assigned", task_id="assigned", assignee="owner")
    await owner.call_tool("update_task", task_id="paused", paused=True)
    await owner.call_tool("complete_task", task_id="old")
    await owner.call_tool("claim_task", task_id="parser")
    return member


@pytest.mark.parametrize(("tool", "arguments", "code", "details"), ERROR_CASES)
async def test_error_has_documented_code_and_details(member, tool, arguments, code, details):
    with pytest.raises(CoveyError) as raised:
        await member.operations.call_tool(member.create_agent().caller, tool, arguments)
    assert raised.value.code == code
    assert {name: raised.value.details[name] for name in details} == details
    assert f"`{code}`" in PYTHON_REFERENCE.read_text("utf-8")


@pytest.mark.parametrize(("tool", "arguments"), [case[:2] for case in ERROR_CASES if case[0] in OPERATIONS])
async def test_error_for_a_command_names_no_tool(member, tool, arguments):
    with pytest.raises(CoveyError) as raised:
        await member.operations.call_tool(member.create_agent(is_command=True).caller, tool, arguments)
    assert not TOOL_NAME.search(str(raised.value))


@pytest.mark.parametrize(("is_command", "advice"), [(True, "`covey task edit`"), (False, "update_task")])
async def test_warning_keeps_a_task_id_that_is_also_a_tool_name(member, is_command, advice):
    caller = member.create_agent(is_command=is_command).caller
    reply = await member.operations.call_tool(caller, "create_task", {"title": "A", "deps": ["pull_context"]})
    assert reply.result.warnings == [
        f'no task "pull_context" exists. Create it, or correct deps with {advice}.'
    ]


async def test_no_work_reason_omits_the_advice_for_models(member):
    reply = await member.operations.call_tool(member.create_agent().caller, "next_task", {})
    assert reply.result.reason.startswith("No work for you among 4 open tasks")
    assert reply.text == f"{reply.result.reason} Wait with next_task(wait_seconds=45)."


async def test_operation_name_cannot_be_registered_twice(member):
    async def handle_call(call):
        return "first"

    member.operations.register_handler(GetStatus, handle_call)
    with pytest.raises(ValueError, match="already registered"):
        member.operations.register_handler(GetStatus, handle_call)
    assert await member.operations.call_admin_operation("status", {}) == "first"
