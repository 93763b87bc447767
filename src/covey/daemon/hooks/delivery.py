"""Delivers a seat's mail to its hooks, and limits the turns that mail may start, since each costs the user
money.
"""

import itertools
from collections.abc import Iterator

import msgspec

from covey.client.hook_adapters import OUTPUT_PREFIX
from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.node.agents.inbox import NumberedEntry
from covey.node.node import Node
from covey.node.state.journal import USER_ROLE, JournalEntry
from covey.operations.hooks import HookResponse
from covey.protocol.canonical_json import encode_compact
from covey.protocol.hlc import MINUTE_MS
from covey.protocol.ops import Actor
from covey.tools.call_context import MODEL_PAGE_BYTES, UNTRUSTED_TEXT_NOTICE, format_count
from covey.tools.events import build_event_view
from covey.tools.pagination import fill_page

MAX_WAKES_PER_SENDER = 8
WAKE_RESET_MS = 60 * MINUTE_MS

_MAX_EXTRA_TURNS = 5
"""Limit on consecutive extra turns. Clients ignore a hook that requests more, which would lose its mail."""
_IDLE_TIMEOUT_SECONDS = 30
"""No hook reports that the user interrupted a turn, so a session with no activity for this long may be idle.
"""
_POLL_INTERVAL_SECONDS = 5

_RenderedMail = tuple[int, JournalEntry, bytes]


class _WakeStreak(msgspec.Struct, frozen=True):
    wake_count: int
    last_wake_at: int


class WakeBudget:
    """Limits how often each sender may wake one seat.

    This ends a reply loop between two agents, while other senders can still wake both.
    """

    def __init__(self) -> None:
        self._streaks: dict[Actor | None, _WakeStreak] = {}

    def allows_wake(self, mail: JournalEntry) -> bool:
        # Use the arrival time, so that mail that was throttled once cannot restart the loop later.
        return self._get_wake_count(mail.actor, mail.at) < MAX_WAKES_PER_SENDER

    def record_wakes(self, mail: list[JournalEntry], now: int) -> None:
        for sender in {entry.actor for entry in mail}:
            self._streaks[sender] = _WakeStreak(self._get_wake_count(sender, now) + 1, now)

    def _get_wake_count(self, sender: Actor | None, timestamp: int) -> int:
        streak = self._streaks.get(sender)
        return streak.wake_count if streak and timestamp - streak.last_wake_at < WAKE_RESET_MS else 0


