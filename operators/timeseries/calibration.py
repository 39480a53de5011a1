"""Scales forecast intervals around the median, so that they would have covered 80% of recent values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.columns import build_row_lists
from cityahead.operators.events import Array
from cityahead.operators.interfaces import Options
from cityahead.operators.state.store import KeyValueStore, StateManager
from cityahead.operators.timeseries.batches import SeriesLabels
from cityahead.operators.timeseries.decayed_sums import DecayedSums, get_period_length
from cityahead.operators.timeseries.forecast_arrays import ForecastArrays, unpack_forecasts
from cityahead.operators.timeseries.forecasts import round_values
from cityahead.operators.timeseries.pending import (
    LabeledForecasts,
    PendingForecastStore,
    get_horizon_groups,
    select_horizons,
)
from cityahead.operators.timeseries.settings import Timeline

PENDING_STORE = "uncalibrated"
TARGET_COVERAGE = 0.8
SCALES = 2 ** (np.arange(-16, 33) / 16)
"""The candidates, from 0.5 to 4. They include 1."""
MAX_HORIZON_COUNT = 12
HORIZON_GROUP_COUNT = 3
DECAY_PER_PERIOD = 0.9
MIN_VALUE_COUNT = 100
# A histogram has a bin per scale, for the values that it is the smallest to cover, and these two.
UNCOVERED_BIN, STEP_COUNT_BIN = len(SCALES), len(SCALES) + 1
HISTOGRAM_SHAPE = (HORIZON_GROUP_COUNT, STEP_COUNT_BIN + 1)


class IntervalCalibrator:
    """Keeps one scale per channel and group of horizons. It is 1 until a whole period has been scored.

    The scales come from the model's own intervals, so they have no feedback loop.
    """

    def __init__(
        self, timeline: Timeline, state: StateManager, sums_store: KeyValueStore, options: Options
    ) -> None:
        self._timeline, self._pending = timeline, PendingForecastStore(timeline, state, PENDING_STORE)
        self._histograms = DecayedSums(timeline, sums_store, "intervals", HISTOGRAM_SHAPE, DECAY_PER_PERIOD)
        self._min_step_count = get_period_length(timeline) // options.forecast_stride

    def clear(self) -> None:
        """Start again from a scale of 1."""
        self._pending.clear()
        self._histograms.clear()

    def calibrate_predictions(
        self, version: int, predictions: pa.RecordBatch, labels: SeriesLabels
    ) -> pa.RecordBatch:
        """Learn from `labels`, and return `predictions`, which were made at some of their steps, scaled."""
        forecasts = unpack_forecasts(predictions)
        length = forecasts.median.shape[1]
        horizons = select_horizons(length, MAX_HORIZON_COUNT)
        fields = [values[:, horizons - 1] for values in (forecasts.low, forecasts.median, forecasts.high)]
        self._pending.add_forecasts(version, forecasts, horizons, fields)
        scales = self.update_scales(labels)
        if (scales == 1).all():
            return predictions
        label_rows = labels.steps.searchsorted(self._timeline.get_steps(forecasts.times_ms))
        channels = pc.index_in(forecasts.channels, pa.array(labels.channels)).to_numpy()
        groups = get_horizon_groups(np.arange(1, length + 1), length, HORIZON_GROUP_COUNT)
        return _scale_predictions(predictions, forecasts, scales[label_rows, channels][:, groups])

    def update_scales(self, labels: SeriesLabels) -> Array:
        """Learn from `labels`. Return the scales [steps, channels, horizon groups] of earlier periods."""
        counts = np.zeros((len(labels.steps), len(labels.channels), *HISTOGRAM_SHAPE))
        for labeled in self._pending.join_labels(labels):
            _count_values(labeled, counts)
        counts[..., STEP_COUNT_BIN] = counts.any(-1)
        return self._compute_scales(self._histograms.add_steps(labels.steps, labels.channels, counts))

    def _compute_scales(self, histograms: Array) -> Array:
        covered_counts = histograms[..., :STEP_COUNT_BIN].cumsum(-1)
        totals = covered_counts[..., -1]
        bins = (covered_counts >= TARGET_COVERAGE * totals[..., None]).argmax(-1)
        is_known = (totals >= MIN_VALUE_COUNT) & (histograms[..., STEP_COUNT_BIN] >= self._min_step_count)
        return np.where(is_known, SCALES.take(bins, mode="clip"), 1)


def _count_values(labeled: LabeledForecasts, counts: Array) -> None:
    """Add each labeled value to its bin of `counts` [label steps, channels, *HISTOGRAM_SHAPE]."""
    (low, median, high), pending = labeled.fields, labeled.pending
    error = labeled.actual - median
    with np.errstate(divide="ignore", invalid="ignore"):
        scales = np.where(error == 0, 0, np.abs(error / (np.where(error > 0, high, low) - median)))
    scales[(labeled.actual < 0) & (low >= 0)] = np.inf
    pairs, targets, _ = np.nonzero(is_scored := ~np.isnan(error))
    groups = get_horizon_groups(labeled.horizons, pending.horizons[-1], HORIZON_GROUP_COUNT)
    indices = (
        labeled.label_rows[pairs],
        labeled.channel_indices[targets],
        groups[pairs],
        SCALES.searchsorted(scales[is_scored]),
    )
    np.add.at(counts.ravel(), np.ravel_multi_index(indices, counts.shape), 1.0)


def _scale_predictions(
    predictions: pa.RecordBatch, forecasts: ForecastArrays, scales: Array
) -> pa.RecordBatch:
    """Multiply the distance of each quantile from the median by `scales` [rows of `forecasts`, horizon]."""
    median, scales = forecasts.median[:, None], scales[:, None]
    magnitudes = (forecasts.high - forecasts.low + np.abs(forecasts.median))[:, None, -1:]

    def scale_column(column: pa.MapArray) -> pa.MapArray:
        if pa.types.is_map(column.items.type):
            return pa.MapArray.from_arrays(column.offsets, column.keys, scale_column(column.items))
        values = column.items.flatten().to_numpy().reshape(len(median), -1, median.shape[-1])
        scaled = round_values(median + scales * (values - median), magnitudes)
        scaled = np.where(values <= median, np.minimum(scaled, median), np.maximum(scaled, median))
        scaled = np.where(scales == 1, values, np.where((values >= 0) & (scaled <= 0), 0, scaled))
        items = build_row_lists(scaled.reshape(-1, median.shape[-1]))
        return pa.MapArray.from_arrays(column.offsets, column.keys, items)

    for index, field in enumerate(predictions.schema):
        if field.name in ("low", "high", "quantiles"):
            predictions = predictions.set_column(index, field, scale_column(predictions[index]))
    return predictions
