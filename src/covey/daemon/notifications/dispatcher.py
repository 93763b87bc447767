"""Passes notices to a sender process for each target."""

import asyncio
import os
import secrets
import sys

import msgspec

from covey.concurrency.subprocesses import run_process
from covey.config.redaction import Redactor
from covey.daemon.context import ServiceContext
from covey.daemon.notifications.notices import build_pool_notice, collect_notices
from covey.errors import CoveyError
from covey.notifications.ledger import EventLog, TargetLedger
from covey.notifications.message import Notice
from covey.notifications.sender import Batch
from covey.notifications.targets import Target, parse_url_targets
from covey.operations.notifications import ReportPoolEvent, TargetResult

_SENDER_TIMEOUT_SECONDS = 90
"""It covers the sender's own timeouts, and its wait for an earlier sender."""


class Dispatcher:
    """Reads and writes files in threads, so the node never waits for them."""

    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        self._state_directory = context.state_directory
        self._events = EventLog(context.state_directory)
        self._events_lock = asyncio.Lock()
        urls = {
            f"NOTIFY_URL_{index}": each.url
            for index, each in enumerate(parse_url_targets(context.node.settings.notify_url), 1)
        }
        self._redactor = Redactor({**os.environ, **urls, "TOPIC_SECRET": context.node.settings.topic})

    async def record_pool_event(self, event: ReportPoolEvent) -> None:
        async with self._events_lock:
            await asyncio.to_thread(self._events.add_notice, build_pool_notice(event, self._redactor))

    async def send_current_notices(self, target: Target) -> None:
        """Raise CoveyError if `target` has not received all of them."""
        notices = await collect_notices(self._context.operations, self._redactor)
        # A pool's event comes first, since it summarises the failures that follow it.
        notices = [*await asyncio.to_thread(self._events.list_notices), *notices]
        ledger = TargetLedger(self._state_directory, target)
        if notices and await asyncio.to_thread(lambda: ledger.read_state().select_unsent(notices)):
            await self._run_sender(target, notices)

    async def send_test(self, target: Target) -> TargetResult:
        subject = f"Notifications from {self._context.node.peers.own_label} arrive here."
        try:
            await self._run_sender(target, [Notice(f"test:{secrets.token_hex(8)}", "Test", subject)])
        except CoveyError as error:
            return TargetResult(name=target.name, error_message=str(error))
        return TargetResult(name=target.name)

    async def _run_sender(self, target: Target, notices: list[Notice]) -> None:
        state_path = self._state_directory.path
        result = await run_process(
            [sys.executable, "-P", "-m", "covey.notifications.sender"],
            state_path,
            os.environ,
            input_text=msgspec.json.encode(Batch(state_path, target, notices)).decode(),
            timeout_seconds=_SENDER_TIMEOUT_SECONDS,
        )
        state = await asyncio.to_thread(TargetLedger(self._state_directory, target).read_state)
        if result.returncode or state.select_unsent(notices):
            message = f"Its sender exited with status {result.returncode}."
            raise CoveyError(
                message if result.returncode else state.error_message or message, code="notification_failed"
            )
