"""Handles what an ACP agent sends: its updates, and its requests for permission."""

import time
from collections.abc import Callable
from typing import Any

import acp
from acp import schema

from covey.worker.drivers.acp.permissions import GEMINI_AGENT_NAME, build_permission_request
from covey.worker.drivers.acp.tool_calls import ToolCallTracker
from covey.worker.drivers.acp.usage_meter import UsageMeter
from covey.worker.drivers.base import Turn
from covey.worker.drivers.command import MAX_RESULT_BYTES
from covey.worker.drivers.events import AgentEvent, DiagnosticOutput, MessageChunk, ThoughtChunk
from covey.worker.outcome import AttemptResult, Outcome


class TurnClient:
    """The client side of one connection. The SDK calls the coroutines, in the thread of the turn."""

    def __init__(self, turn: Turn, on_event: Callable[[AgentEvent], None]) -> None:
        self.agent_name = ""
        self.is_prompting = False
        """Updates outside a prompt, such as the history that `session/load` replays, are not reported."""
        self.is_cancelling = False
        self.failure: AttemptResult | None = None
        """Why the turn must end."""
        self.error: Exception | None = None
        """What a callback raised. The SDK would only log it."""
        self.was_denied = False
        self.reset_time: float | None = None
        """The end of the usage limit, according to the agent's last quota update."""
        self.last_output_time = time.monotonic()
        self.permission_wait_seconds = 0.0
        self.tool_calls = ToolCallTracker(self.emit_event)
        self.usage = UsageMeter(turn.conversation, self.emit_event)
        self._turn = turn
        self._on_event = on_event
        self._answer_parts: list[str] = []
        self._answer_bytes = 0
        self._message_id: str | None = None
        self._is_message_finished = False

    @property
    def answer(self) -> str:
        """The agent's last message."""
        return "".join(self._answer_parts)

    def on_connect(self, connection: acp.Agent) -> None:
        self._connection = connection

    def begin_prompt(self) -> None:
        self.is_prompting, self.is_cancelling, self.was_denied = True, False, False
        self.last_output_time = time.monotonic()
        self._answer_parts, self._answer_bytes = [], 0

    def emit_event(self, event: AgentEvent) -> None:
        try:
            self._on_event(event)
        except Exception as error:
            self.error = self.error or error

    def report_diagnostic(self, text: str) -> None:
        """Skip the adapters' start-up logs. The reason for a failure includes their end."""
        if self.is_prompting:
            self.emit_event(DiagnosticOutput(text))

    async def session_update(self, session_id: str, update: object, **_: Any) -> None:
        if not self.is_prompting:
            return
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self._add_message_chunk(update, text)
            case schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text)):
                self.emit_event(ThoughtChunk(text))
            case schema.ToolCallStart() | schema.ToolCallProgress():
                self._is_message_finished |= isinstance(update, schema.ToolCallStart)
                if self.agent_name == GEMINI_AGENT_NAME and update.kind == "read" and update.title:
                    # Its title is only the path.
                    update.title = f"Read {update.title}"
                self.tool_calls.apply_update(update)
            case schema.SessionUpdateTokenUsage():
                self.usage.record_call(update.usage)
            case schema.UsageUpdate():
                self.usage.record_totals(update)
                if self.agent_name == GEMINI_AGENT_NAME:
                    # It sends one update for each model call.
                    self.usage.record_unsplit_call(update.used)
            case schema.SessionUpdateNotice():
                text = ": ".join(filter(None, [update.title, update.description]))
                self.emit_event(DiagnosticOutput(f"{text}\n"))
                # A notice of a retry is not progress.
                return
        self.last_output_time = time.monotonic()

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **request_meta: Any,
    ) -> schema.RequestPermissionResponse:
        if self.is_prompting and not self.is_cancelling:
            is_allowed = self._ask_supervisor(tool_call, request_meta)
            if is_allowed is None or (not is_allowed and self._has_pending_instructions()):
                self.is_cancelling = True
                await self._connection.cancel(session_id=session_id)
            # An "always" option would change the user's own settings. The supervisor remembers instead.
            expected_kind = {True: "allow_once", False: "reject_once", None: ""}[is_allowed]
            self.was_denied |= is_allowed is False
            for option in options:
                if option.kind == expected_kind:
                    outcome = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
                    return schema.RequestPermissionResponse(outcome=outcome)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))

    async def quota_status_update(self, pools: list[schema.QuotaPool], **_: Any) -> None:
        self.reset_time = max(
            (
                meter.resets_at.timestamp()
                for pool in pools
                for meter in pool.meters
                if meter.resets_at and (meter.status == "exceeded" or (meter.used_percent or 0) >= 100)
            ),
            default=None,
        )

    async def ext_notification(self, method: str, params: dict[str, Any]) -> None:
        if method == "claude/sdkMessage" and self.is_prompting:
            self.last_output_time = time.monotonic()
            self.usage.record_anthropic_event(params.get("message"))

    def _add_message_chunk(self, chunk: schema.AgentMessageChunk, text: str) -> None:
        if not text or self.failure:
            return
        # Gemini CLI sets `reset` when it repeats a response that was cut off.
        is_new_message = chunk.message_id != self._message_id or (chunk.field_meta or {}).get("reset")
        needs_separator = is_new_message and self._answer_parts and not self._is_message_finished
        if is_new_message or self._is_message_finished:
            self._answer_parts, self._answer_bytes = [], 0
        self._message_id, self._is_message_finished = chunk.message_id, False
        self._answer_parts.append(text)
        self._answer_bytes += len(text.encode(errors="replace"))
        if self._answer_bytes > MAX_RESULT_BYTES:
            reason = f"The agent's answer exceeded {MAX_RESULT_BYTES >> 20} MiB, the limit of a result"
            self.failure = AttemptResult(Outcome.FAILED, reason)
        self.emit_event(MessageChunk(f"\n\n{text}" if needs_separator else text))

    def _has_pending_instructions(self) -> bool:
        """They may explain a denial, so the model needs them at once, which takes a new prompt.

        Gemini CLI takes no input during a turn, and Claude Code defers input that arrives during a request.
        """
        return bool(self._turn.supervisor and self._turn.supervisor.fetch_instructions())

    def _ask_supervisor(self, tool_call: schema.ToolCallUpdate, request_meta: dict[str, Any]) -> bool | None:
        """Block the event loop until there is a decision, so that requests are decided one at a time."""
        turn, started_at, is_allowed = self._turn, time.monotonic(), None
        call = self.tool_calls.apply_update(tool_call)
        request = build_permission_request(call, request_meta, self.agent_name, turn.directory)
        try:
            is_allowed = turn.supervisor.request_permission(request) if turn.supervisor else None
        except Exception as error:
            self.error = self.error or error
        self.last_output_time = time.monotonic()
        self.permission_wait_seconds += self.last_output_time - started_at
        if is_allowed is None:
            question = f"The agent needs permission for: {request.title}"
            self.failure = self.failure or AttemptResult(Outcome.NEEDS_INPUT, question)
        return is_allowed
