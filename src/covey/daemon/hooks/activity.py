"""Derives from a client's hooks whether its agent works, is idle or waits for its user."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from covey.errors import CoveyError
from covey.node.node import Node
from covey.operations.hooks import HookOrigin, ReportWait
from covey.protocol.canonical_json import replace_surrogates
from covey.protocol.presence import Activity, ActivityState

_MAX_TOOL_LENGTH = 100
_MAX_DETAIL_LENGTH = 2_000
_COMMAND_POLL_SECONDS = 2


class ActivityTracker:
    """Sets the `activity` of attached seats."""

    def __init__(self, node: Node) -> None:
        self._node, self._seats = node, node.agents.seats
        self._asking_subagents: dict[str, str] = {}
        """By seat, the subagent whose call waits for the user, or "" for the main conversation."""
        self._command_watchers: dict[str, asyncio.Task[None]] = {}

    def record_work(self, seat: str, origin: HookOrigin) -> None:
        # Subagents run beside the main conversation, so one ends only a wait of its own.
        if origin.subagent == self._asking_subagents.get(seat, ""):
            self._set_state(seat, "working")

    def record_prompt(self, seat: str) -> None:
        self._set_state(seat, "working")

    def record_turn_end(self, seat: str, *, is_question: bool) -> None:
        self._set_state(seat, "idle", ends_with_question=is_question)

    def record_wake_hook(self, seat: str) -> None:
        activity = self._seats.known[seat].activity or Activity("idle", self._node.now())
        self._seats.set_activity(
            seat, replace(activity, can_wake=True), self._seats.wait_details.get(seat, "")
        )

    def record_wait(self, seat: str, call: ReportWait) -> None:
        activity = self._seats.known[seat].activity
        if call.state == "idle" and activity and activity.state == "idle":
            return
        subject = replace_surrogates(call.tool)[:_MAX_TOOL_LENGTH]
        self._set_state(seat, call.state, subject, replace_surrogates(call.detail)[:_MAX_DETAIL_LENGTH])
        if call.state != "idle":
            self._asking_subagents[seat] = call.origin.subagent
        if call.is_command and call.detail.strip():
            self._command_watchers[seat] = asyncio.create_task(self._watch_command(seat, call.detail))

    async def _watch_command(self, seat: str, command: str) -> None:
        """End the wait once the client runs `command`. No hook runs between an approval and its result."""
        from covey.system.process_ancestry import find_client_pid, has_started_command

        asked_at, attachment = time.time(), self._seats.attached.get(seat)
        client_pid = await asyncio.to_thread(find_client_pid, attachment.pid, "mcp") if attachment else None
        while client_pid and seat in self._seats.attached:
            await asyncio.sleep(_COMMAND_POLL_SECONDS)
            if await asyncio.to_thread(has_started_command, client_pid, command, asked_at):
                with contextlib.suppress(CoveyError):
                    self._set_state(seat, "working")
                return

    def _set_state(
        self,
        seat: str,
        state: ActivityState,
        subject: str = "",
        detail: str = "",
        *,
        ends_with_question: bool = False,
    ) -> None:
        self._asking_subagents.pop(seat, None)
        if watcher := self._command_watchers.pop(seat, None):
            watcher.cancel()
        previous = self._seats.known[seat].activity
        if seat in self._seats.attached and not (previous and previous.state == state == "working"):
            can_wake = bool(previous and previous.can_wake)
            activity = Activity(state, self._node.now(), subject, can_wake, ends_with_question)
            self._seats.set_activity(seat, activity, detail)
