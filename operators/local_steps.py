"""Conversion between UTC and a zone's wall clock, and steps that start at local midnight all year."""

import numpy as np

from cityahead.operators.calendar import get_offset_transitions
from cityahead.operators.events import HOUR_MS, Array


class WallClock:
    """A wall time is epoch milliseconds plus the UTC offset of the zone."""

    def __init__(self, timezone: str) -> None:
        self._transitions, self._offsets = get_offset_transitions(timezone)
        # The wall time of each transition, by the offset before it and by the offset after it.
        self._wall_before = self._transitions + self._offsets[:-1]
        self._wall_after = self._transitions + self._offsets[1:]

    def to_wall_time(self, times_ms: Array) -> Array:
        return np.asarray(times_ms + self._offsets[self._transitions.searchsorted(times_ms, "right")])

    def to_utc(self, wall_ms: Array) -> tuple[Array, Array]:
        """Return the times by the offset before a nearby clock change, and by the offset after it.

        The first is earlier for a wall time that the change repeats, and later for one that it skips.
        """
        indices = [edges.searchsorted(wall_ms, "right") for edges in (self._wall_before, self._wall_after)]
        return wall_ms - self._offsets[np.minimum(*indices)], wall_ms - self._offsets[np.maximum(*indices)]

    def to_first_time(self, wall_ms: Array) -> Array:
        """Return the first time at which the clock shows `wall_ms` or later."""
        indices = self._wall_before.searchsorted(wall_ms, "right")
        return np.asarray(
            np.maximum(wall_ms - self._offsets[indices], np.append(-np.inf, self._transitions)[indices]),
            np.int64,
        )


class LocalSteps:
    """A step that divides an hour has a fixed length. Any other follows the wall clock."""

    def __init__(self, step_ms: int, timezone: str) -> None:
        self.step_ms, self.clock = step_ms, WallClock(timezone)
        self._is_fixed = HOUR_MS % step_ms == 0
        self._phase_ms = int(get_offset_transitions(timezone)[1][-1]) % step_ms

    def get_indices(self, times_ms: Array) -> Array:
        """Return the index of the step that contains each of `times_ms`."""
        if self._is_fixed:
            return np.asarray((times_ms + self._phase_ms) // self.step_ms)
        indices = self.clock.to_wall_time(times_ms) // self.step_ms
        # The second pass of a repeated hour belongs to the step in which the first pass ended.
        while (is_past_end := times_ms >= self.get_start_times(indices + 1)).any():
            indices += is_past_end
        return np.asarray(indices)

    def get_start_times(self, indices: Array) -> Array:
        """Return the start of each step of `indices`, in epoch milliseconds."""
        if self._is_fixed:
            return np.asarray(indices * self.step_ms - self._phase_ms)
        return self.clock.to_first_time(indices * self.step_ms)
