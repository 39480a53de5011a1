"""The seasonal naive forecast, from the history of a batch of samples."""

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.timeseries.batches import SeriesSamples
from cityahead.operators.timeseries.history import BLOCK_STEPS


def get_seasonal_ages(horizons: Array, steps_per_day: int) -> list[Array]:
    """Return how many steps before the newest one the daily, then the weekly, value of each horizon is."""
    return [-horizons % season_length for season_length in (steps_per_day, 7 * steps_per_day)]


def predict_seasonal(samples: SeriesSamples, horizons: Array, steps_per_day: int) -> Array:
    """Return [samples, horizons, entities, channels]: the value a week earlier.

    Where that is missing it is the value a day earlier, and then the newest one.
    """
    values: Array = samples.values[samples.context_rows[:, -1:]]
    for ages in get_seasonal_ages(horizons, steps_per_day):
        earlier = _read_values(samples, ages)
        values = np.where(np.isnan(earlier), values, earlier)
    return values


def _read_values(samples: SeriesSamples, ages: Array) -> Array:
    """Return [samples, ages, entities, channels]: the values `ages` steps before each sample's newest."""
    values = np.full((len(samples), len(ages), *samples.values.shape[1:]), np.nan, np.float32)
    is_in_context = ages < samples.context_rows.shape[1]
    values[:, is_in_context] = samples.values[samples.context_rows[:, -1 - ages[is_in_context]]]
    if (is_archived := ~is_in_context & (ages < samples.history.length)).any():
        steps, indices = np.unique(samples.steps[:, None] - ages[is_archived], return_inverse=True)
        frames = [
            samples.history.read_steps(run[0], run[-1] + 1, samples.entities, len(samples.channels))[
                run - run[0]
            ]
            for run in np.split(steps, np.flatnonzero(np.diff(steps) > BLOCK_STEPS) + 1)
        ]
        values[:, is_archived] = np.concatenate(frames)[indices.reshape(len(samples), -1)]
    return values
