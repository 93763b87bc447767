"""An event loop whose clock jumps to the next timer, so that hours of node time take milliseconds."""

import asyncio
import selectors

import pytest


class _VirtualTimeSelector(selectors.DefaultSelector):
    now = 0.0
    pending_executor_calls = 0

    def select(self, timeout=None):
        # An executor thread is running, so time must not advance.
        if self.pending_executor_calls and timeout != 0:
            return super().select(0.001)
        self.now += timeout or 0
        return super().select(0)


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Advances its clock instead of sleeping, except while an executor thread is running."""

    def __init__(self):
        self._virtual_selector = _VirtualTimeSelector()
        super().__init__(self._virtual_selector)
        self._clock_resolution = 1e-6

    def time(self):
        return self._virtual_selector.now

    async def shutdown_default_executor(self, timeout=None):
        # Pass no timeout: virtual time would expire it immediately.
        await super().shutdown_default_executor()

    def run_in_executor(self, executor, function, *arguments):
        def on_done(_):
            self._virtual_selector.pending_executor_calls -= 1

        self._virtual_selector.pending_executor_calls += 1
        future = super().run_in_executor(executor, function, *arguments)
        future.add_done_callback(on_done)
        return future


@pytest.fixture
def anyio_backend():
    """Import this into a conftest.py to run that directory's async tests on virtual time."""
    return "asyncio", {"loop_factory": VirtualTimeLoop}
