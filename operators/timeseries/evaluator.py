"""Scores forecasts as their steps close.

The baseline is the newest value or the seasonal one, whichever erred less in earlier periods.
A forecast is scored if its entity has a value of the channel in both the newest step and the forecast step.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.evaluation import MetricSums
from cityahead.operators.events import Array
from cityahead.operators.interfaces import Tensors
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.batches import SeriesLabels, SeriesSamples
from cityahead.operators.timeseries.decayed_sums import DecayedSums
from cityahead.operators.timeseries.forecast_arrays import unpack_forecasts
from cityahead.operators.timeseries.pending import (
    LabeledForecasts,
    PendingForecastStore,
    get_horizon_groups,
    select_horizons,
)
from cityahead.operators.timeseries.seasonal import predict_seasonal
from cityahead.operators.timeseries.settings import Timeline

SCORE_SPAN_STEPS = 12
MAX_SCORED_HORIZONS = 24
NEWEST_FIELD = 3
BASELINE_STORE = "baselines"
BASELINE_DECAY_PER_PERIOD = 0.9


def get_score_span_ms(metadata: ModelMetadata) -> int:
    """Return the duration of event time that one score covers."""
    return SCORE_SPAN_STEPS * metadata.step_ms


class TimeSeriesEvaluator:
    """Scores the published values. The pending fields are low, median, high, newest and seasonal."""

    def __init__(self, metadata: ModelMetadata, state: StateManager, store_name: str) -> None:
        self._timeline, self._span_ms = Timeline(metadata), get_score_span_ms(metadata)
        self._pending = PendingForecastStore(self._timeline, state, store_name)
        self._baseline_errors = DecayedSums(
            self._timeline,
            state.open_store(BASELINE_STORE),
            store_name,
            (MAX_SCORED_HORIZONS, 2),
            BASELINE_DECAY_PER_PERIOD,
        )

    def store_predictions(
        self, metadata: ModelMetadata, samples: SeriesSamples, outputs: Tensors, predictions: pa.RecordBatch
    ) -> None:
        """Keep up to `MAX_SCORED_HORIZONS` horizons of `predictions`, with both baselines."""
        forecasts = unpack_forecasts(predictions)
        horizons = select_horizons(forecasts.median.shape[1], MAX_SCORED_HORIZONS)
        rows = samples.times.searchsorted(forecasts.times_ms)
        entities = pc.index_in(forecasts.entities, pa.array(samples.entities)).to_numpy()
        channels = pc.index_in(forecasts.channels, pa.array(samples.channels)).to_numpy()
        seasonal = predict_seasonal(samples, horizons, self._timeline.steps_per_day)[
            rows, :, entities, channels
        ]
        newest = samples.values[samples.context_rows[rows, -1], entities, channels]
        fields = [values[:, horizons - 1] for values in (forecasts.low, forecasts.median, forecasts.high)]
        baselines = np.broadcast_to(newest[:, None], seasonal.shape), seasonal
        self._pending.add_forecasts(metadata.version, forecasts, horizons, [*fields, *baselines])

    def discard_predictions(self) -> None:
        """Delete every pending forecast."""
        self._pending.clear()
        self._baseline_errors.clear()

    def join_labels(self, labels: SeriesLabels) -> list[MetricSums]:
        """Return the errors for `labels` in order of time, and delete the forecasts that end with them."""
        all_labeled = self._pending.join_labels(labels)
        errors = np.zeros((len(labels.steps), len(labels.channels), MAX_SCORED_HORIZONS, 2))
        for labeled in all_labeled:
            row_errors = np.asarray(np.nansum(_compute_baseline_errors(labeled), axis=-1, dtype=np.float64))
            np.add.at(errors, _get_baseline_indices(labeled), np.moveaxis(row_errors, 0, -1))
        earlier_errors = self._baseline_errors.add_steps(labels.steps, labels.channels, errors)
        is_seasonal = earlier_errors[..., 1] < earlier_errors[..., 0]
        all_sums = [
            sums for labeled in all_labeled for sums in self._sum_errors(labeled, labels, is_seasonal)
        ]
        return sorted(all_sums, key=lambda sums: sums.time)

    def _sum_errors(
        self, labeled: LabeledForecasts, labels: SeriesLabels, is_seasonal: Array
    ) -> Iterator[MetricSums]:
        (low, median, high), actual, pending = labeled.fields[:3], labeled.actual, labeled.pending
        newest_error, seasonal_error = _compute_baseline_errors(labeled)
        baseline_error = np.where(
            is_seasonal[_get_baseline_indices(labeled)][..., None], seasonal_error, newest_error
        )
        error = np.abs(median - actual)
        is_scored = ~np.isnan(baseline_error)
        error[~is_scored] = baseline_error[~is_scored] = 0
        is_covered = is_scored & (low <= actual) & (actual <= high)
        terms = (is_scored, error, error**2, is_covered, baseline_error, baseline_error**2)
        row_sums = np.stack([term.sum(-1, dtype=np.float64) for term in terms], -1)
        spans = self._timeline.get_start_times(labels.steps[labeled.label_rows]) // self._span_ms
        horizon_limit = int(pending.horizons[-1]) + 1
        groups, row_groups = np.unique(spans * horizon_limit + labeled.horizons, return_inverse=True)
        sums = np.zeros((len(groups), *row_sums.shape[1:]))
        np.add.at(sums, row_groups, row_sums)
        for group, target_sums in zip(groups.tolist(), sums.tolist(), strict=True):
            span, horizon = divmod(group, horizon_limit)
            for target, (count, mae, rmse, covered, *other) in zip(pending.targets, target_sums, strict=True):
                model = {"mae": mae, "rmse": rmse, "covered": covered}
                baseline = {"mae": other[0], "rmse": other[1]}
                yield MetricSums(
                    pending.version, span * self._span_ms, int(count), model, baseline, target, horizon
                )


def _compute_baseline_errors(labeled: LabeledForecasts) -> Array:
    """Return the absolute errors [(newest, seasonal), pairs, targets, entities], NaN unless both have one.

    Forecasts that were stored without a seasonal field get the newest value for both.
    """
    errors: Array = np.abs(labeled.fields[[NEWEST_FIELD, -1]] - labeled.actual)
    errors[1, np.isnan(errors[0])] = np.nan
    return errors


def _get_baseline_indices(labeled: LabeledForecasts) -> tuple[Array, Array, Array]:
    """Return the indices [pairs, targets] into an array [label steps, channels, MAX_SCORED_HORIZONS]."""
    groups = get_horizon_groups(labeled.horizons, labeled.pending.horizons[-1], MAX_SCORED_HORIZONS)
    return labeled.label_rows[:, None], labeled.channel_indices, groups[:, None]
