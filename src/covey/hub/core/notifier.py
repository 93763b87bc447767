"""Notifies this process's waiters of commits. This is only a hint: waiters then read the database."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping


class Waiter:
    """One subscription to a topic."""

    def __init__(self) -> None:
        self._event = asyncio.Event()
        self.deadline_ms = math.inf
        """A notification for a job that is due at or after this time does not wake the waiter."""

    def notify(self) -> None:
        self._event.set()

    async def wait(self, timeout_seconds: float) -> bool:
        """Wait up to `timeout_seconds`. Return whether a notification arrived since the previous call."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._event.wait()
        was_notified = self._event.is_set()
        self._event.clear()
        return was_notified


class TopicNotifier:
    """Wakes waiters by topic, which is the name of an event stream or a job queue."""

    def __init__(self) -> None:
        self.waiters: dict[str, set[Waiter]] = {}
        self.is_closed = False
        self.forward: Callable[[Mapping[str, int]], None] | None = None
        """Forwards this process's notifications to other processes."""
        self.is_shared = False
        """Whether another process is known to serve the same database."""
        self._loop: asyncio.AbstractEventLoop | None = None

    @contextlib.contextmanager
    def subscribe_topic(self, *topics: str) -> Iterator[Waiter]:
        """Yield a waiter for the distinct `topics`. Subscribe before reading, so that no commit is missed
        between the read and the wait.
        """
        self._loop = asyncio.get_running_loop()
        waiter = Waiter()
        for topic in topics:
            self.waiters.setdefault(topic, set()).add(waiter)
        try:
            yield waiter
        finally:
            for topic in topics:
                self.waiters[topic].discard(waiter)
                if not self.waiters[topic]:
                    del self.waiters[topic]

    def publish_topics(self, due: Mapping[str, int]) -> None:
        """Publish the next due time of each topic in `due`. Thread-safe."""
        if self._loop and due and (self.forward or any(topic in self.waiters for topic in due)):
            # The event loop is closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._dispatch_topics, due)

    def close(self) -> None:
        """End every long poll and stream, so that the server can stop."""
        self.is_closed = True
        self.notify_all()

    def notify_all(self) -> None:
        self.notify_topics(dict.fromkeys(self.waiters, 0))

    def _dispatch_topics(self, due: Mapping[str, int]) -> None:
        if self.forward:
            self.forward(due)
        self.notify_topics(due)

    def notify_topics(self, due: Mapping[str, int]) -> None:
        for topic, due_at in due.items():
            for waiter in self.waiters.get(topic, ()):
                if due_at < waiter.deadline_ms:
                    waiter.notify()
