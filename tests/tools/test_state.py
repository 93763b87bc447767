import json
import re

import pytest

from covey.node.state import document
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio


def make_nested_list(depth):
    return 1 if depth == 0 else [make_nested_list(depth - 1)]


@pytest.fixture
async def agent(cluster):
    return cluster.add_member("solo").create_agent()


@pytest.mark.parametrize(
    "value", [None, 0, False, [], {"a": [1.5, "é😀"]}, make_nested_list(31), 1e21, 10**21]
)
async def test_value_round_trips(agent, value):
    await agent.push_context(key="k", value=value)
    assert json.loads(await agent.call_for_data("pull_context", key="k")) == value


@pytest.mark.parametrize("text", ["", "12", '{"a": 1}', "two\n\nlines"])
async def test_string_is_not_parsed_as_json(agent, text):
    await agent.push_context(key="k", value=text)
    assert await agent.call_for_data("pull_context", key="k") == text
    assert await agent.get_document() == {"k": text}


@pytest.mark.parametrize(
    ("key", "value", "expected_error"),
    [
        ("k", "x" * 70_000, "limit is 65,536"),
        ("k", make_nested_list(32), "nested too deeply"),
        ("k", {"id": 2**53 + 1}, "Send it as a string"),
        ("k", float("nan"), "Send it as a string"),
        ("my key", 1, "no spaces"),
        ("k\n", 1, "cannot be a key"),
        ("__proto__", 1, "reserved"),
        ("@task/t", 1, "Covey's own"),
        ("@covey/task/t/title", 1, "Covey's own"),
    ],
    ids=lambda given: str(given)[:20],
)
async def test_invalid_write_is_rejected_without_changes(agent, key, value, expected_error):
    await agent.push_context(key="k", value="before")
    for tool in (agent.push_context, agent.set_add):
        with pytest.raises(ToolError, match=expected_error):
            await tool(key=key, value=value)
    assert await agent.get_document() == {"k": "before"}


async def test_deleted_key_cannot_be_read_or_deleted_again(agent):
    await agent.push_context(key="k", value=1)
    await agent.delete_context(key="k")
    for tool in (agent.pull_context, agent.delete_context):
        with pytest.raises(ToolError, match='No key "k"'):
            await tool(key="k")
    assert (await agent.sync_health())["keys"] == 0


async def test_set_deduplicates_values_and_replaces_plain_value(agent):
    await agent.push_context(key="s", value="plain")
    for value in ({"a": 1, "b": 2}, "x", {"b": 2, "a": 1.0}):
        reply = await agent.set_add(key="s", value=value)
    assert "2 elements" in reply
    await agent.set_remove(key="s", value="x")
    with pytest.raises(ToolError, match="no element"):
        await agent.set_remove(key="s", value="x")
    assert await agent.get_document() == {"s": [{"a": 1, "b": 2}]}


async def test_override_is_atomic_and_clears_conflicts(cluster):
    first, second = await cluster.add_connected_members("one", "other")
    ada, bob = first.create_agent("ada"), second.create_agent("bob")
    await ada.push_context(key="plan", value="A")
    await cluster.advance_time()
    await bob.push_context(key="plan", value="B")
    await cluster.advance_time()
    (conflict,) = json.loads(await ada.call_for_data("check_conflicts"))
    assert (conflict["key"], conflict["previousNode"], conflict["winningValue"]) == ("plan", first.id, "B")

    with pytest.raises(ToolError, match="cannot be a key"):
        await ada.override_context(values='{"plan": "C", "bad key": 1}')
    assert await ada.get_document() == {"plan": "B"}
    await ada.override_context(values='{"plan": "C", "_version": 2, "owner": "ada"}', reason="agreed")
    assert await ada.get_document() == {"owner": "ada", "plan": "C"}
    assert "No conflicts" in await ada.check_conflicts()


async def test_large_document_and_value_are_paginated(agent):
    values = {f"notes/{number:04}": "é" * 40 for number in range(400)}
    long_text = "".join(f"{number}😀" for number in range(9000))
    await agent.override_context(values=json.dumps(values | {"other": 1, "report": long_text}))

    async def iter_pages(**arguments):
        while True:
            text = await agent.call_tool("pull_context", **arguments)
            assert len(text.encode()) < 8000
            notice, _, data = text.partition("\n\n")
            yield data
            if not (cursor := re.search(r'cursor="(.+?)"', notice)):
                return
            arguments["cursor"] = cursor[1]

    assert {k: v async for page in iter_pages(prefix="notes/") for k, v in json.loads(page).items()} == values
    assert "".join([page async for page in iter_pages(key="report")]) == long_text
    assert "pull_context(key='report')" in (await agent.get_document(prefix="rep"))["report"]


async def test_key_limit_rejects_new_keys_but_allows_updates(agent, monkeypatch):
    monkeypatch.setattr(document, "MAX_KEYS", 2)
    await agent.override_context(values={"a": 1, "b": 1})
    with pytest.raises(ToolError, match="the limit is 2"):
        await agent.push_context(key="c", value=1)
    await agent.push_context(key="a", value=2)
    await agent.delete_context(key="b")
    await agent.push_context(key="c", value=1)
    assert await agent.get_document() == {"a": 2, "c": 1}
