"""The options --max-cost and --max-tokens, which several commands share."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import click

from covey.protocol.usage import MAX_COST_USD, MAX_TOKENS

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_NUMBER = r"(\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d*\.?\d+)"


class _Limit(click.ParamType[float]):
    """A number of dollars or tokens. 0 is accepted only where it removes an earlier limit."""

    name = "limit"

    def __init__(self, *, is_cost: bool, allow_zero: bool) -> None:
        self._is_cost = is_cost
        self._allow_zero = allow_zero

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        pattern = rf"\$?{_NUMBER}()" if self._is_cost else rf"{_NUMBER}([kmb]?)"
        if not (match := re.fullmatch(pattern, str(value).strip().lower().replace("_", ""))):
            expected = "dollars, such as 5 or 0.25" if self._is_cost else "tokens, such as 200000, 500k or 2M"
            self.fail(f"{value!r} is not a number of {expected}.", param, ctx)
        number = Decimal(match[1].replace(",", "")) * _MULTIPLIERS[match[2]]
        maximum = MAX_COST_USD if self._is_cost else MAX_TOKENS
        if number > maximum or not (number or self._allow_zero):
            self.fail(f"It must be above 0 and at most {maximum:,}.", param, ctx)
        if not self._is_cost and number % 1:
            self.fail("It must be a whole number.", param, ctx)
        return float(number) if self._is_cost else int(number)


def add_budget_options[Command: Callable[..., Any]](
    effect: str, *, allow_zero: bool = False
) -> Callable[[Command], Command]:
    """Add the options, as `max_cost_usd` and `max_tokens`. `effect` starts their help, as in "Stop"."""
    suffix = " 0 removes the limit." * allow_zero
    add_cost_option = click.option(
        "--max-cost",
        "max_cost_usd",
        type=_Limit(is_cost=True, allow_zero=allow_zero),
        metavar="USD",
        help=f"{effect} once its agents report this cost.{suffix}",
    )
    add_token_option = click.option(
        "--max-tokens",
        type=_Limit(is_cost=False, allow_zero=allow_zero),
        metavar="N",
        help=f"{effect} once its agents report this many tokens, such as 500k or 2M.{suffix}",
    )
    return lambda command: add_cost_option(add_token_option(command))