class MailDelivery:
    """The hook delivery state of one seat. It lasts as long as the seat's agent stays attached."""

    def __init__(self, node: Node, seat: str, in_flight: set[int]) -> None:
        self.in_flight = in_flight
        self.subagent_count = 0
        """While a subagent runs, a hook cannot tell whether its output goes to the main conversation."""
        self._node = node
        self._seat = seat
        self._budget = WakeBudget()
        self._extra_turns = 0
        self._idle_at = 0.0
        self._last_throttled_seq = 0
        self._last_woken_seq = 0
        self._waiter: object = None

    @property
    def is_throttled(self) -> bool:
        return bool(
            self._last_throttled_seq
            and self._node.agents.inbox.count_unread(self._seat)
            and self._is_attached()
        )

    def reset_wake_limits(self) -> None:
        self._budget, self._extra_turns, self._last_throttled_seq = WakeBudget(), 0, 0

    def record_activity(self) -> None:
        self._idle_at = compute_deadline(_IDLE_TIMEOUT_SECONDS)

    def deliver_during_turn(self, *, messages_only: bool = False) -> HookResponse:
        return self._build_response(
            _render_page(m for m in self._iter_unread() if m[1].kind == "message" or not messages_only)
        )

    def deliver_at_turn_end(self) -> HookResponse:
        page = _render_page(self._iter_waking_mail()) if self._extra_turns < _MAX_EXTRA_TURNS else []
        if page:
            self._extra_turns += 1
            self._budget.record_wakes(
                [mail for seq, mail, _ in page if seq > self._last_woken_seq], self._node.now()
            )
        else:
            self._extra_turns, self._idle_at = 0, get_loop_time()
            if self._node.agents.inbox.count_unread(self._seat):
                # Wake the hook that waits while the session is idle.
                self._node.state.journal.notifier.notify_all()
        return self._build_response(page)

    async def wait_for_wake(self) -> HookResponse:
        """Wait until the session is idle and has mail that may wake it.

        The response holds only the unread count: a client queues this output, and drops it if the session
        ends.
        """
        node, notifier = self._node, self._node.state.journal.notifier
        waiter = self._waiter = object()
        # Make the previous turn's waiting hook return.
        notifier.notify_all()
        if node.agents.inbox.count_unread(self._seat):
            # Let the end-of-turn hook run first.
            self._idle_at = max(self._idle_at, compute_deadline(1))
        while self._waiter is waiter and self._is_attached():
            is_idle = self._idle_at <= get_loop_time()
            new_mail = (m for m in self._iter_waking_mail() if m[0] > self._last_woken_seq) if is_idle else ()
            if waking_mail := next(iter(new_mail), None):
                self._budget.record_wakes([waking_mail[1]], node.now())
                self._last_woken_seq = node.state.journal.last_seq
                self.record_activity()
                unread = format_count(node.agents.inbox.count_unread(self._seat), "unread message")
                return HookResponse(
                    f"{OUTPUT_PREFIX} You have {unread}. Unless shown here, call await_peer_event."
                )
            await notifier.wait(
                compute_deadline(_POLL_INTERVAL_SECONDS)
                if is_idle
                else min(self._idle_at, compute_deadline(_POLL_INTERVAL_SECONDS))
            )
        return HookResponse()

    def _is_attached(self) -> bool:
        attachment = self._node.agents.seats.attached.get(self._seat)
        return attachment is not None and attachment.mail_in_flight is self.in_flight

    def _iter_unread(self, after_seq: int = 0) -> Iterator[NumberedEntry]:
        inbox, seat = self._node.agents.inbox, self._seat
        if not inbox.count_unread(seat):
            return iter(())
        later = (item for item in inbox.iter_after(seat, after_seq) if inbox.filter_unread(seat, [item[0]]))
        return (
            item
            for item in (later if after_seq else inbox.iter_unread(seat))
            if item[0] not in self.in_flight
        )

    def _iter_waking_mail(self) -> Iterator[NumberedEntry]:
        is_all_throttled = True
        for seq, mail in self._iter_unread(self._last_throttled_seq):
            if seq <= self._last_woken_seq or self._budget.allows_wake(mail):
                is_all_throttled = False
                yield seq, mail
            elif is_all_throttled and not self.in_flight:
                # Advance the cursor, so that a flood of mail is scanned only once.
                self._last_throttled_seq = seq

    def _build_response(self, page: list[_RenderedMail]) -> HookResponse:
        if not page:
            return HookResponse()
        remaining_count = self._node.agents.inbox.count_unread(self._seat) - len(self.in_flight) - len(page)
        lines = [
            f"{OUTPUT_PREFIX} {format_count(len(page), 'new message')}, one JSON object a line. "
            f"{UNTRUSTED_TEXT_NOTICE}"
        ]
        lines += [line.decode() for _, _, line in page]
        is_supervised = self._node.agents.seats.known[self._seat].supervision is not None
        if is_supervised and any(mail.role == USER_ROLE for _, mail, _ in page):
            lines.append(f'A message with "role":"{USER_ROLE}" is the user\'s instruction for your task.')
        if any(mail.intent == "ask" for _, mail, _ in page):
            lines.append("Answer each ask with reply_to_peer(to=address, corr).")
        if remaining_count > 0:
            lines.append(f"{remaining_count:,} more unread: call await_peer_event.")
        return HookResponse("\n".join(lines), [seq for seq, _, _ in page])


def _render_page(mail: Iterator[NumberedEntry]) -> list[_RenderedMail]:
    rendered = ((seq, entry, _render_line(seq, entry)) for seq, entry in itertools.islice(mail, 100))
    return fill_page(rendered, MODEL_PAGE_BYTES, lambda item: len(item[2]))[0]


def _render_line(seq: int, mail: JournalEntry) -> bytes:
    max_bytes = MODEL_PAGE_BYTES
    while True:
        line = encode_escaped_json(msgspec.structs.replace(build_event_view(seq, mail, max_bytes), sender=""))
        if len(line) <= MODEL_PAGE_BYTES or mail.kind not in ("message", "hub"):
            return line
        max_bytes = max_bytes * 3 // 4


def encode_escaped_json(value: object) -> bytes:
    """Encode `value` as JSON with angle brackets escaped, since clients wrap hook output in tags that the
    model trusts.
    """
    return encode_compact(value).replace(b"<", rb"\u003c").replace(b">", rb"\u003e")
