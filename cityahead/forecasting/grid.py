"""The time grid of a forecast: its step, its alignment and the clock on which it is regular."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.forecasting.reading import Observations
from cityahead.operators.events import HOUR_MS, SECOND_MS, Array
from cityahead.operators.timeseries.steps import (
    find_gaps,
    find_mode,
    infer_step,
    reject_longer_steps,
    round_to_minutes,
)

MAX_EARLY_MS = 30 * SECOND_MS


@dataclass(frozen=True)
class TimeGrid:
    """Step i starts at i * step_ms + phase_ms, on the wall clock if `is_wall_clock`, else in UTC."""

    timezone: str
    step_ms: int
    phase_ms: int
    is_wall_clock: bool
    tolerance_ms: int
    """A time at most this much before the start of a step belongs to that step."""

    def get_indices(self, time_ms: Array) -> Array:
        """Return the index of the step that contains each of `time_ms`."""
        clock_ms = convert_to_wall_clock(time_ms, self.timezone) if self.is_wall_clock else time_ms
        return np.asarray((clock_ms - self.phase_ms + self.tolerance_ms) // self.step_ms)

    def get_start_times(self, indices: Array) -> Array:
        """Return the start of each step of `indices`, in epoch milliseconds."""
        clock_ms = indices * self.step_ms + self.phase_ms
        return convert_from_wall_clock(clock_ms, self.timezone) if self.is_wall_clock else clock_ms


def convert_to_wall_clock(time_ms: Array, timezone: str) -> Array:
    """Return the wall-clock time in `timezone` at each of `time_ms`, in milliseconds since 1970."""
    return np.asarray(pc.local_timestamp(pa.array(time_ms, pa.timestamp("ms", timezone))).cast(pa.int64()))


def convert_from_wall_clock(clock_ms: Array, timezone: str, ambiguous: str = "earliest") -> Array:
    """Invert `convert_to_wall_clock`. `ambiguous` selects the "earliest" or "latest" of a repeated time."""
    times = pa.array(clock_ms, pa.timestamp("ms"))
    return np.asarray(
        pc.assume_timezone(times, timezone, ambiguous=ambiguous, nonexistent="latest").cast(pa.int64())
    )


def build_grid(observations: Observations, timezone: str, step_ms: int | None) -> TimeGrid:
    """Return a grid of `step_ms` aligned with local midnight, or with None the grid that the rows lie on."""
    gaps = find_gaps(observations)
    if step_ms is None:
        grid = _align_grid(observations.time_ms, timezone, infer_step(gaps))
    else:
        newest_ms = observations.time_ms.max(keepdims=True)
        is_wall_clock = step_ms > HOUR_MS
        phase_ms = 0 if is_wall_clock else int((newest_ms - convert_to_wall_clock(newest_ms, timezone))[0])
        grid = TimeGrid(timezone, step_ms, phase_ms, is_wall_clock, min(MAX_EARLY_MS, step_ms // 100))
    if step_ms is None or observations.is_count:
        reject_longer_steps(observations, gaps, grid.step_ms, timezone, min_gap_count=2)
    return grid


def _align_grid(time_ms: Array, timezone: str, step_ms: int) -> TimeGrid:
    """Return the grid on which most of `time_ms` lie. Each time then belongs to the nearest step."""
    utc_phase_ms, utc_count = find_mode(round_to_minutes(time_ms) % step_ms)
    if step_ms > HOUR_MS:
        phase_ms, count = find_mode(round_to_minutes(convert_to_wall_clock(time_ms, timezone)) % step_ms)
        if count >= utc_count:
            return TimeGrid(timezone, step_ms, phase_ms, True, step_ms // 2)
    return TimeGrid(timezone, step_ms, utc_phase_ms, False, step_ms // 2)
