"""Forecasts and explains the samples of a time series job with the pretrained model."""

from itertools import compress, pairwise

import numpy as np
import pyarrow as pa

from cityahead.operators.calendar import Calendar
from cityahead.operators.events import Array
from cityahead.operators.interfaces import InferenceFunction, Options
from cityahead.operators.messages import Explanation, parse_epoch_ms
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.timeseries.batches import SeriesSamples, align_axis
from cityahead.operators.timeseries.factors import build_span_factor, rank_factors
from cityahead.operators.timeseries.forecasts import ForecastBuilder
from cityahead.operators.timeseries.messages import ForecastFactor
from cityahead.operators.timeseries.pretrained import build_inputs, decode_outputs, get_max_history_length
from cityahead.operators.timeseries.settings import DEFAULT_QUANTILE_LEVELS, ForecastSpec, Timeline
from cityahead.operators.timeseries.steps import get_min_history_length

MAX_REQUEST_VALUES = 2_000_000
"""Bounds the memory of one request, which holds the history and the seasonal lags of its series."""
VALUES_PER_TARGET = 48
RECENT_STEP_COUNT = 3
SPAN_BOUNDARY_DAYS = (1, 7)


class PretrainedAdapter:
    """The model takes one row per series, so a sample needs one or more requests of its own."""

    def __init__(self, metadata: ModelMetadata, options: Options, max_value_count: float) -> None:
        """An entity that has values in more than `max_value_count` steps gets no forecast."""
        self._value_count_range = get_min_history_length(metadata.step_ms), max_value_count
        self._builder, self._spec = ForecastBuilder(metadata, options), ForecastSpec.from_metadata(metadata)
        self._timeline, self._calendar = Timeline(metadata), Calendar(metadata)
        self._prediction_length = options.prediction_length or self._spec.prediction_length
        self._max_attributions = options.max_attributions
        self._levels = sorted({*DEFAULT_QUANTILE_LEVELS, *options.quantile_levels})
        values_per_series = (
            get_max_history_length(metadata.step_ms) + VALUES_PER_TARGET * self._prediction_length
        )
        self._max_series_count = MAX_REQUEST_VALUES // values_per_series

    def _get_targets(self, samples: SeriesSamples) -> list[str]:
        return self._spec.targets or samples.channels

    def _get_history(self, samples: SeriesSamples, index: int, entities: slice) -> Array:
        """Return [entities, targets, steps]."""
        history = samples.get_history(index, entities)
        return align_axis(history, 2, samples.channels, self._get_targets(samples)).transpose(1, 2, 0)

    def _repair_history(
        self, samples: SeriesSamples, index: int, entities: slice, history: Array, is_selected: Array
    ) -> Array:
        """Return [series, steps]: `history` of `_get_history` without its faults, where `is_selected`."""
        rows, targets = np.nonzero(is_selected)
        series = entities.start + rows, np.take(self._get_targets(samples), targets).tolist()
        return self._builder.repairer.repair_history(samples, index, series, history[is_selected])

    async def _predict_series(self, history: Array, step: int, infer: InferenceFunction) -> Array:
        """Return [series, levels, horizon] for `history` [series, steps], which ends at `step`."""
        history_ms, target_ms = (
            self._timeline.get_start_times(step + offsets)
            for offsets in (np.arange(1 - history.shape[1], 1), np.arange(1, self._prediction_length + 1))
        )
        inputs, statistics = build_inputs(
            history, history_ms, target_ms, self._timeline.step_ms, self._calendar
        )
        outputs = await infer(inputs)
        return decode_outputs(outputs, statistics, self._prediction_length, self._levels).swapaxes(1, 2)

    async def predict_sample(self, samples: SeriesSamples, index: int, infer: InferenceFunction) -> Array:
        """Return [entities, targets, levels, horizon], with NaN for an entity that gets no forecast."""
        targets, step = self._get_targets(samples), int(samples.steps[index])
        [has_series] = self._builder.find_series(samples.take(np.array([index])), targets)
        quantiles = np.full((*has_series.shape, len(self._levels), self._prediction_length), np.nan)
        min_count, max_count = self._value_count_range
        entity_count = max(1, self._max_series_count // len(targets))
        for start in range(0, len(has_series), entity_count):
            entities = slice(start, start + entity_count)
            history = self._get_history(samples, index, entities)
            value_counts = np.count_nonzero(~np.isnan(history), axis=-1).max(1, keepdims=True)
            is_selected = has_series[entities] & (min_count <= value_counts) & (value_counts <= max_count)
            if is_selected.any():
                series = self._repair_history(samples, index, entities, history, is_selected)
                quantiles[entities][is_selected] = await self._predict_series(series, step, infer)
        return quantiles

    def build_predictions(self, samples: SeriesSamples, quantiles: Array) -> pa.RecordBatch:
        """Return the `Forecast`s of `quantiles`, the stacked results of `predict_sample`."""
        targets = self._get_targets(samples)
        has_forecast = ~np.asarray(np.isnan(quantiles[..., 0, 0]).all(axis=-1))
        has_prediction = self._builder.find_series(samples, targets).any(-1)
        predictions = self._builder.build_messages(samples, targets, quantiles, self._levels)
        return predictions.filter(has_forecast[has_prediction])

    async def explain_predictions(
        self, samples: SeriesSamples, predictions: pa.RecordBatch, infer: InferenceFunction
    ) -> list[Explanation]:
        """Explain each of `predictions`, made from `samples`, by erasing spans of its entity's history."""
        explanations = []
        for prediction in predictions.select(["id", "job", "entity", "time"]).to_pylist():
            index = int(samples.times.searchsorted(parse_epoch_ms(prediction["time"])))
            factors = await self._build_factors(samples, index, prediction["entity"], infer)
            explanations.append(
                Explanation(
                    prediction["id"],
                    prediction["job"],
                    prediction["entity"],
                    prediction["time"],
                    "erasure",
                    factors,
                )
            )
        return explanations

    async def _build_factors(
        self, samples: SeriesSamples, index: int, name: str, infer: InferenceFunction
    ) -> list[ForecastFactor]:
        targets, step = self._get_targets(samples), int(samples.steps[index])
        entity = samples.entities.index(name)
        has_series = self._builder.find_series(samples.take(np.array([index])), targets)[0, entity]
        channels = list(compress(targets, has_series))
        entities = slice(entity, entity + 1)
        history = self._get_history(samples, index, entities)
        history = self._repair_history(samples, index, entities, history, has_series[None])
        spans = self._find_removable_spans(history)
        copies = np.repeat(history[None], 1 + len(spans), 0)
        for copy, span in zip(copies[1:], spans, strict=True):
            copy[:, span] = np.nan
        quantiles = await self._predict_series(copies.reshape(-1, history.shape[1]), step, infer)
        medians = quantiles[:, self._levels.index(0.5)].reshape(len(copies), len(channels), -1)
        factors = [
            build_span_factor(self._timeline, step, name, span, "recent" if span.stop == 0 else "earlier")
            for span in spans
        ]
        return rank_factors(factors, channels, medians, self._max_attributions)

    def _find_removable_spans(self, history: Array) -> list[range]:
        """Return the spans that have values in `history` [channels, steps], but not all of a channel's.

        Their indices are negative.
        """
        length, is_observed = history.shape[1], ~np.isnan(history)
        day_ages = [days * self._timeline.steps_per_day for days in SPAN_BOUNDARY_DAYS]
        ages = np.unique(np.clip([RECENT_STEP_COUNT, *day_ages, length], RECENT_STEP_COUNT, length))
        spans = [range(-oldest, -newest) for newest, oldest in pairwise([0, *ages.tolist()])]
        return [
            span
            for span in spans
            if (counts := is_observed[:, span].sum(1)).any() and (counts < is_observed.sum(1)).all()
        ]
