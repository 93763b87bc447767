import asyncio

import pytest

from covey.gdocs.steering import get_steering, set_steering
from covey.gdocs.sync import DocumentSync
from tests.gdocs.fake_google import HttpError
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.anyio


async def poll_and_get_steering(member, editor):
    sync = DocumentSync(member.node, editor)
    await sync.poll_once()
    assert sync.last_error is None
    return get_steering(member.node)


async def test_latest_of_document_and_command_sets_steering(cluster, editor, fake_document):
    member = cluster.add_member("laptop")
    set_steering(member.node, "From the terminal", "command")
    assert (await poll_and_get_steering(member, editor)).text == "From the terminal"

    fake_document.type_text("## HUMAN directives\n", "Tests first — then docs")
    steering = await poll_and_get_steering(member, editor)
    assert (steering.text, steering.origin) == ("Tests first — then docs", "document")
    assert steering.value["docRevision"] == "a25f18b52dfd8a15"

    set_steering(member.node, "Stop", "command")
    await member.restart()
    fake_document.type_text("Mission", " control")
    assert (await poll_and_get_steering(member, editor)).text == "Stop"

    fake_document.type_text("then docs", "\vthen ship")
    assert (await poll_and_get_steering(member, editor)).text == "Tests first — then docs\nthen ship"
    fake_document.delete_text("Tests first — then docs\vthen ship")
    assert (await poll_and_get_steering(member, editor)).text == ""


def raise_unavailable():
    raise HttpError(503)


@pytest.mark.parametrize("failure_mode", ["heading", "limit is 16,000", "503"])
async def test_failed_poll_keeps_directives_and_records_error(
    cluster, fake_google, editor, fake_document, failure_mode
):
    member = cluster.add_member("laptop")
    fake_document.type_text("## HUMAN directives\n", "Go")
    await (sync := DocumentSync(member.node, editor)).poll_once()
    if failure_mode == "heading":
        fake_document.delete_text("## HUMAN directives")
    elif failure_mode == "503":
        fake_google.before_call["documents.get"] = raise_unavailable
    else:
        fake_document.type_text("Go", "o" * 16_000)
    await sync.poll_once()
    assert failure_mode in str(sync.last_error)
    assert get_steering(member.node).text == "Go"


async def test_poll_loop_does_not_apply_half_typed_directive(cluster, fake_google, editor, fake_document):
    member, steering_texts = cluster.add_member("laptop", doc_poll_ms=1000), set()
    fake_document.type_text("## HUMAN directives\n", "Rules:")
    keystrokes = [("Rules:", ""), ("Rules:", " delete"), (" delete", " nothing")]

    def type_before_read():
        if keystrokes:
            fake_document.type_text(*keystrokes.pop(0))

    fake_google.before_call["documents.get"] = type_before_read
    member.node.state.replica.watch_prefix(
        "steering", lambda change: steering_texts.add(change.op.entry.value["text"])
    )
    poll_task = asyncio.create_task(DocumentSync(member.node, editor).run_poll_loop())
    try:
        await wait_until_async(lambda: "Rules: delete nothing" in steering_texts)
    finally:
        poll_task.cancel()
    assert steering_texts == {"Rules:", "Rules: delete nothing"}
