import asyncio
import json
import re

import pytest

from covey.node.agents import router
from covey.node.state import journal
from tests.support.p2pa_peer import ScriptedPeer
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio

DAY_MS = 86_400_000


@pytest.fixture
async def team(cluster):
    laptop, desktop = await cluster.add_connected_members("laptop", "desktop")
    agents = laptop.create_agent("ada"), desktop.create_agent("bob"), desktop.create_agent("cy")
    await cluster.advance_time()
    return agents


async def read_message_texts(agent):
    await asyncio.sleep(0.2)
    return [message["text"] for message in await agent.read_messages()]


async def test_every_address_format_resolves(team):
    ada, bob, cy = team
    node = bob.member
    for address in (bob.address, "bob", " Bob ", "desktop/bob", f"{node.key}/bob"):
        await ada.send_peer_message(message="seat", node_id=address)
    for address in (node.id, node.key, "desktop"):
        await ada.send_peer_message(message="node", node_id=address)
    assert await read_message_texts(bob) == ["seat"] * 5 + ["node"] * 3
    assert await read_message_texts(cy) == ["node"] * 3


async def test_unknown_or_ambiguous_address_is_rejected(cluster, team):
    ada, bob, _ = team
    with pytest.raises(ToolError, match=f"Did you mean {bob.address}"):
        await ada.send_peer_message(message="hi", node_id="bobb")
    with pytest.raises(ToolError, match="No agent or node"):
        await ada.send_peer_message(message="hi", node_id="desktop/zed")
    same_name_agent = ada.member.create_agent("bob")
    with pytest.raises(ToolError, match="could mean") as exc_info:
        await ada.send_peer_message(message="hi", node_id="bob")
    assert same_name_agent.address in str(exc_info.value)
    assert (await ada.outbox_status())["pending"] == 0


async def test_broadcast_reaches_everyone_except_sender(team):
    ada, bob, cy = team
    await bob.send_peer_message(message="all")
    assert [await read_message_texts(agent) for agent in (ada, bob, cy)] == [["all"], [], ["all"]]


async def test_messages_are_queued_for_detached_seat_or_next_seat_to_attach(cluster, team):
    ada, bob, cy = team
    desktop = bob.member
    bob.detach_seat()
    cy.detach_seat()
    await cluster.advance_time()
    assert "Queued" in await ada.send_peer_message(message="for bob", node_id="bob")
    await ada.send_peer_message(message="for anyone", node_id="desktop")
    await cluster.advance_time()
    await desktop.restart()
    assert await read_message_texts(desktop.create_agent("worker", is_worker=True)) == []
    assert await read_message_texts(desktop.create_agent("newcomer")) == ["for anyone"]
    assert await read_message_texts(desktop.create_agent("bob")) == ["for bob"]


async def test_reply_is_routed_to_requester_and_first_reply_closes_question(cluster, team):
    ada, bob, cy = team
    other_agent = ada.member.create_agent("bystander")
    corr = (await ada.ask_peer(node_id="desktop", question="Who has the key?"))["corr"]
    await cluster.advance_time()
    assert corr in await cy.announce_self(role="dev")
    (question,) = await bob.read_messages()
    await bob.reply_to_peer(to=question["from"], corr=corr, answer="Me")
    assert corr not in await cy.announce_self(role="dev")
    assert await read_message_texts(cy) == []
    assert f"{bob.address} had already answered" in await cy.reply_to_peer(to="ada", corr=corr, answer="Bob")
    assert await read_message_texts(ada) == ["Me", "Bob"]
    assert await read_message_texts(other_agent) == []


async def test_p2pa_reply_is_routed_by_corr_and_deduplicated(cluster):
    member = cluster.add_member("solo")
    ada, other_agent = member.create_agent("ada"), member.create_agent("bystander")
    p2pa_peer = await ScriptedPeer(member).connect()
    corr = (await ada.ask_peer(node_id="old", question="Ready?"))["corr"]
    for _ in range(2):
        await p2pa_peer.send_frame(
            type="message", id="m1", text="Yes", corr=corr, intent="reply", to=member.key
        )
    await p2pa_peer.send_frame(type="message", id="m2", text="Not for you", to=p2pa_peer.key)
    assert (await read_message_texts(ada), await read_message_texts(other_agent)) == (["Yes"], [])
    assert [ack["ids"] for ack in p2pa_peer.get_received_frames("ack")] == [["m1"], ["m1"]]


