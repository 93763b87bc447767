"""Hybrid logical clocks. Times are epoch milliseconds."""

from datetime import UTC, datetime, timedelta

import msgspec

from covey.protocol.canonical_json import get_utf16_sort_key

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
DAY_MS = 24 * 60 * MINUTE_MS
MAX_SKEW_MS = DAY_MS
"""How far ahead of the local clock a stamp may be in protocol v4."""
MAX_COVEY_SKEW_MS = 1_000 * 365 * DAY_MS
"""The same between Covey nodes. It is beyond any wrong clock, and keeps every stamp a valid date."""
MAX_COUNTER = 999_999

Rank = tuple[int, int, str]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class HlcTimestamp(msgspec.Struct, frozen=True, gc=False):
    """Wall time `w`, logical counter `c` and node id `n`."""

    w: int
    c: int
    n: str

    @property
    def rank(self) -> Rank:
        return self.w, self.c, get_utf16_sort_key(self.n)


class HybridClock:
    """Issues timestamps that are later than every one that it has issued."""

    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._wall = 0
        self._counter = 0

    def next_timestamp(self, now: int) -> HlcTimestamp:
        if now > self._wall or self._wall > now + MAX_SKEW_MS:
            # The second condition means that the system clock was set back: peers would reject these
            # timestamps.
            self._wall, self._counter = now, 0
        elif self._counter < MAX_COUNTER:
            self._counter += 1
        else:
            self._wall, self._counter = min(self._wall + 1, now + MAX_SKEW_MS), 0
        return HlcTimestamp(self._wall, self._counter, self._node_id)


def increment_timestamp(stamp: HlcTimestamp, node_id: str) -> HlcTimestamp:
    """Return the first timestamp of `node_id` with a later time or counter than `stamp`."""
    if stamp.c < MAX_COUNTER:
        return HlcTimestamp(stamp.w, stamp.c + 1, node_id)
    return HlcTimestamp(stamp.w + 1, 0, node_id)


def format_iso(epoch_ms: int) -> str:
    return (_EPOCH + timedelta(milliseconds=epoch_ms)).isoformat(timespec="milliseconds")[:-6] + "Z"


def parse_iso(text: str) -> int | None:
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        return None
    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)
