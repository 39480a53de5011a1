"""The usual level of a series, from the observations that this process has read."""

from array import array

from cityahead.operators.events import HOUR_MS

HOURS_PER_DAY, HOURS_PER_WEEK = 24, 168


class WeeklyMeans:
    """The mean of one channel of one entity in each hour of the week, in UTC."""

    __slots__ = ("_counts", "_first_hour", "_last_hour", "_sums")

    def __init__(self, first_time_ms: int) -> None:
        self._sums, self._counts = array("d", [0]) * HOURS_PER_WEEK, array("I", [0]) * HOURS_PER_WEEK
        self._first_hour = self._last_hour = first_time_ms // HOUR_MS

    def add_value(self, time_ms: int, value: float) -> None:
        self._last_hour = time_ms // HOUR_MS
        self._sums[self._last_hour % HOURS_PER_WEEK] += value
        self._counts[self._last_hour % HOURS_PER_WEEK] += 1

    def get_mean(self, time_ms: int) -> float | None:
        """Return the mean in the hour of the week of `time_ms`, or else in that hour of the day.

        A period counts only if the observed span has that hour in another week or day than `time_ms` itself.
        """
        hour = time_ms // HOUR_MS
        for period in (HOURS_PER_WEEK, HOURS_PER_DAY):
            hours = slice(hour % period, None, period)
            has_other_period = hour - period >= self._first_hour or hour + period <= self._last_hour
            if has_other_period and (count := sum(self._counts[hours])):
                return sum(self._sums[hours]) / count
        return None
