"""Polls, with a timeout, for a state that emits no event."""

import asyncio
import inspect
import time


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.05)
    return result


async def wait_until_async(condition, timeout_seconds=60):
    async with asyncio.timeout(timeout_seconds):
        while True:
            result = condition()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await asyncio.sleep(0.05)
