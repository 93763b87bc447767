"""Parses the start of a period, as people type it."""

import datetime
import re

import click

_UNIT_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}
_UNIT_ABBREVIATIONS = {"secs": "seconds", "mins": "minutes", "hr": "hours", "hrs": "hours"}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DURATION_PART = r"([0-9]+(?:\.[0-9]+)?) ?([a-z]+) ?"
_DAY_AND_TIME = (
    r"(?:last )?(?P<day>[a-z]+|[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2})? ?(?:at )?"
    r"(?:(?<![0-9])(?P<hour>[0-9]{1,2})(?=:| ?[ap]m)(?::(?P<minute>[0-9]{2}))? ?(?P<half>[ap]m)?)?"
)


def parse_since_option(
    _context: click.Context, _parameter: click.Parameter, text: str | None
) -> float | None:
    """Return `text` as a Unix time."""
    if text is None:
        return None
    now = datetime.datetime.now().astimezone()
    try:
        start = parse_since(text, now).timestamp()
    except ValueError, OverflowError, OSError:
        raise click.BadParameter(
            f"{text!r} is not a time. Give one like 8h, 2d, yesterday, friday, 18:00 or 2027-01-08."
        ) from None
    if start > now.timestamp():
        raise click.BadParameter(f"{text!r} is in the future.")
    return max(start, 0)


def parse_since(text: str, now: datetime.datetime) -> datetime.datetime:
    """Return the time that `text` names. One without a zone is local. Raise ValueError if it names none."""
    words = " ".join(text.lower().split())
    if re.fullmatch(f"({_DURATION_PART})+", duration := words.removesuffix(" ago")) and not re.search(
        "[ap]m", duration
    ):
        parts = re.findall(_DURATION_PART, duration)
        return now - datetime.timedelta(seconds=sum(float(count) * _get_unit(unit) for count, unit in parts))
    if not (words and (match := re.fullmatch(_DAY_AND_TIME, words))):
        return datetime.datetime.fromisoformat(text.strip().upper()).astimezone()
    hour = int(match["hour"] or 0)
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(f"hour={hour} is not on a 12-hour clock")
        hour = hour % 12 + 12 * (match["half"] == "pm")
    time_of_day = datetime.time(hour, int(match["minute"] or 0))
    if match["day"]:
        day = _parse_day(match["day"], now.date())
    else:
        day = now.date() - datetime.timedelta(days=time_of_day > now.time())
    return datetime.datetime.combine(day, time_of_day).astimezone()


def _get_unit(name: str) -> int:
    for unit, seconds in _UNIT_SECONDS.items():
        if unit.startswith(_UNIT_ABBREVIATIONS.get(name, name)):
            return seconds
    raise ValueError(f"{name!r} is not a unit")


def _parse_day(name: str, today: datetime.date) -> datetime.date:
    """A weekday is the latest one before `today`."""
    if name[0].isdigit():
        return datetime.date(*map(int, re.split("[-/]", name)))
    days_ago = {"today": 0, "midnight": 0, "yesterday": 1, "week": 7}
    for index, weekday in enumerate(_WEEKDAYS):
        days_ago[weekday] = days_ago[weekday[:3]] = (today.weekday() - index) % 7 or 7
    if name not in days_ago:
        raise ValueError(f"{name!r} is not a day")
    return today - datetime.timedelta(days=days_ago[name])
