"""Reads from an agent's message when its usage limit ends."""

import contextlib
import datetime
import re
import zoneinfo

MAX_RESET_SECONDS = 8 * 86_400
_MAX_CLOCK_SKEW = datetime.timedelta(hours=1)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_UNIT_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_TIMESTAMP = re.compile(r"(?:limit reached\||\"resets_?at\": ?)(\d{10})\b", re.IGNORECASE)
_DELAY = re.compile(
    r"(?:try again|retry|resets?) (?:in|after):? ((?:[\d.]+ ?[a-z]+,? ?(?:and )?)+)", re.IGNORECASE
)
_DELAY_MILLISECONDS = re.compile(r"\bretryDelayMs: (\d{1,12})\b")
_CLOCK_TIME = re.compile(
    r"(?:try again|resets?) (?:at |on )?"
    rf"(?:(?P<month>{'|'.join(_MONTHS)})[a-z]* (?P<day>\d\d?)(?:st|nd|rd|th)?,? (?:\d{{4}},? )?(?:at )?)?"
    r"(?P<hour>\d\d?)(?=:\d\d|\s?[ap]m)(?::(?P<minute>\d\d))?\s?(?P<period>[ap]m)?"
    r"(?: \((?P<zone>[\w/+-]+)\))?",
    re.IGNORECASE,
)


def parse_reset_time(message: str, now: float) -> float | None:
    """Return the Unix time that `message` gives, or None if it gives none within the next 8 days."""
    reset_time = now
    if timestamp := _TIMESTAMP.search(message):
        reset_time = int(timestamp[1])
    elif delay := _DELAY.search(message):
        parts = re.findall(r"(\d+(?:\.\d+)?) ?(d|h|m(?!s|ill)|s)", delay[1].lower())
        reset_time += sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    elif delay := _DELAY_MILLISECONDS.search(message):
        reset_time += int(delay[1]) / 1000
    elif clock_time := _CLOCK_TIME.search(message):
        with contextlib.suppress(ValueError):
            # The clients drop the seconds, so the limit ends within the following minute.
            reset_time = _resolve_clock_time(clock_time, now).timestamp() + 60
    return reset_time if now < reset_time <= now + MAX_RESET_SECONDS else None


def _resolve_clock_time(match: re.Match[str], now: float) -> datetime.datetime:
    """Return the next occurrence of the time in `match`, or the last one if that has only just passed."""
    zone = None
    # Without a time zone database, local time is used, which is what the clients print.
    with contextlib.suppress(zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        zone = zoneinfo.ZoneInfo(match["zone"]) if match["zone"] else None
    earliest = datetime.datetime.fromtimestamp(now, zone) - _MAX_CLOCK_SKEW
    hour = int(match["hour"])
    if match["period"]:
        hour = hour % 12 + 12 * (match["period"].lower() == "pm")
    result = earliest.replace(hour=hour, minute=int(match["minute"] or 0), second=0, microsecond=0)
    if match["month"]:
        month = _MONTHS.index(match["month"].lower()) + 1
        return result.replace(
            year=earliest.year + (month < earliest.month), month=month, day=int(match["day"])
        )
    return result + datetime.timedelta(days=result < earliest)
