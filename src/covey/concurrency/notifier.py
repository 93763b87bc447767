"""Waiting for a state change, with a deadline."""

import asyncio
from collections.abc import Callable


class Notifier:
    """Wakes tasks that wait for a state change."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[bool], None] = {}

    def notify_all(self) -> None:
        for waiter in self._waiters:
            _resolve_waiter(waiter, True)

    async def wait(self, deadline: float) -> bool:
        """Return whether `notify_all` was called before `deadline`, a time on the event loop's clock."""
        loop = asyncio.get_running_loop()
        if deadline <= loop.time():
            return False
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiters[waiter] = None
        timer = loop.call_at(deadline, _resolve_waiter, waiter, False)
        try:
            return await waiter
        finally:
            timer.cancel()
            del self._waiters[waiter]

    async def wait_until(self, predicate: Callable[[], object], deadline: float) -> bool:
        """Wait until `predicate` is true or `deadline` passes, and return whether it is true."""
        while not predicate():
            if not await self.wait(deadline):
                return bool(predicate())
        return True


def get_loop_time() -> float:
    """Return the current time in seconds on the event loop's monotonic clock."""
    return asyncio.get_running_loop().time()


def compute_deadline(timeout_seconds: float) -> float:
    """Return the event loop time `timeout_seconds` from now."""
    return get_loop_time() + timeout_seconds


def _resolve_waiter(waiter: asyncio.Future[bool], was_notified: bool) -> None:
    if not waiter.done():
        waiter.set_result(was_notified)
