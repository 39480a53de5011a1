"""Infers the step of a set of series from the times of their rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cityahead.errors import CityaheadError
from cityahead.operators.durations import format_duration, format_time
from cityahead.operators.events import DAY_MS, HOUR_MS, MINUTE_MS, Array
from cityahead.operators.timeseries.pretrained import MAX_STEP_MS, MIN_STEP_MS

MIXED_STEPS_ADVICE = "Set step to the longest one to aggregate the others, or forecast them separately"
MIN_HISTORY_STEPS = 3
MIN_HISTORY_MS = 2 * HOUR_MS
STEP_WINDOW_MS = 64 * DAY_MS
"""Only this much recent history determines the step, so an older change of step is no error."""
MIN_COARSE_RUN_LENGTH = 16
"""This many consecutive equal gaps longer than the step are another step, not missing rows."""


@dataclass(frozen=True)
class RowTimes:
    """Rows sorted by entity and time. Arrays have the shape [row]."""

    is_count: bool
    """True for stations, whose values add up over time, and False for sensors."""
    entities: list[str]
    entity_indices: Array
    time_ms: Array


class Gaps(NamedTuple):
    """The durations between consecutive rows of one entity, rounded to minutes."""

    start_rows: Array
    durations_ms: Array


def get_min_history_length(step_ms: int) -> int:
    """Return in how many steps of `step_ms` the pretrained model needs a value of a series."""
    return max(MIN_HISTORY_STEPS, -(-MIN_HISTORY_MS // step_ms))


def round_to_minutes(durations_ms: Array) -> Array:
    """Return `durations_ms` rounded to the nearest minute. Half a minute rounds down."""
    return np.asarray((durations_ms + MINUTE_MS // 2 - 1) // MINUTE_MS * MINUTE_MS)


def find_mode(values: Array) -> tuple[int, int]:
    """Return the commonest of `values`, and its count."""
    unique_values, counts = np.unique(values, return_counts=True)
    return int(unique_values[counts.argmax()]), int(counts.max())


def find_gaps(rows: RowTimes) -> Gaps:
    """Return the gaps of `rows` that start within `STEP_WINDOW_MS` of the newest one."""
    durations_ms = np.diff(rows.time_ms)
    start_rows = np.flatnonzero((np.diff(rows.entity_indices) == 0) & (durations_ms > 0))
    start_ms = rows.time_ms[start_rows]
    start_rows = start_rows[start_ms >= start_ms.max(initial=0) - STEP_WINDOW_MS]
    return Gaps(start_rows, round_to_minutes(durations_ms[start_rows]))


def infer_step(gaps: Gaps) -> int:
    """Return the commonest of `gaps`. Raise `CityaheadError` unless it is from a minute to a day."""
    if not len(gaps.durations_ms):
        raise CityaheadError(
            "the history is too short: no station or sensor has values at two different times"
        )
    step_ms, _ = find_mode(gaps.durations_ms)
    if step_ms < MIN_STEP_MS:
        raise CityaheadError(
            "most rows are less than a minute apart: set step to 1min or longer to aggregate them"
        )
    if step_ms > MAX_STEP_MS:
        raise CityaheadError(f"most rows are {format_duration(step_ms)} apart, and the longest step is 1d")
    return step_ms


def reject_longer_steps(rows: RowTimes, gaps: Gaps, step_ms: int, timezone: str, min_gap_count: int) -> None:
    """Raise `CityaheadError` if an entity reports regularly at a longer step than `step_ms`.

    An entity with fewer than `min_gap_count` gaps is not checked.
    """
    entity_indices, gaps_ms = rows.entity_indices[gaps.start_rows], gaps.durations_ms
    run_starts = np.flatnonzero(
        (np.diff(gaps_ms, prepend=-1) != 0) | (np.diff(entity_indices, prepend=-1) != 0)
    )
    run_lengths = np.diff(run_starts, append=len(gaps_ms))
    gap_counts = np.bincount(entity_indices)[entity_indices[run_starts]]
    is_regular = run_lengths >= np.clip(gap_counts, min_gap_count, MIN_COARSE_RUN_LENGTH)
    if not rows.is_count:  # A reading is valid at any step, so a short run is only a gap.
        is_regular &= 8 * run_lengths >= gap_counts
    for start in run_starts[is_regular & (gaps_ms[run_starts] > step_ms)][:1]:
        time = format_time(rows.time_ms[gaps.start_rows[start]], timezone)
        raise CityaheadError(
            f"mixed steps: the step is {format_duration(step_ms)}, but "
            f"{rows.entities[entity_indices[start]]} has a row every "
            f"{format_duration(gaps_ms[start])} from {time}. {MIXED_STEPS_ADVICE}"
        )
