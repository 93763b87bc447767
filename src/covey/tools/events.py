"""The tools that read events and messages."""

import asyncio
import contextlib
import heapq
import itertools
import re
from collections.abc import Iterable, Iterator

from covey.concurrency.notifier import compute_deadline
from covey.errors import CoveyError
from covey.node.agents.inbox import NumberedEntry
from covey.node.node import Node
from covey.node.state.journal import JournalEntry
from covey.operations import table
from covey.operations.results import Event, Events
from covey.protocol.canonical_json import replace_surrogates
from covey.protocol.hlc import format_iso
from covey.protocol.identity import get_fingerprint
from covey.protocol.presence import Activity
from covey.tools.call_context import UNLIMITED_BYTES, UNTRUSTED_TEXT_NOTICE, Caller, Reply
from covey.tools.pagination import fill_page, make_cursor_error, paginate_text, parse_offset, truncate_text

_MAX_EVENT_TEXT_BYTES = 2_000
_REPLY_WAIT_DELAY_SECONDS = 1
_MESSAGE_CURSOR = re.compile(r"message([0-9]{1,15}):([0-9]{1,9})")
_KINDS_WITH_KEYS = frozenset({"state", "task_updated", "files_reserved", "files_released", "files_conflict"})
_PAGINATED_KINDS = frozenset({"message", "hub"})
_KINDS_WHOSE_ACTOR_IS_HOLDER = frozenset({"claim", "release", "presence", "task_done", "task_failed"})


async def await_peer_event(node: Node, caller: Caller, call: table.AwaitPeerEvent) -> Reply[Events]:
    deadline, latest_seq = compute_deadline(call.timeout_seconds), node.state.journal.last_seq
    # A cursor from a database that has since been deleted or restored may be ahead of this one.
    since = latest_seq if call.since_seq is None else min(call.since_seq, latest_seq)
    missed_count = node.state.journal.count_trimmed_after(since)
    with _show_awaited_reply(node, caller):
        while True:
            page, next_event = _build_event_page(
                _iter_new_events(node, caller, since, mail_only=call.mail_only), caller
            )
            if page or not await node.state.journal.notifier.wait(deadline):
                break
    cursor = max(since, page[-1].seq) if next_event else node.state.journal.last_seq
    result = Events(
        events=page, next_cursor=cursor, missed_events=missed_count, note_on_content=UNTRUSTED_TEXT_NOTICE
    )
    if not page:
        result.next_cursor = cursor = max(
            since, node.state.journal.last_seq if call.mail_only else _get_timeout_cursor(node, caller, since)
        )
        return Reply(
            result,
            f"No events in {call.timeout_seconds} s. To keep waiting, call again with since_seq={cursor}.",
        )
    notes = [
        "Older events are gone, but no mail is: read the state afresh." if missed_count else "",
        f"More are waiting: call again with since_seq={cursor}." if next_event else "",
        "Answer each ask with reply_to_peer(to=address, corr)."
        if any(e.intent == "ask" for e in page)
        else "",
    ]
    result.note = " ".join(filter(None, notes))
    if next_event and caller.max_list_bytes != UNLIMITED_BYTES:
        result.cursor = str(cursor)
    return _build_events_reply(node, caller, result)


@contextlib.contextmanager
def _show_awaited_reply(node: Node, caller: Caller) -> Iterator[None]:
    """Show the seat of `caller` as waiting for the reply to its last question, unless that comes promptly."""
    question, seats = caller.last_question, node.agents.seats
    if question is None or caller.seat not in seats.attached:
        yield
        return
    previous = seats.known[caller.seat].activity
    activity = Activity("reply", node.now(), str(question.recipient))

    def show_wait() -> None:
        if any(
            mail.corr == question.corr for _, mail in node.agents.inbox.iter_after(caller.seat, question.seq)
        ):
            caller.last_question = None
        else:
            with contextlib.suppress(CoveyError):
                seats.set_activity(caller.seat, activity)

    timer = asyncio.get_running_loop().call_later(_REPLY_WAIT_DELAY_SECONDS, show_wait)
    try:
        yield
    finally:
        timer.cancel()
        if seats.known[caller.seat].activity == activity:
            with contextlib.suppress(CoveyError):
                seats.set_activity(caller.seat, previous)


