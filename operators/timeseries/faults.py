"""Finds stuck runs and isolated spikes in series of values, and estimates a series from its neighbours.

Steps are the first axis of every array, and NaN is a missing value.
"""

import numpy as np

from cityahead.operators.events import Array

SPIKE_SPREADS = 8
"""A spike lies this many times the range of a series' usual values outside that range."""
MIN_COUNT_SPREAD = 20
MIN_COUNT_STEPS = 48
"""Fewer counts may all be of one night, and would make the first ferry or train a spike."""
MIN_DISTINCT_VALUES = 8
MAX_TRIMMED_COUNT = 12
"""The usual range leaves out at most this many of the highest values, and of the lowest."""
MIN_RUN_LENGTH = 6
MAX_RUN_PROBABILITY = 1e-5
"""A run of equal values that is less probable than this is stuck."""
MAX_SCREEN_PROBABILITY = 1e-3
MAX_SHARING_FRACTION = 0.15
"""A value that this many of the other entities also report is a detection limit."""
MAX_REPEAT_RATE = 0.5
"""A series that repeats more of its values, such as rainfall, is never stuck."""
CONTRADICTION_ERRORS = 3
"""A run is also stuck if the neighbours' estimate misses it by this many times its usual error."""
MAX_NEIGHBOURS = 5
MIN_CORRELATION = 0.5
MIN_SHARED_STEPS = 12
MAX_FIT_STEPS = 336


