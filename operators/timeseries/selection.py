"""Chooses between a trained version and the pretrained model, for the entities that have little history."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.events import Array
from cityahead.operators.metadata import PRETRAINED_VERSION
from cityahead.operators.state.store import KeyValueStore, StateManager
from cityahead.operators.timeseries.batches import SeriesLabels
from cityahead.operators.timeseries.decayed_sums import DecayedSums
from cityahead.operators.timeseries.forecast_arrays import unpack_forecasts
from cityahead.operators.timeseries.pending import PendingForecastStore, select_horizons
from cityahead.operators.timeseries.settings import Timeline

PENDING_STORE = "compared"
MAX_HORIZON_COUNT = 12
DECAY_PER_PERIOD = 0.5
"""Fast, since both models improve with every day of an entity's history."""


class ModelSelector:
    """Sums the absolute errors of both models over those entities. The pretrained one wins a tie."""

    def __init__(self, timeline: Timeline, state: StateManager, sums_store: KeyValueStore) -> None:
        self._timeline, self._pending = timeline, PendingForecastStore(timeline, state, PENDING_STORE)
        self._errors = DecayedSums(timeline, sums_store, "models", (2,), DECAY_PER_PERIOD)

    def clear(self) -> None:
        """Forget the errors."""
        self._pending.clear()
        self._errors.clear()

    def select_predictions(
        self, trained: pa.RecordBatch, pretrained: pa.RecordBatch, labels: SeriesLabels
    ) -> pa.RecordBatch:
        """Learn from `labels`, and return the rows of `pretrained` that replace those of `trained`.

        Each id of `pretrained` is in `trained`, with the same channels.
        """
        forecasts = unpack_forecasts(pretrained)
        trained_forecasts = unpack_forecasts(trained.take(pc.index_in(pretrained["id"], trained["id"])))
        horizons = select_horizons(forecasts.median.shape[1], MAX_HORIZON_COUNT)
        medians = [model.median[:, horizons - 1] for model in (trained_forecasts, forecasts)]
        self._pending.add_forecasts(PRETRAINED_VERSION, forecasts, horizons, medians)
        label_rows = labels.steps.searchsorted(self._timeline.get_steps(forecasts.times_ms))
        is_selected = self.compare_errors(labels)[label_rows]
        return pretrained.take(np.unique(forecasts.prediction_rows[is_selected]))

    def compare_errors(self, labels: SeriesLabels) -> Array:
        """Learn from `labels`. Return for each step whether the pretrained model wins on earlier periods."""
        errors = np.zeros((len(labels.steps), len(labels.channels), 2))
        for labeled in self._pending.join_labels(labels):
            sums = np.asarray(np.nansum(np.abs(labeled.fields - labeled.actual), axis=-1, dtype=np.float64))
            np.add.at(errors, np.ix_(labeled.label_rows, labeled.channel_indices), np.moveaxis(sums, 0, -1))
        trained, pretrained = np.moveaxis(
            self._errors.add_steps(labels.steps, labels.channels, errors), -1, 0
        )
        advantages = (trained - pretrained) / np.maximum(trained + pretrained, np.finfo(float).tiny)
        return np.asarray(advantages.sum(1) >= 0)
