"""Revises a task's forecasts by how earlier ones scored. It runs in batch order, on the evaluation state."""

from cityahead.operators.interfaces import Options
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries import calibration, selection
from cityahead.operators.timeseries.batches import SeriesLabels
from cityahead.operators.timeseries.evaluator import BASELINE_STORE
from cityahead.operators.timeseries.settings import Timeline
from cityahead.pipeline.inference.deployment import PredictionBatch
from cityahead.pipeline.inference.forecast_deployment import replace_predictions

SUMS_STORE = "revisions"
FORECAST_STORES = [
    f"{name}:" for name in (SUMS_STORE, BASELINE_STORE, calibration.PENDING_STORE, selection.PENDING_STORE)
]
"""Prefixes of the evaluation state."""


class ForecastStage:
    """What it has learned belongs to one model version, and is deleted when another is served."""

    def __init__(self, metadata: ModelMetadata, state: StateManager, options: Options) -> None:
        self._store, self._options = state.open_store(SUMS_STORE), options
        self._selector = selection.ModelSelector(Timeline(metadata), state, self._store)
        self._calibrator = calibration.IntervalCalibrator(Timeline(metadata), state, self._store, options)
        if not options.should_calibrate:
            self._calibrator.clear()

    def revise_batch(self, version: int, batch: PredictionBatch | None, labels: SeriesLabels) -> None:
        """Give each entity of `batch` the better model's forecast, and then calibrate the intervals."""
        if self._store.values.get("version") != (encoded_version := str(version).encode()):
            self._selector.clear()
            self._calibrator.clear()
            self._store.put("version", encoded_version)
        if batch and batch.fallback:
            selected = self._selector.select_predictions(
                batch.predictions, batch.fallback.predictions, labels
            )
            replace_predictions(batch, selected)
        else:
            self._selector.compare_errors(labels)
        if not self._options.should_calibrate:
            return
        if batch and len(batch.predictions):
            batch.predictions = self._calibrator.calibrate_predictions(version, batch.predictions, labels)
        else:
            self._calibrator.update_scales(labels)
