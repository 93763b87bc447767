"""Tokens and cost: the replicated record of an attempt, its totals, and the limits on them."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from covey.protocol.ops import RECORD_PREFIX

USAGE_PREFIX = RECORD_PREFIX + "usage/"
MAX_TOKENS = 10**15
MAX_COST_USD = 10**9
MAX_AGENT_NAME_LENGTH = 64
WARNING_FRACTION = 0.8

TokenCount = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Cost = Annotated[float, Meta(ge=0, le=MAX_COST_USD)]
AttemptId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}$", max_length=16)]
Day = Annotated[str, Meta(pattern=r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$", max_length=10)]
BudgetState = Literal["within", "warning", "exhausted"]
Reservation = Literal["none", "request", "keep"]
"""Whether an attempt releases, requests or keeps a share of its run's remaining cost for one turn."""


class Usage(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """None means that no agent reported the value. `input_tokens` includes cached ones."""

    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    cost_usd: Cost | None = None
    has_unreported_tokens: bool = False
    """Some of the work reported no tokens, so a count is a lower bound."""
    has_unreported_cost: bool = False

    @property
    def total_tokens(self) -> int | None:
        counts = [count for count in (self.input_tokens, self.output_tokens) if count is not None]
        return sum(counts) if counts else None

    def format_tokens(self, count: int | None) -> str:
        return "unknown" if count is None else f"{count:,}{'+' * self.has_unreported_tokens}"

    def format_cost(self) -> str:
        return (
            "unknown"
            if self.cost_usd is None
            else format_dollars(self.cost_usd) + "+" * self.has_unreported_cost
        )

    def describe(self) -> str:
        return f"tokens {self.format_tokens(self.total_tokens)}, cost {self.format_cost()}"


UNREPORTED = Usage(has_unreported_tokens=True, has_unreported_cost=True)


class AttemptRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel"):
    """An attempt's running totals. Each write replaces the last, so a repeated one counts nothing twice."""

    started_at: Annotated[int, Meta(ge=0, le=253_402_214_400_000)]
    """A Unix time in milliseconds."""
    agent: Annotated[str, Meta(max_length=MAX_AGENT_NAME_LENGTH)]
    run_id: Annotated[str, Meta(max_length=128)] = ""
    """The hub's run, if the task is one of its steps."""
    days: Annotated[dict[Day, Usage], Meta(min_length=1)]
    """By the local date on which the usage was reported."""

    @property
    def usage(self) -> Usage:
        return sum_usage(self.days.values())


class Budget(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """0 means no limit. `max_tokens` limits the sum of input and output tokens."""

    max_cost_usd: Cost = 0
    max_tokens: TokenCount = 0

    def __bool__(self) -> bool:
        return bool(self.max_cost_usd or self.max_tokens)

    def get_state(self, usage: Usage) -> BudgetState:
        fraction = max(self._compute_fractions(usage))
        return "exhausted" if fraction >= 1 else "warning" if fraction >= WARNING_FRACTION else "within"

    def get_nearest_option(self, usage: Usage) -> str:
        """Return the command-line option of the limit that `usage` is nearest to, with its placeholder."""
        cost_fraction, token_fraction = self._compute_fractions(usage)
        return "--max-cost USD" if self.max_cost_usd and cost_fraction >= token_fraction else "--max-tokens N"

    def compute_minimum_limit(self, usage: Usage) -> float:
        """Return the least raise of the limit in `get_nearest_option` that leaves room beyond `usage`."""
        if self.get_nearest_option(usage).startswith("--max-cost"):
            return (int(round(max(self.max_cost_usd, usage.cost_usd or 0) * 100, 6)) + 1) / 100
        return max(self.max_tokens, usage.total_tokens or 0) + 1

    def describe(self) -> str:
        limits = [format_dollars(self.max_cost_usd)] * bool(self.max_cost_usd)
        return " or ".join(limits + [f"{self.max_tokens:,} tokens"] * bool(self.max_tokens))

    def describe_use(self, usage: Usage) -> str:
        """Return how much of the nearest limit `usage` takes, as in "$4.10 of $5.00"."""
        cost_fraction, token_fraction = self._compute_fractions(usage)
        if self.max_cost_usd and cost_fraction >= token_fraction:
            return f"{usage.format_cost()} of {format_dollars(self.max_cost_usd)}"
        return f"{usage.format_tokens(usage.total_tokens)} of {self.max_tokens:,} tokens"

    def build_question(self, usage: Usage, task_id: str) -> str:
        """Return the question with which the task `task_id` waits for a higher limit."""
        return (
            f"It has used {self.describe_use(usage)}. To continue it, raise the limit: "
            f"covey task edit {task_id} {self.get_nearest_option(usage)}"
        )

    def _compute_fractions(self, usage: Usage) -> tuple[float, float]:
        return (
            round((usage.cost_usd or 0) / self.max_cost_usd, 9) if self.max_cost_usd else 0,
            (usage.total_tokens or 0) / self.max_tokens if self.max_tokens else 0,
        )


def get_usage_key(task_id: str, attempt_id: str) -> str:
    return f"{USAGE_PREFIX}{task_id}/{attempt_id}"


def sum_usage(parts: Iterable[Usage]) -> Usage:
    """Return the total of `parts`, capped at the limits of the fields' types."""
    parts = list(parts)
    has_unreported_tokens = any(part.has_unreported_tokens for part in parts)
    has_unreported_cost = any(part.has_unreported_cost for part in parts)
    return Usage(
        _sum_values((part.input_tokens for part in parts), MAX_TOKENS, has_unreported_tokens),
        _sum_values((part.output_tokens for part in parts), MAX_TOKENS, has_unreported_tokens),
        _sum_values((part.cost_usd for part in parts), MAX_COST_USD, has_unreported_cost),
        has_unreported_tokens,
        has_unreported_cost,
    )


def format_dollars(amount: float) -> str:
    """An amount under a cent keeps its first digits, so that it does not read as 0."""
    if 0 < amount < 0.01:
        return f"${amount:.6f}".rstrip("0") if amount >= 1e-6 else "<$0.000001"
    return f"${amount:,.2f}"


def _sum_values[Number: (int, float)](
    values: Iterable[Number | None], maximum: int, is_lower_bound: bool
) -> Number | None:
    """Return None if nothing is known, which includes a lower bound of 0."""
    known = [value for value in values if value is not None]
    total = min(round(sum(known), 9), maximum)
    return total if total or (known and not is_lower_bound) else None
