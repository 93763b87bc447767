"""Reads a seat's messages, and leaves unread those that are not returned to the caller."""

import math
import time
from collections.abc import Callable

from covey.client.pagination import LIST_PAGE_BYTES
from covey.client.session import Session
from covey.operations.results import Event
from covey.operations.table import AwaitPeerEvent

MAX_WAIT_SECONDS = 120


def compute_wait_seconds(deadline: float) -> int:
    """Return how long one call may wait for the monotonic `deadline`, in the whole seconds that the node
    accepts.
    """
    return math.ceil(max(0, min(deadline - time.monotonic(), MAX_WAIT_SECONDS)))


class Mailbox:
    """Selective access to the unread messages of one session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # The node delivers a message once per connection, so those that are skipped are cached here.
        self._unread: dict[int, Event] = {}
        self._connection_number = 0

    def peek_unread(self, predicate: Callable[[Event], bool] = bool, wait: float = 0) -> list[Event]:
        """Return unread messages that match `predicate`, oldest first. Wait up to `wait` seconds for one."""
        deadline, timeout_seconds = time.monotonic() + wait, 0
        while True:
            operation = AwaitPeerEvent(timeout_seconds=timeout_seconds, mail_only=True)
            page = self._session.send_request(operation, LIST_PAGE_BYTES).result
            if self._connection_number != self._session.connection_count:
                self._unread, self._connection_number = {}, self._session.connection_count
            self._unread |= {event.seq: event for event in page.events}
            if page.cursor:
                timeout_seconds = 0
                continue
            matches = [event for event in self._unread.values() if predicate(event)]
            if matches or not (timeout_seconds := compute_wait_seconds(deadline)):
                return matches

    def get_cached_unread(self) -> list[Event]:
        """Return the messages that this connection has received and not marked read."""
        return (
            list(self._unread.values()) if self._connection_number == self._session.connection_count else []
        )

    def mark_read(self, events: list[Event]) -> None:
        self._session.mark_read([event.seq for event in events])
        for event in events:
            self._unread.pop(event.seq, None)

    def take_unread(self, predicate: Callable[[Event], bool] = bool, wait: float = 0) -> list[Event]:
        """Like `peek_unread`, but mark the returned messages read."""
        self.mark_read(events := self.peek_unread(predicate, wait))
        return events

    def wait_for_reply(self, corr: str, wait: float) -> Event | None:
        """Return the reply with the correlation id `corr`, or None after `wait` seconds."""
        replies = self.peek_unread(lambda event: (event.intent, event.corr) == ("reply", corr), wait)
        self.mark_read(replies[:1])
        return replies[0] if replies else None
