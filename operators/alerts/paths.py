"""Sample paths through a forecast's quantiles, for events that span several steps.

Quantiles describe each step alone. A Gaussian copula joins them: errors h steps apart have the correlation
`correlation ** h`. The paths' quantile levels are fixed, so equal forecasts give equal probabilities.
"""

from functools import lru_cache

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.timeseries.quantiles import interpolate_quantiles
from cityahead.operators.timeseries.settings import DEFAULT_QUANTILE_LEVELS

PATH_COUNT = 100


@lru_cache(64)
def build_path_weights(step_count: int, correlation: float) -> Array:
    """Return [steps, 3, PATH_COUNT] weights that interpolate each path from `low`, the median and `high`."""
    # RandomState's stream is the same in every NumPy release.
    scores = np.random.RandomState(0).standard_normal((step_count, PATH_COUNT))
    for step in range(1, step_count):
        scores[step] = correlation * scores[step - 1] + np.sqrt(1 - correlation**2) * scores[step]
    # Each step uses each of the evenly spaced levels once, so its own distribution has no sampling error.
    levels = (np.arange(PATH_COUNT) + 0.5) / PATH_COUNT
    weights = interpolate_quantiles(np.eye(3), DEFAULT_QUANTILE_LEVELS, levels.tolist())
    return np.ascontiguousarray(weights[:, scores.argsort().argsort()].transpose(1, 0, 2), np.float32)


def build_paths(quantiles: Array, correlation: float) -> Array:
    """Return [steps, entities, PATH_COUNT] values for `quantiles` [entities, 3, steps]."""
    weights = build_path_weights(quantiles.shape[-1], correlation)
    paths: Array = np.ascontiguousarray(quantiles.transpose(2, 0, 1), np.float32) @ weights
    return paths
