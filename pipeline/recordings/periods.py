"""Reads column names as times of day."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from cityahead.operators.events import DAY_MS, HOUR_MS, MINUTE_MS

MAX_HOUR = 29
"""A service day may run past midnight."""
_TIME_OF_DAY = re.compile(
    r"(?:(?:h|hr|hour)[ _]?)?(?P<hour>\d{1,2})(?:[:.h_]?(?P<minute>[0-5]\d))?(?::00)?"
    r" ?(?P<meridiem>[ap]m)?(?:h|시|時|时| uhr)?"
    r"(?: ?(?:[-~\N{EN DASH}]|to) ?(?P<end_hour>\d{1,2})[\d:.h_]*"
    r" ?(?P<end_meridiem>[ap]m)?(?:시|時|时| uhr|시간대)?)?",
    re.I,
)


@lru_cache(4096)
def parse_time_of_day(name: str) -> int | None:
    """Return the milliseconds after midnight of a name such as 07:00, 7 AM, H07 or 07:00-07:15, or None."""
    if not (match := _TIME_OF_DAY.fullmatch(name.strip())) or int(match["hour"]) > MAX_HOUR:
        return None
    hour = int(match["hour"])
    if meridiem := match["meridiem"] or match["end_meridiem"]:
        is_afternoon = meridiem.lower() == "pm"
        if not match["meridiem"] and hour % 12 > int(match["end_hour"]) % 12:  # 11-12PM starts at 11 AM.
            is_afternoon = not is_afternoon
        hour = hour % 12 + 12 * is_afternoon
    return hour * HOUR_MS + int(match["minute"] or 0) * MINUTE_MS


def find_periods(names: Sequence[str]) -> dict[str, int]:
    """Return the milliseconds after midnight of those `names` that are times of day.

    Columns that wrap around, as in 05:00 to 23:00 and then 00:00, continue into the next day.
    """
    periods = {name: offset_ms for name in names if (offset_ms := parse_time_of_day(name)) is not None}
    offsets_ms = np.array(list(periods.values()), np.int64)
    wraps = np.flatnonzero(np.diff(offsets_ms) < 0)
    if len(wraps) == 1 and offsets_ms[-1] < offsets_ms[0] and offsets_ms[wraps[0]] > DAY_MS / 2:
        offsets_ms[wraps[0] + 1 :] += DAY_MS
    return dict(zip(periods, offsets_ms.tolist(), strict=True))