def screen_spikes(values: Array, is_count: bool) -> Array:
    """Return which series of `values` [steps, ...] are worth the cost of `find_spikes`."""
    ordered = np.sort(values, 0)
    last = np.maximum((~np.isnan(values)).sum(0, np.int32, keepdims=True) - 1, 0)
    low, high, highest = (
        np.take_along_axis(ordered, index, 0)[0] for index in (last // 4, last - last // 4, last)
    )
    margin = SPIKE_SPREADS * np.maximum(high - low, is_count * MIN_COUNT_SPREAD)
    is_suspect: Array = (highest > high + margin) | (ordered[0] < low - margin)
    return is_suspect


def screen_runs(values: Array, is_count: bool) -> Array:
    """Return which series of `values` [steps, ..., entities, channels] are worth `find_stuck_steps`.

    They have a long run of a value that few other entities report. In addition, their channel seldom repeats,
    or all channels of their entity do.
    """
    is_observed = ~np.isnan(values)
    repeat_counts = (values[1:] == values[:-1]).sum(0, np.int32)
    has_repeats = repeat_counts >= MIN_RUN_LENGTH // 2
    candidates = values[:, has_repeats]
    positions = _measure_runs(candidates)
    positions *= _is_long_run(candidates, positions, is_count)
    lengths, last_steps = np.zeros((2, *has_repeats.shape), np.int32)
    lengths[has_repeats], last_steps[has_repeats] = positions.max(0), positions.argmax(0)
    counts = is_observed.sum(0, np.int32)
    other_repeats = np.maximum(repeat_counts.sum(-2, keepdims=True) - lengths, 0)
    rates = other_repeats / (counts.sum(-2, keepdims=True) - lengths + 1)
    is_frozen = ((lengths > 0) | (counts == 0)).all(-1, keepdims=True)
    is_suspect: Array = (lengths > 0) & (is_frozen | (rates**lengths < MAX_SCREEN_PROBABILITY))
    *outer_indices, entities, channels = np.nonzero(is_suspect)
    frames = values.swapaxes(-1, -2)[(last_steps[is_suspect], *outer_indices, channels)]
    sharing_counts = (frames == frames[np.arange(len(frames)), entities, None]).sum(1) - 1
    is_suspect[is_suspect.copy()] = sharing_counts < MAX_SHARING_FRACTION * (~np.isnan(frames)).sum(1)
    return is_suspect


def _measure_runs(values: Array) -> Array:
    """Return [steps, series]: each value's position in its run of equal values, from 1. Gaps end no run."""
    is_observed, steps = ~np.isnan(values), np.arange(len(values))[:, None]
    filled = np.take_along_axis(values, np.maximum.accumulate(steps * is_observed), 0)
    is_start = np.ones(values.shape, bool)
    is_start[1:] = filled[1:] != filled[:-1]
    counts = is_observed.cumsum(0)
    positions: Array = (counts + 1 - np.maximum.accumulate(counts * is_start)) * is_observed
    return positions


def _is_long_run(values: Array, lengths: Array, is_count: bool) -> Array:
    """Small counts repeat by chance: a Poisson count equals its mean with probability (2 pi mean)^-0.5."""
    is_long = lengths >= MIN_RUN_LENGTH
    if is_count:
        is_long &= np.maximum(2 * np.pi * values, 1) ** ((1 - lengths) / 2) < MAX_RUN_PROBABILITY
    return is_long


def _split_runs(series: Array) -> tuple[Array, Array]:
    """Return the value and the length of each run of equal values of `series`, which has no gap."""
    starts = np.flatnonzero(np.concatenate([[True], series[1:] != series[:-1]]))
    return series[starts], np.diff(starts, append=len(series))


def find_spikes(values: Array, entity: int, is_count: bool) -> Array:
    """Return the steps at which `entity` has a spike in `values` [steps, entities].

    A value is real if the previous or the next different value is also outside the usual range, or if half of
    the other entities are outside theirs at that step.
    """
    steps = np.flatnonzero(~np.isnan(values[:, entity]))
    run_values, run_lengths = _split_runs(values[steps, entity])
    if len(run_values) < MIN_DISTINCT_VALUES or (is_count and len(steps) < MIN_COUNT_STEPS):
        return steps[:0]
    trimmed_count = min(2 + len(run_values) // 100, MAX_TRIMMED_COUNT)
    low, high = np.sort(run_values)[[trimmed_count, -1 - trimmed_count]]
    if not (spread := max(high - low, is_count * MIN_COUNT_SPREAD)):
        return steps[:0]
    excess = np.maximum(run_values - high, low - run_values) / spread
    is_spike = excess > SPIKE_SPREADS
    is_spike[1:] &= excess[:-1] < 1
    is_spike[:-1] &= excess[1:] < 1
    spikes: Array = steps[is_spike.repeat(run_lengths)]
    return spikes[~_is_shared_extreme(np.delete(values, entity, 1), spikes)] if len(spikes) else spikes


def compute_spike_free_range(part: Array) -> tuple[float, float]:
    """Return a range in which `find_spikes` finds nothing in any series that contains the steps `part`."""
    part = part[~np.isnan(part)]
    run_values = np.sort(_split_runs(part)[0]) if len(part) else part
    if len(run_values) <= 2 * MAX_TRIMMED_COUNT:
        return np.inf, -np.inf
    low, high = run_values[[MAX_TRIMMED_COUNT, -1 - MAX_TRIMMED_COUNT]].tolist()
    margin = (SPIKE_SPREADS - 1) * (high - low)
    return low - margin, high + margin


def _is_shared_extreme(values: Array, steps: Array) -> Array:
    """Return for each of `steps` whether half of the entities in `values` are in their extreme 2% there."""
    at_steps, counts = values[steps], (~np.isnan(values)).sum(0)
    ranks = np.array([np.minimum((values >= row).sum(0), (values <= row).sum(0)) for row in at_steps])
    is_observed = ~np.isnan(at_steps)
    extreme_counts = (is_observed & (ranks <= 1 + counts // 50)).sum(1)
    is_shared: Array = 2 * extreme_counts >= np.maximum(is_observed.sum(1), 1)
    return is_shared


def find_stuck_steps(values: Array, entity: int, is_count: bool) -> tuple[Array, Array]:
    """Return the steps at which `entity` is stuck in `values` [steps, entities], and estimates for them.

    An estimate is NaN where no correlated entity has a value.
    """
    steps = np.flatnonzero(~np.isnan(values[:, entity]))
    series, no_steps = values[steps, entity], (steps[:0], values[:0, entity])
    if not len(series):
        return no_steps
    run_values, run_lengths = _split_runs(series)
    is_long = _is_long_run(run_values, run_lengths, is_count)
    longest = run_lengths.argmax()
    other_count = len(series) - run_lengths[longest]
    repeat_rate = 1 - (len(run_values) - 1) / (other_count + 1)
    if not is_long.any() or repeat_rate > MAX_REPEAT_RATE:
        return no_steps
    is_in_long_run = is_long.repeat(run_lengths)
    fit_rows = np.flatnonzero(~is_in_long_run)[-MAX_FIT_STEPS:]
    rows, estimates = np.append(fit_rows, np.flatnonzero(is_in_long_run)), np.full(len(series), np.nan)
    estimates[rows] = _estimate_series(series[fit_rows], np.delete(values[steps[rows]], entity, 1))
    errors = np.abs(estimates - series)
    usual_errors = errors[fit_rows][~np.isnan(errors[fit_rows])]
    max_error = CONTRADICTION_ERRORS * usual_errors.mean() if len(usual_errors) else np.inf
    run_errors = np.add.reduceat(np.nan_to_num(errors), run_lengths.cumsum() - run_lengths) / run_lengths
    # A detection limit repeats more often than other values, as the other runs of the same value show.
    groups = np.unique(run_values, return_inverse=True)[1]
    other_lengths = np.bincount(groups, run_lengths)[groups] - run_lengths
    value_rates = 1 - np.bincount(groups)[groups] / (other_lengths + 1)
    is_improbable = np.maximum(value_rates, repeat_rate) ** (run_lengths - 1) < MAX_RUN_PROBABILITY
    is_stuck_run = is_long & ((is_improbable & (run_values != 0)) | (run_errors > max_error))
    is_stuck = is_stuck_run.repeat(run_lengths)
    return steps[is_stuck], estimates[is_stuck]


def _estimate_series(series: Array, others: Array) -> Array:
    """Regress `series` on the first rows of its best correlated `others` [rows, entities], one at a time.

    Return the median of their estimates for all rows.
    """
    is_shared = ~np.isnan(others[: len(series)])
    x, y = (np.where(is_shared, part, np.float64(0)) for part in (others[: len(series)], series[:, None]))
    counts = is_shared.sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        x_mean, y_mean = x.sum(0) / counts, y.sum(0) / counts
        x, y = (x - x_mean) * is_shared, (y - y_mean) * is_shared
        covariance, x_variance = (x * y).sum(0), (x * x).sum(0)
        correlation = covariance / np.sqrt(x_variance * (y * y).sum(0))
    usable = np.flatnonzero((correlation >= MIN_CORRELATION) & (counts >= MIN_SHARED_STEPS))
    if not len(usable):
        return np.full(len(others), np.nan)
    best = usable[np.argsort(-correlation[usable], kind="stable")[:MAX_NEIGHBOURS]]
    estimates = np.sort(y_mean[best] + covariance[best] / x_variance[best] * (others[:, best] - x_mean[best]))
    last = np.maximum((~np.isnan(estimates)).sum(1, keepdims=True) - 1, 0)
    median: Array = np.take_along_axis(estimates, np.hstack([last // 2, last - last // 2]), 1).mean(1)
    return np.maximum(median, 0) if series.min() >= 0 else median


def mask_faults(series: Array, is_count: bool) -> None:
    """Set to NaN the spikes and the improbable runs of each of `series` [steps, series], taken alone."""
    for index in np.flatnonzero(screen_spikes(series, is_count)).tolist():
        series[find_spikes(series[:, index, None], 0, is_count), index] = np.nan
    for index in np.flatnonzero(screen_runs(series[..., None, None], is_count)).tolist():
        series[find_stuck_steps(series[:, index, None], 0, is_count)[0], index] = np.nan
