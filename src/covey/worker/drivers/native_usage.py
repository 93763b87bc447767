"""Reads tokens and cost from the JSON output of Claude Code, Codex and Gemini CLI, counting each once."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from covey.worker.drivers.events import UsageReported
from covey.worker.drivers.session_totals import SessionTotals

_CLAUDE_CALL_INPUT_KEYS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_CLAUDE_MODEL_INPUT_KEYS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


class NativeUsage:
    """The usage of one run of an agent's program."""

    def __init__(self, session_totals: SessionTotals) -> None:
        self._session_totals = session_totals
        self._session_id = ""
        self._earlier_totals: UsageReported | None = None
        self._tokens_by_call: dict[str, tuple[int, int]] = {}
        """The input and output tokens that have been reported for each of Claude Code's requests."""
        self._run_usage: UsageReported | None = None
        self._session_usage: UsageReported | None = None
        """Includes the session's earlier runs. For Claude Code, only this has subagents and the cost."""

    def read_record(self, record: dict[str, Any]) -> UsageReported | None:
        """Return the usage to report now. A run's totals wait for `finish`."""
        match record:
            case {"session_id": str(session_id)} | {"thread_id": str(session_id)}:
                self._session_id = session_id
        match record:
            # Claude Code.
            case {"type": "assistant", "message": {"id": str(call_id), "usage": dict(usage)}}:
                return self._read_call(call_id, usage)
            case {"type": "result", "modelUsage": dict(models), "total_cost_usd": int(cost) | float(cost)}:
                self._run_usage = _sum_tokens(
                    [record.get("usage")], _CLAUDE_CALL_INPUT_KEYS, ["output_tokens"]
                )
                tokens = _sum_tokens(models.values(), _CLAUDE_MODEL_INPUT_KEYS, ["outputTokens"])
                self._session_usage = replace(tokens, cost_usd=cost)
            # Codex.
            case {"type": "turn.completed", "usage": dict(usage)}:
                self._session_usage = _sum_tokens([usage], ["input_tokens"], ["output_tokens"])
            # Gemini CLI. In a stream, only its total includes the tokens of thoughts.
            case {"type": "result", "stats": dict(stats)}:
                inputs = _sum_counts(stats, ["input_tokens"])
                outputs = max(
                    _sum_counts(stats, ["output_tokens"]), _sum_counts(stats, ["total_tokens"]) - inputs
                )
                self._run_usage = UsageReported(input_tokens=inputs, output_tokens=outputs)
            case {"stats": {"models": dict(models)}}:
                counts = [model.get("tokens") for model in models.values() if isinstance(model, dict)]
                self._run_usage = _sum_tokens(counts, ["prompt"], ["candidates", "thoughts"])
        return None

    def finish(self) -> UsageReported | None:
        """Return what the run's totals add to the usage that has already been reported."""
        usage = self._subtract_earlier_runs(self._session_usage) if self._session_usage else self._run_usage
        calls = self._tokens_by_call.values()
        return usage and _subtract_tokens(
            usage, sum(each[0] for each in calls), sum(each[1] for each in calls)
        )

    def _subtract_earlier_runs(self, totals: UsageReported) -> UsageReported:
        # A run that made no request may report 0 for a session that has used more.
        if not (self._session_id and totals.input_tokens):
            return totals
        earlier = self._earlier_totals or self._session_totals.load_totals(self._session_id)
        self._session_totals.save_totals(self._session_id, totals)
        earlier_cost = earlier.cost_usd or 0
        # A total that fell was restarted by the agent.
        if totals.input_tokens < (earlier.input_tokens or 0) or (totals.cost_usd or 0) < earlier_cost:
            return totals
        if earlier.input_tokens is None and earlier.cost_usd is not None and self._run_usage:
            tokens = self._run_usage
        else:
            tokens = _subtract_tokens(totals, earlier.input_tokens or 0, earlier.output_tokens or 0)
        return replace(tokens, cost_usd=totals.cost_usd and totals.cost_usd - earlier_cost)

    def _read_call(self, call_id: str, usage: dict[str, Any]) -> UsageReported | None:
        """Claude Code repeats a request's usage with each block of the response."""
        if self._earlier_totals is None and self._session_id:
            self._earlier_totals = earlier = self._session_totals.load_totals(self._session_id)
            # If this run is killed, the next cannot tell which of the session's tokens were reported.
            self._session_totals.save_totals(self._session_id, UsageReported(cost_usd=earlier.cost_usd or 0))
        old_inputs, old_outputs = self._tokens_by_call.get(call_id, (0, 0))
        inputs = max(old_inputs, _sum_counts(usage, _CLAUDE_CALL_INPUT_KEYS))
        outputs = max(old_outputs, _sum_counts(usage, ["output_tokens"]))
        if (inputs, outputs) == (old_inputs, old_outputs):
            return None
        self._tokens_by_call[call_id] = inputs, outputs
        return UsageReported(input_tokens=inputs - old_inputs, output_tokens=outputs - old_outputs)


def _subtract_tokens(usage: UsageReported, input_tokens: int, output_tokens: int) -> UsageReported:
    return replace(
        usage,
        input_tokens=max(0, (usage.input_tokens or 0) - input_tokens),
        output_tokens=max(0, (usage.output_tokens or 0) - output_tokens),
    )


def _sum_tokens(rows: Iterable[Any], input_keys: Iterable[str], output_keys: Iterable[str]) -> UsageReported:
    counts = [(_sum_counts(row, input_keys), _sum_counts(row, output_keys)) for row in rows]
    return UsageReported(
        input_tokens=sum(each[0] for each in counts), output_tokens=sum(each[1] for each in counts)
    )


def _sum_counts(row: Any, keys: Iterable[str]) -> int:
    values = map(row.get, keys) if isinstance(row, dict) else ()
    return sum(value for value in values if isinstance(value, int) and value > 0)
