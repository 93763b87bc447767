"""Conversions for ids, times, credits and JSON. Internally, times are epoch ms and credits are cents."""

import functools
import random
from datetime import UTC, datetime
from decimal import Decimal
from time import time_ns

import msgspec

from covey.hub.errors import build_validation_error
from covey.protocol.canonical_json import encode_canonical

MINUTE = 60_000
HOUR = 60 * MINUTE
DAY = 24 * HOUR

# Seeded once, since a system call for each id would release the GIL.
_rng = random.Random()
_last_tick = 0


def generate_id(kind: str) -> str:
    """Return a new id with the prefix `kind`. It is not secret.

    Ids increase monotonically, so that a batch keeps its order and new rows share the last pages of an index.
    """
    global _last_tick
    _last_tick = tick = max(time_ns() // 1000, _last_tick + 1)
    return f"{kind}_{tick:014x}{_rng.getrandbits(56):014x}"


@functools.lru_cache(maxsize=1024)
def format_time(time_ms: int) -> str:
    return datetime.fromtimestamp(time_ms / 1000, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def parse_time(text: str) -> int:
    """Parse ISO 8601 `text` to epoch ms, assuming UTC if it has no zone. Raises ValueError."""
    parsed = datetime.fromisoformat(text)
    return round(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp() * 1000)


def to_cents(amount: float) -> int:
    if float(amount).is_integer():
        return int(amount) * 100
    cents = Decimal(str(amount)) * 100
    if not cents.is_finite() or abs(cents - round(cents)) > Decimal("1e-6"):
        raise build_validation_error(
            f"{amount} is not a whole number of hundredths.", "Use at most two decimals."
        )
    return round(cents)


def to_credits(cents: int) -> float:
    return cents / 100 if cents % 100 else cents // 100


def encode_json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    # JavaScript clients send lone surrogates, and asset ids are hashed over them.
    except UnicodeEncodeError:
        return encode_canonical(value)


def parse_keywords(raw_value: str | list[str]) -> list[str]:
    """Return the distinct, stripped items of a list or a comma-separated string."""
    parts = raw_value.split(",") if isinstance(raw_value, str) else raw_value
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))
