"""Sums the errors of forecasts and of the baselines, by horizon, entity and day."""

from collections import Counter
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.backtesting.actuals import Actuals
from cityahead.operators.alerts.messages import AlertScore
from cityahead.operators.alerts.totals import AlertTotals, add_alert_scores
from cityahead.operators.calendar import Calendar
from cityahead.operators.columns import convert_to_objects
from cityahead.operators.events import DAY_MS, Array, normalize_field_name
from cityahead.operators.timeseries.forecast_arrays import unpack_forecasts
from cityahead.operators.timeseries.seasonal import get_seasonal_ages
from cityahead.pipeline.interfaces import Outputs, SourceBatch
from cityahead.pipeline.replay import UnloggedSink

Dimension = Literal["horizon", "entity", "day"]
DIMENSIONS: tuple[Dimension, ...] = get_args(Dimension)
NEWEST, SEASONAL = BASELINES = ("newest value", "seasonal value")
MAX_EXAMPLE_COUNT = 4


class ErrorSink(UnloggedSink):
    """Scores predictions as the live scores do: where both the newest and the forecast step have a value."""

    def __init__(self, actuals: Actuals, calendar: Calendar, prediction_length: int) -> None:
        self.actuals, self._horizons = actuals, np.arange(1, prediction_length + 1)
        local_ms = calendar.to_local_time(actuals.timeline.get_start_times(actuals.steps))
        days, self._day_indices = np.unique(local_ms // DAY_MS, return_inverse=True)
        self.keys: dict[Dimension, list[str]] = {
            "horizon": self._horizons.astype(str).tolist(),
            "entity": actuals.entities,
            "day": days.astype("datetime64[D]").astype(str).tolist(),
        }
        self.predictor = ""
        """The name under which the next predictions are scored."""
        self.sums: dict[str, dict[Dimension, Array]] = {}
        """By predictor and dimension: [(count, absolute error, count in the interval), channels, keys]."""
        self.alert_scores: dict[str, dict[str, AlertTotals]] = {}
        self.flag_counts = Counter[str]()
        totals = np.nansum(np.abs(actuals.values), 0)
        self.examples = [(int(totals[:, channel].argmax()), channel) for channel in range(totals.shape[1])]
        """The largest series of the first channels, as indices of an entity and a channel."""
        del self.examples[MAX_EXAMPLE_COUNT:]
        self.traces: dict[str, Array] = {}
        """By predictor: [examples, steps of `actuals`, (low, median, high)] of the earliest forecast."""

    def buffer_outputs(self, batch: SourceBatch, outputs: Outputs) -> None:
        for name, messages in outputs:
            if name == "predictions":
                self._score_predictions(messages)
            elif name == "alert-scores":
                totals = self.alert_scores.setdefault(self.predictor, {})
                add_alert_scores(totals, convert_to_objects(messages, AlertScore))

    def _score_predictions(self, predictions: pa.RecordBatch) -> None:
        actuals, forecasts = self.actuals, unpack_forecasts(predictions)
        origins = actuals.timeline.get_steps(forecasts.times_ms)[:, None]
        entities = pc.index_in(forecasts.entities, pa.array(actuals.entities)).to_numpy()[:, None]
        names, channel_keys = (
            forecasts.channels.dictionary_encode(),
            list(map(normalize_field_name, actuals.channels)),
        )
        indices = [channel_keys.index(normalize_field_name(name)) for name in names.dictionary.to_pylist()]
        channels = np.array(indices)[names.indices.to_numpy(), None]
        steps, newest = origins + self._horizons, actuals.get_values(origins, entities, channels)
        actual = actuals.get_values(steps, entities, channels)
        rows, columns = np.nonzero(~np.isnan(actual + newest))
        label_rows = actuals.steps.searchsorted(steps[rows, columns])
        keys: dict[Dimension, Array] = {
            "horizon": columns,
            "entity": entities[rows, 0],
            "day": self._day_indices[label_rows],
        }
        quantiles = np.stack([forecasts.low, forecasts.median, forecasts.high], -1)[rows, columns]
        is_covered = (quantiles[:, 0] <= actual[rows, columns]) & (actual[rows, columns] <= quantiles[:, 2])
        medians = {self.predictor: forecasts.median}
        if self.predictor == "pretrained":  # It runs in every backtest, and forecasts every series.
            medians |= {NEWEST: newest, SEASONAL: self._predict_seasonal(origins, entities, channels, newest)}
            self.flag_counts.update(predictions["quality"].flatten().to_pylist())
        for predictor, median in medians.items():
            errors = np.abs(median - actual)[rows, columns]
            self._add_sums(predictor, channels[rows, 0], keys, [np.ones(len(rows)), errors, is_covered])
        self._record_traces(keys["entity"], channels[rows, 0], label_rows, quantiles)

    def _predict_seasonal(self, origins: Array, entities: Array, channels: Array, newest: Array) -> Array:
        values = newest
        for ages in get_seasonal_ages(self._horizons, self.actuals.timeline.steps_per_day):
            earlier = self.actuals.get_values(origins - ages, entities, channels)
            values = np.where(np.isnan(earlier), values, earlier)
        return values

    def _add_sums(
        self, predictor: str, channels: Array, keys: dict[Dimension, Array], terms: list[Array]
    ) -> None:
        for dimension, key_indices in keys.items():
            shape = (len(terms), len(self.actuals.channels), len(self.keys[dimension]))
            sums = self.sums.setdefault(predictor, {}).setdefault(dimension, np.zeros(shape))
            cells = channels * shape[2] + key_indices
            sums += np.reshape([np.bincount(cells, term, sums[0].size) for term in terms], shape)

    def _record_traces(self, entities: Array, channels: Array, label_rows: Array, quantiles: Array) -> None:
        if self.predictor not in self.traces:
            self.traces[self.predictor] = np.full((len(self.examples), len(self.actuals.steps), 3), np.nan)
        for trace, (entity, channel) in zip(self.traces[self.predictor], self.examples, strict=True):
            rows = np.flatnonzero(
                (entities == entity) & (channels == channel) & np.isnan(trace[label_rows, 0])
            )
            steps, first_rows = np.unique(label_rows[rows], return_index=True)
            trace[steps] = quantiles[rows[first_rows]]
