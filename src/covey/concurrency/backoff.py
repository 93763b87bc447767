"""Exponential backoff. This module does not import asyncio, so synchronous commands can load it cheaply."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from random import Random

_MAX_JITTER_FACTOR = 1.25
_MAX_EXPONENT = 64
"""Bounds the power of two, which would overflow a float after about 1,000 failures."""


def compute_backoff(
    failure_count: int, initial_seconds: float, max_seconds: float, rng: Random | None = None
) -> float:
    """Return the delay in seconds before the retry that follows `failure_count` consecutive failures.

    The delay is `initial_seconds` for a `failure_count` of 1 or less, and doubles with each further failure
    up to `max_seconds`. With `rng`, a random jitter of up to 25% is then added.
    """
    exponent = min(max(failure_count - 1, 0), _MAX_EXPONENT)
    delay_seconds = min(initial_seconds * 2.0**exponent, max_seconds)
    return delay_seconds * rng.uniform(1, _MAX_JITTER_FACTOR) if rng else delay_seconds