async def test_every_result_reports_unread_messages(team):
    _, bob, cy = team
    await cy.send_peer_message(message="psst", node_id="bob")
    assert "1 unread message" in await bob.push_context(key="k", value="v")
    assert "1 unread message" in (await bob.sync_health())["unread"]
    assert await bob.call_for_data("pull_context", key="k") == "v"
    assert (await bob.await_peer_event())["events"][0]["text"] == "psst"
    assert "unread" not in await bob.sync_health()


async def test_full_outbox_rejects_sends_and_delivers_in_order_exactly_once(cluster, team):
    ada, bob, _ = team
    await cluster.disconnect(ada.member, bob.member)
    for number in range(10_000):
        ada.member.node.agents.router.send_message("ada", str(number), bob.caller.actor)
    with pytest.raises(ToolError, match="outbox is full"):
        await ada.send_peer_message(message="one more", node_id="bob")
    await cluster.connect(ada.member, bob.member)
    assert await read_message_texts(bob) == [str(number) for number in range(10_000)]
    assert (await ada.outbox_status())["pending"] == 0


async def test_full_inbox_rejects_local_sender(team, monkeypatch):
    _, _, cy = team
    monkeypatch.setattr(router, "MAX_QUEUED_MESSAGES", 1)
    await cy.send_peer_message(message="1", node_id="bob")
    with pytest.raises(ToolError, match="unread messages"):
        await cy.send_peer_message(message="2", node_id="bob")


async def test_outbox_deletes_message_once_its_recipients_acknowledge(cluster):
    member = cluster.add_member("solo")
    ada = member.create_agent("ada")
    await ada.send_peer_message(message="before any pairing")
    member.trust_peer("absent")
    p2pa_peer = await ScriptedPeer(member).connect()
    await ada.send_peer_message(message="just you", node_id="old")
    await cluster.advance_time()
    (message,) = p2pa_peer.get_received_frames("message")
    assert (message["text"], message["to"]) == ("just you", p2pa_peer.key)
    await p2pa_peer.send_frame(type="ack", ids=[message["id"]])
    await member.restart()
    assert (await member.create_agent("ada").outbox_status())["pending"] == 0


async def test_sender_is_notified_of_expired_message(cluster):
    member = cluster.add_member("solo")
    member.trust_peer("absent")
    ada = member.create_agent("ada")
    await ada.send_peer_message(message="anyone there?", node_id="absent")
    member.clock_offset_ms = 7 * DAY_MS + 1000
    await cluster.advance_time(11 * 60)
    (notice,) = await ada.read_messages()
    assert (notice["kind"], "anyone there?" in notice["text"]) == ("message_expired", True)
    report = await ada.outbox_status()
    assert (report["pending"], report["dropped"]) == (0, 1)


async def test_long_message_is_paginated_and_oversized_message_is_rejected(cluster, team):
    ada, bob, _ = team
    with pytest.raises(ToolError, match="too long to send"):
        await ada.send_peer_message(message="x" * 1_048_576, node_id="bob")
    full_text = "".join(f'"{number}é\n' for number in range(90_000))
    await ada.send_peer_message(message=full_text, node_id="bob")
    await cluster.advance_time()
    (event,) = await bob.read_messages()
    assert len(json.dumps(event, ensure_ascii=False).encode()) < 8000
    received_text, more_hint = event["text"], event["more"]
    while cursor := re.search(r"""cursor=['"](.+?)['"]""", more_hint):
        more_hint, _, page = (await bob.call_tool("recent_peer_events", cursor=cursor[1])).partition("\n\n")
        received_text += page
    assert received_text == full_text


async def test_journal_trimming_does_not_drop_unread_messages(team, monkeypatch):
    _, bob, cy = team
    monkeypatch.setattr(journal, "MAX_RETAINED_ENTRIES", 10)
    await cy.send_peer_message(message="still here", node_id="bob")
    for number in range(50):
        await cy.push_context(key="k", value=number)
    bob.member.node.state.journal.trim_entries(last_archived_seq=10**9)
    result = await bob.await_peer_event(since_seq=0)
    assert result["events"][0]["text"] == "still here"
    assert result["missedEvents"] > 40


async def test_event_cursor_covers_all_events_across_restart(team):
    _, bob, cy = team
    cursor = int(re.search(r"since_seq=(\d+)", await bob.await_peer_event(timeout_seconds=1))[1])
    for number in range(150):
        await cy.push_context(key=f"k{number}", value=1)
    await bob.push_context(key="own", value="raises no event for its writer")
    await bob.member.restart()
    keys = []
    while isinstance(result := await bob.await_peer_event(since_seq=cursor, timeout_seconds=1), dict):
        keys += [key for event in result["events"] for key in event["keys"]]
        cursor = result["nextCursor"]
    assert keys == [f"k{number}" for number in range(150)]
