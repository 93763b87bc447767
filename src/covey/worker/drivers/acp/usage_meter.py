"""Turns the usage reports of ACP agents into increments, each of which is counted once.

Tokens are reported as each model call ends, where the agent allows. The total in a prompt's response then
adds only what those reports missed.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from acp import schema

from covey.worker.conversations import Conversation
from covey.worker.drivers.events import UsageReported

_CACHE_KEYS = ("cachedInputTokens", "cachedWriteTokens", "cacheWriteInputTokens")
_ANTHROPIC_INPUT_KEYS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class UsageMeter:
    """`conversation` holds the running totals that earlier turns reached, and is updated."""

    def __init__(self, conversation: Conversation, on_usage: Callable[[UsageReported], None]) -> None:
        self._conversation = conversation
        self._on_usage = on_usage
        self._input_tokens = self._output_tokens = 0
        """What has been reported for the current prompt."""
        self._deferred_tokens = 0
        self._has_call_reports = False
        self._streamed_calls: dict[str, tuple[int, int]] = {}
        """The input and output tokens of the current Anthropic call of the agent, and of each subagent."""

    def record_call(self, usage: schema.Usage) -> None:
        self._has_call_reports = True
        self._report_tokens(*_split_tokens(usage))

    def record_totals(self, update: schema.UsageUpdate) -> None:
        """Record the session's running totals. One that fell was restarted from 0 by the agent."""
        conversation, cost = self._conversation, update.cost
        if cost and cost.currency == "USD" and math.isfinite(cost.amount) and cost.amount >= 0:
            previous_cost, conversation.cost_usd = conversation.cost_usd, cost.amount
            increment = cost.amount - previous_cost if cost.amount >= previous_cost else cost.amount
            self._on_usage(UsageReported(cost_usd=increment))
        if update.cumulative_usage:
            input_tokens, output_tokens = totals = _split_tokens(update.cumulative_usage)
            if input_tokens >= conversation.input_tokens and output_tokens >= conversation.output_tokens:
                input_tokens -= conversation.input_tokens
                output_tokens -= conversation.output_tokens
            conversation.input_tokens, conversation.output_tokens = totals
            if not self._has_call_reports:
                self._report_tokens(input_tokens, output_tokens)
        if cost or update.cumulative_usage:
            conversation.save()

    def record_unsplit_call(self, token_count: int) -> None:
        """Record one call's input plus output.

        That sum is part of the next call's input, so it is reported as input once there is a next call.
        """
        self._report_tokens(self._deferred_tokens, 0)
        self._deferred_tokens = token_count

    def record_anthropic_event(self, message: Any) -> None:
        """Record a `stream_event` message of Claude Code. The counts in one call's events are cumulative."""
        match message:
            case {"event": {"type": "message_start", "message": {"usage": dict(usage)}}}:
                previous = 0, 0
            case {"event": {"type": "message_delta", "usage": dict(usage)}}:
                previous = self._streamed_calls.get(str(message.get("parent_tool_use_id")), (0, 0))
            case _:
                return
        input_tokens = max(previous[0], _sum_counts(usage, *_ANTHROPIC_INPUT_KEYS))
        output_tokens = max(previous[1], _sum_counts(usage, "output_tokens"))
        self._streamed_calls[str(message.get("parent_tool_use_id"))] = input_tokens, output_tokens
        self._report_tokens(input_tokens - previous[0], output_tokens - previous[1])

    def finish_prompt(self, response_meta: Mapping[str, Any] | None) -> None:
        """`response_meta` is the `_meta` of the prompt's response, or None if the prompt failed."""
        if totals := _read_prompt_totals(response_meta):
            remainder = max(0, sum(totals) - self._input_tokens - self._output_tokens)
            output_tokens = min(remainder, max(0, totals[1] - self._output_tokens))
            self._report_tokens(remainder - output_tokens, output_tokens)
        else:
            self._report_tokens(self._deferred_tokens, 0)
        self._input_tokens = self._output_tokens = self._deferred_tokens = 0

    def _report_tokens(self, input_tokens: int, output_tokens: int) -> None:
        if input_tokens or output_tokens:
            self._input_tokens += input_tokens
            self._output_tokens += output_tokens
            self._on_usage(UsageReported(input_tokens=input_tokens, output_tokens=output_tokens))


def _split_tokens(usage: schema.Usage | schema.CumulativeUsage) -> tuple[int, int]:
    output_tokens = usage.output_tokens or 0
    return max(0, usage.total_tokens - output_tokens), output_tokens


def _read_prompt_totals(response_meta: Mapping[str, Any] | None) -> tuple[int, int] | None:
    """Return the input and output tokens in `_meta.quota`, which the three main agents send."""
    match response_meta:
        # Only the counts by model include subagents.
        case {"quota": {"model_usage": [_, *_] as rows}}:
            counts = [row.get("token_count") for row in rows if isinstance(row, dict)]
        case {"quota": {"token_count": dict(count)}}:
            counts = [count]
        case _:
            return None
    counts = [count for count in counts if isinstance(count, dict)]
    return (
        sum(_sum_counts(count, "inputTokens", "input_tokens", *_CACHE_KEYS) for count in counts),
        sum(_sum_counts(count, "outputTokens", "output_tokens") for count in counts),
    )


def _sum_counts(counts: Any, *keys: str) -> int:
    return sum(value for key in keys if isinstance(value := counts.get(key), int) and value > 0)
