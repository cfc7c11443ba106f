"""Dates and time zones. No function reads the clock, so results are deterministic."""

import re
from datetime import datetime, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from dateutil import tz
from dateutil.relativedelta import relativedelta

_OFFSET = re.compile(r"(?:utc|gmt|z|(?=[+-]))(?:([+-])(\d\d?)(?::?([0-5]\d))?)?")
_DATE_CHARS = len("2024-01-31")


def date_diff(start: str, end: str) -> str:
    """The time between two ISO dates or times."""
    first, last = _parse_datetime(start), _parse_datetime(end)
    if (first.tzinfo is None) != (last.tzinfo is None):
        raise ValueError("give an offset such as +02:00 with both times or with neither")
    span = relativedelta(last, first)
    units = ("years", "months", "days", "hours", "minutes", "seconds")
    calendar = ", ".join(f"{getattr(span, unit)} {unit}" for unit in units if getattr(span, unit))
    days, hours = (last - first) / timedelta(days=1), (last - first) / timedelta(hours=1)
    return f"{days:.12g} days or {hours:.12g} hours in all ({calendar or 'the same moment'})"


def date_add(
    date: str, years: int = 0, months: int = 0, weeks: int = 0, days: int = 0, hours: float = 0, minutes: float = 0
) -> str:
    """Add to an ISO date or time, or subtract with negative numbers. Gives the weekday too."""
    start = _parse_datetime(date)
    try:
        span = timedelta(weeks=weeks, days=days, hours=hours, minutes=minutes)
        result = start + relativedelta(years=years, months=months) + span
    except OverflowError, ValueError:
        raise ValueError("the result is outside the years 1 to 9999") from None
    has_time = hours or minutes or len(date.strip()) > _DATE_CHARS
    return f"{(result if has_time else result.date()).isoformat()} ({result:%A}, ISO week {result.isocalendar().week})"


def timezone_convert(time: str, from_zone: str, to_zone: str) -> str:
    """Convert an ISO date and time between zones such as Europe/Berlin and Asia/Tokyo."""
    source_time = _parse_datetime(time)
    source_time = source_time if source_time.tzinfo else source_time.replace(tzinfo=_parse_zone(from_zone))
    if not tz.datetime_exists(source_time):
        raise ValueError(f"the clocks in {from_zone} skip {time}")
    candidates = [source_time, source_time.replace(fold=1)] if tz.datetime_ambiguous(source_time) else [source_time]
    converted = (candidate.astimezone(_parse_zone(to_zone)) for candidate in candidates)
    return " or ".join(f"{result.isoformat()} ({result:%A}, {result.tzname()})" for result in converted)


def _parse_datetime(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(f"'{text:.40}' is not a real date in the form 2024-01-31 or 2024-01-31T15:00") from None


def _parse_zone(name: str) -> tzinfo:
    key = name.strip().lower().replace(" ", "_")
    if offset := _OFFSET.fullmatch(key):
        sign, hours, minutes = offset.groups("0")
        return timezone((-1 if sign == "-" else 1) * timedelta(hours=int(hours), minutes=int(minutes)))
    if key not in _load_zones():
        raise ValueError(f"'{name:.40}' is not a zone. Use a name such as America/New_York, or UTC+2")
    return ZoneInfo(_load_zones()[key])


@cache
def _load_zones() -> dict[str, str]:
    """Zones by lower-case name. Abbreviations are ambiguous, and excluded: EST is used in July, IST is three zones."""
    return {name.lower(): name for name in available_timezones() if "/" in name}