async def recent_peer_events(node: Node, caller: Caller, call: table.RecentPeerEvents) -> Reply:
    if cursor_match := _MESSAGE_CURSOR.fullmatch(call.cursor or ""):
        message = node.agents.inbox.get_mail(caller.seat, int(cursor_match[1]))
        if message is None:
            raise make_cursor_error(cursor_match[0])
        text = replace_surrogates(message.text)
        return paginate_text(
            text, int(cursor_match[2]), caller.page_bytes, lambda offset: f"message{cursor_match[1]}:{offset}"
        )
    result = get_latest_events(node, caller, call.limit, parse_offset(call.cursor))
    return _build_events_reply(node, caller, result) if result.events else Reply(result, "No events yet.")


def get_latest_events(node: Node, caller: Caller, limit: int, max_seq: int = 0) -> Events:
    """Return up to `limit` of the newest events, with sequence numbers up to `max_seq` if it is not 0."""
    sources = (
        node.state.journal.iter_events(caller.seat, 0, newest_first=True),
        node.agents.inbox.iter_after(caller.seat, 0, newest_first=True),
    )
    newest_first = heapq.merge(*sources, key=lambda numbered: -numbered[0])
    selected = itertools.islice((item for item in newest_first if not max_seq or item[0] <= max_seq), limit)
    page, next_event = _build_event_page(selected, caller)
    cursor = str(next_event.seq) if next_event else None
    return Events(
        events=page[::-1],
        latest_seq=node.state.journal.last_seq,
        cursor=cursor,
        note_on_content=UNTRUSTED_TEXT_NOTICE,
    )


def build_event_view(seq: int, entry: JournalEntry, max_bytes: int) -> Event:
    actor, kind = entry.actor, entry.kind
    holder = entry.other or (actor if kind in _KINDS_WHOSE_ACTOR_IS_HOLDER else None)
    event = Event(
        seq=seq,
        kind=kind,
        at=format_iso(entry.at),
        peer=get_fingerprint(actor.node) if actor else None,
        sender=entry.sender_key,
        address=str(actor or entry.other or ""),
        task_id=entry.task_id,
        holder=holder.node if holder else "",
        role=entry.role,
        status=entry.status,
        keys=list(entry.keys) if kind in _KINDS_WITH_KEYS else [],
        more_keys=entry.more_keys,
        intent=entry.intent,
        corr=entry.corr,
        text=entry.text
        if max_bytes == UNLIMITED_BYTES
        else truncate_text(
            entry.text, max_bytes - 500 if kind in _PAGINATED_KINDS else _MAX_EVENT_TEXT_BYTES
        ),
    )
    if len(event.text) < len(entry.text) and kind in _PAGINATED_KINDS:
        event.more = f"Cut. Read on with recent_peer_events(cursor='message{seq}:{len(event.text)}')."
    elif kind == "task_done" and len(entry.text) >= 1000:
        event.more = f"The result in full: list_tasks(task_id='{entry.task_id}')."
    return event


def _iter_new_events(node: Node, caller: Caller, since: int, *, mail_only: bool) -> Iterator[NumberedEntry]:
    """Yield all unread messages and every event after `since`, in order."""
    seat = caller.seat
    if seat not in node.agents.seats.attached:
        node.agents.inbox.copy_pending_mail(seat)
    inbox = node.agents.inbox
    unread = inbox.iter_unread(seat, caller.unacknowledged_seqs) if inbox.count_unread(seat) else iter(())
    if mail_only:
        return unread
    later = heapq.merge(
        node.agents.inbox.iter_after(seat, since),
        node.state.journal.iter_events(seat, since),
        key=lambda item: item[0],
    )
    return itertools.chain(itertools.takewhile(lambda item: item[0] <= since, unread), later)


def _get_timeout_cursor(node: Node, caller: Caller, since: int) -> int:
    """Return the latest sequence number, or `since` if an event arrived just as the wait timed out."""
    return (
        since if any(_iter_new_events(node, caller, since, mail_only=False)) else node.state.journal.last_seq
    )


def _build_event_page(items: Iterable[NumberedEntry], caller: Caller) -> tuple[list[Event], Event | None]:
    return fill_page(
        (build_event_view(seq, entry, caller.page_bytes) for seq, entry in items), caller.list_page_bytes
    )


def _build_events_reply(node: Node, caller: Caller, result: Events) -> Reply[Events]:
    return Reply(
        result,
        message_seqs=node.agents.inbox.filter_unread(caller.seat, [event.seq for event in result.events]),
    )
