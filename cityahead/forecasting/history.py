"""Places observations on a time grid, and selects the series that can be forecast."""

from dataclasses import dataclass

import numpy as np

from cityahead.errors import CityaheadError
from cityahead.forecasting.diagnostics import emit_warning, format_names
from cityahead.forecasting.grid import (
    TimeGrid,
)
from cityahead.forecasting.reading import Observations
from cityahead.operators.durations import format_duration, format_time
from cityahead.operators.events import DAY_MS, HOUR_MS, Array
from cityahead.operators.timeseries.pretrained import get_max_history_length
from cityahead.operators.timeseries.steps import MIXED_STEPS_ADVICE, get_min_history_length

MAX_STALENESS_MS = 7 * DAY_MS
MIN_STEP_COVERAGE = 0.95


@dataclass(frozen=True)
class History:
    """One series per entity and channel, sorted by entity. All end at the newest step of the input."""

    entities: list[str]
    channels: list[str]
    values: Array
    """[series, step]. NaN is missing."""
    step_indices: Array
    """[step] indices on the grid."""


def build_history(observations: Observations, grid: TimeGrid, should_aggregate: bool) -> History:
    """Return the series of `observations` that are recent and long enough, and warn about the others.

    With `should_aggregate`, several rows in one step are summed for stations and averaged for sensors.
    Without it they are an error.
    """
    row_steps = grid.get_indices(observations.time_ms)
    first_step = max(row_steps.min(), row_steps.max() + 1 - get_max_history_length(grid.step_ms))
    step_indices = np.arange(first_step, row_steps.max() + 1)
    step_durations_ms = grid.get_start_times(step_indices + 1) - grid.get_start_times(step_indices)
    shape = (len(observations.entities), len(observations.channels), len(step_indices))
    values, has_rows = np.full(shape, np.nan), np.zeros(shape[:2], bool)
    for channel_index, (channel, channel_values) in enumerate(observations.channels.items()):
        is_observed = ~np.isnan(channel_values)
        has_rows[observations.entity_indices[is_observed], channel_index] = True
        rows = np.flatnonzero(is_observed & (row_steps >= first_step))
        cells = observations.entity_indices[rows].astype(np.int64) * shape[2] + row_steps[rows] - first_step
        if not should_aggregate:
            _reject_shorter_steps(observations, rows, cells, grid)
        counts = _sum_by_cell(cells, np.ones(len(rows)), shape)
        totals = _sum_by_cell(cells, channel_values[rows], shape)
        is_complete = counts > 0
        if should_aggregate and observations.is_count:
            covered_ms = _sum_by_cell(cells, _estimate_row_durations(observations, rows, grid.step_ms), shape)
            is_complete &= covered_ms >= MIN_STEP_COVERAGE * step_durations_ms
            if partial_count := np.count_nonzero(counts) - is_complete.sum():
                emit_warning(
                    f"treated steps of `{channel}` as missing ({partial_count:,} in all): "
                    "their rows cover only part of the step"
                )
        aggregates = totals if observations.is_count else totals / np.maximum(counts, 1)
        values[:, channel_index] = np.where(is_complete, aggregates, np.nan)

    # A newest step that is incomplete in every series is the first one to forecast.
    step_count = 1 + np.flatnonzero(~np.isnan(values).all((0, 1))).max(initial=0)
    entity_indices, channel_indices = np.nonzero(has_rows)
    channels = list(observations.channels)
    history = History(
        [observations.entities[index] for index in entity_indices],
        [channels[index] for index in channel_indices],
        values[has_rows][:, :step_count],
        step_indices[:step_count],
    )
    return _select_series(history, grid)


def _sum_by_cell(cells: Array, weights: Array, shape: tuple[int, int, int]) -> Array:
    """Return [entity, step] sums of `weights`, where `cells` are flat indices into that array."""
    entity_count, _, step_count = shape
    return np.bincount(cells, weights, entity_count * step_count).reshape(entity_count, step_count)


def _reject_shorter_steps(observations: Observations, rows: Array, cells: Array, grid: TimeGrid) -> None:
    """Raise `CityaheadError` if two of `rows` have the same element of `cells`."""
    for index in np.flatnonzero(np.diff(cells) == 0)[:1]:
        first_time, second_time = (
            format_time(time_ms, grid.timezone) for time_ms in observations.time_ms[rows[index : index + 2]]
        )
        raise CityaheadError(
            f"mixed steps: the step is {format_duration(grid.step_ms)}, but "
            f"{observations.entities[observations.entity_indices[rows[index]]]} has rows at {first_time} and "
            f"{second_time}. {MIXED_STEPS_ADVICE}"
        )


def _estimate_row_durations(observations: Observations, rows: Array, step_ms: int) -> Array:
    """Return the time that each of `rows` covers: the shorter gap to a neighbour, and at most `step_ms`."""
    is_same_entity = np.diff(observations.entity_indices[rows], prepend=-1, append=-1) == 0
    gaps_ms = np.where(is_same_entity, np.diff(observations.time_ms[rows], prepend=0, append=0), step_ms)
    durations_ms: Array = np.minimum(gaps_ms[:-1], gaps_ms[1:]).clip(max=step_ms + HOUR_MS)
    return durations_ms


def _select_series(history: History, grid: TimeGrid) -> History:
    is_observed = ~np.isnan(history.values)
    observed_counts = is_observed.sum(1)
    staleness_ms = is_observed[:, ::-1].argmax(1) * grid.step_ms
    is_stale = (staleness_ms > MAX_STALENESS_MS) | (observed_counts == 0)
    min_count = get_min_history_length(grid.step_ms)
    is_short = ~is_stale & (observed_counts < min_count)
    is_selected = ~is_stale & ~is_short
    names = np.array(
        [f"{entity} ({channel})" for entity, channel in zip(history.entities, history.channels, strict=True)]
    )
    origin = format_time(grid.get_start_times(history.step_indices[-1:])[0], grid.timezone)
    newest = f"the newest step, {origin} of {names[is_observed[:, -1].argmax()]}"
    requirement = f"values in at least {min_count} steps of {format_duration(grid.step_ms)}"
    if not is_selected.any():
        raise CityaheadError(
            f"the history is too short: a series needs {requirement}, and the longest that reaches to within "
            f"{format_duration(MAX_STALENESS_MS)} of {newest}, "
            f"has {observed_counts[~is_stale].max(initial=0)}"
        )
    for is_affected, description in (
        (
            is_stale,
            f"no forecast for series with no value within {format_duration(MAX_STALENESS_MS)} of {newest}",
        ),
        (is_short, f"no forecast for series that lack {requirement}"),
        (is_selected & (staleness_ms > 0), f"forecast from older values for series that end before {origin}"),
    ):
        if is_affected.any():
            emit_warning(f"{description}: {format_names(names[is_affected].tolist())}")
    selected = np.flatnonzero(is_selected)
    return History(
        [history.entities[index] for index in selected],
        [history.channels[index] for index in selected],
        history.values[selected],
        history.step_indices,
    )
