"""The geometry of a chart of stacked bars, in percent of its plot area."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

_MAX_DAY_LABELS = 5
_BAR_FRACTION = 0.7


class Segment(Struct):
    series_index: int
    y: float
    height: float


class Bar(Struct):
    day: str
    x: float
    width: float
    has_label: bool
    segments: list[Segment]


class Chart(Struct):
    ticks: list[tuple[float, float]]
    """The value and the y position of each grid line."""
    bars: list[Bar]


def build_chart(values_by_day: Mapping[str, Sequence[float]]) -> Chart:
    """`values_by_day` has each day in order, with one value for each series."""
    highest = max(map(sum, values_by_day.values())) or 1
    magnitude = 10 ** math.floor(math.log10(highest / 4))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if 4 * factor * magnitude >= highest)
    step_count = math.ceil(highest / step)
    day_count = len(values_by_day)
    label_interval, slot_width = math.ceil(day_count / _MAX_DAY_LABELS), 100 / day_count
    bars = []
    for index, (day, values) in enumerate(values_by_day.items()):
        segments, y = [], 100.0
        for series_index, value in enumerate(values):
            y -= (height := 100 * value / (step * step_count))
            segments += [Segment(series_index, round(y, 3), round(height, 3))] * bool(value)
        x = slot_width * (index + (1 - _BAR_FRACTION) / 2)
        has_label = (day_count - 1 - index) % label_interval == 0
        bars.append(Bar(day, round(x, 3), round(slot_width * _BAR_FRACTION, 3), has_label, segments))
    return Chart([(step * index, 100 - 100 * index / step_count) for index in range(step_count + 1)], bars)
