"""Local time and working days, in a model's time zone."""

from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np

from cityahead.operators.events import DAY_MS, LATEST_TIME, SECOND_MS, Array
from cityahead.operators.metadata import ModelMetadata

_DAY_COUNT = LATEST_TIME // DAY_MS + 400  # Forecasts reach past the latest event.


@cache
def get_offset_transitions(timezone: str) -> tuple[Array, Array]:
    """Return the [n] times at which the UTC offset changes, and the [n + 1] offsets around them, in ms.

    Arrow's `local_timestamp` is no substitute: it applies no daylight saving time after 2037, and is slower.
    """
    zone = ZoneInfo(timezone)

    def get_offset_s(second: int) -> int:
        delta = datetime.fromtimestamp(second, zone).utcoffset()
        return int(delta.total_seconds()) if delta else 0

    stride_s = 6 * DAY_MS // SECOND_MS
    transitions, offsets = [], [get_offset_s(0)]
    for end in range(stride_s, _DAY_COUNT * DAY_MS // SECOND_MS, stride_s):
        if get_offset_s(end) != offsets[-1]:
            before, after = end - stride_s, end
            while after - before > 1:
                middle = (before + after) // 2
                before, after = (middle, after) if get_offset_s(middle) == offsets[-1] else (before, middle)
            transitions.append(after)
            offsets.append(get_offset_s(after))
    return np.array(transitions, np.int64) * SECOND_MS, np.array(offsets, np.int64) * SECOND_MS


def weekday(local: Array) -> Array:
    """Return the day of the week of each `local` time, with 0 for Monday."""
    day: Array = (local // DAY_MS + 3) % 7
    return day


class Calendar:
    def __init__(self, metadata: ModelMetadata) -> None:
        self._transitions, self._offsets = get_offset_transitions(metadata.timezone)
        self._workdays = ~np.isin(weekday(np.arange(_DAY_COUNT) * DAY_MS), metadata.weekend)
        for dates, is_workday in ((metadata.working_weekends, True), (metadata.holidays, False)):
            days = np.array(dates, "datetime64[D]").astype(np.int64)
            self._workdays[days[(days >= 0) & (days < _DAY_COUNT)]] = is_workday

    def to_local_time(self, time: Array) -> Array:
        """Return the epoch milliseconds `time`, of any shape, plus their UTC offsets."""
        if not time.size:
            return time
        first, last = np.searchsorted(self._transitions, [time.min(), time.max()], "right")
        local: Array = (
            time + self._offsets[first + np.searchsorted(self._transitions[first:last], time, "right")]
        )
        return local

    def is_workday(self, local: Array) -> Array:
        """Return whether each `local` time is on a workday, which a working weekend is too."""
        return self._workdays.take(local // DAY_MS, mode="clip")
