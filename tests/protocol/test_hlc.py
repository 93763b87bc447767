import itertools

from hypothesis import given
from hypothesis import strategies as st

from covey.protocol import hlc
from covey.protocol.hlc import DAY_MS, HlcTimestamp, HybridClock, format_iso, parse_iso

NOW = 1_785_931_200_000
offsets = st.sampled_from([-5000, -1, 0, 0, 1, 5000])


@given(st.lists(offsets))
def test_timestamp_exceeds_all_issued(clock_offsets):
    clock = HybridClock("a")
    stamps = [clock.next_timestamp(NOW + offset) for offset in clock_offsets]
    assert all(earlier.rank < later.rank for earlier, later in itertools.pairwise(stamps))


def test_the_counter_carries_into_the_wall_time(monkeypatch):
    monkeypatch.setattr(hlc, "MAX_COUNTER", 1)
    clock = HybridClock("a")
    stamps = [clock.next_timestamp(NOW) for _ in range(3)]
    assert [(stamp.w, stamp.c) for stamp in stamps] == [(NOW, 0), (NOW, 1), (NOW + 1, 0)]


def test_timestamps_stay_acceptable_after_large_clock_rollback():
    clock = HybridClock("a")
    clock.next_timestamp(NOW + 3 * DAY_MS)
    assert clock.next_timestamp(NOW) == HlcTimestamp(NOW, 0, "a")


def test_stamps_order_by_wall_then_counter_then_utf16_node():
    ascending = [
        HlcTimestamp(1, 9, "z"),
        HlcTimestamp(2, 0, "z"),
        HlcTimestamp(2, 1, "\U0001f600"),
        HlcTimestamp(2, 1, "\ue000"),
    ]
    assert all(earlier.rank < later.rank for earlier, later in itertools.pairwise(ascending))


def test_iso_formatting_and_parsing():
    assert format_iso(NOW + 7) == "2026-08-05T12:00:00.007Z"
    assert parse_iso("2026-08-05T14:00:00.007+02:00") == parse_iso("2026-08-05T12:00:00.007") == NOW + 7
    assert parse_iso("noon") is None
