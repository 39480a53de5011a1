"""The alerts of `flow` and `sensor`: each closed step in order, for all rules and entities at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.alerts.anomalies import AnomalyDetector
from cityahead.operators.alerts.detector import (
    CLEAR_SEVERITY,
    RAISE_SEVERITY,
    ClosedStep,
    Detector,
    SeriesSpec,
)
from cityahead.operators.alerts.episodes import AlertOutput, EpisodeKey, EpisodeStore
from cityahead.operators.alerts.quality import QualityDetector
from cityahead.operators.alerts.rules import Rule
from cityahead.operators.alerts.tables import EntityTables
from cityahead.operators.alerts.thresholds import ThresholdDetector
from cityahead.operators.columns import build_prediction_ids
from cityahead.operators.events import DAY_MS, Array
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.batches import SeriesLabels, align_axis
from cityahead.operators.timeseries.forecast_arrays import unpack_forecasts
from cityahead.operators.timeseries.settings import Timeline

CLEAR_STEP_COUNT = 2
"""An episode is cleared by this many consecutive severities under `CLEAR_SEVERITY`."""
EXPIRY_MS = 30 * DAY_MS
DETECTOR_TYPES = {"threshold": ThresholdDetector, "anomaly": AnomalyDetector, "quality": QualityDetector}


class SeriesAlerts:
    """An entity takes part from its first value until it has been silent for `EXPIRY_MS`."""

    def __init__(
        self, rules: Sequence[Rule], spec: SeriesSpec, timeline: Timeline, state: StateManager
    ) -> None:
        """Raise `CityaheadError` if a duration of one of `rules` does not fit `spec`."""
        self._job, self._timeline = spec.job, timeline
        self._episodes, self._tables = EpisodeStore(spec.job, state), EntityTables(state)
        self._detectors: list[Detector[Any]] = [
            detector_type(kind_rules, spec, self._tables)
            for kind, detector_type in DETECTOR_TYPES.items()
            if (kind_rules := [rule for rule in rules if rule.kind == kind])
        ]
        self._rows = [(detector, row) for detector in self._detectors for row in range(len(detector.rules))]
        """For each row of the tables here, its detector and its row there."""
        self._rule_names = [detector.rules[row].name for detector, row in self._rows]
        self._normal_counts = self._tables.open_table("normal", self._rule_names, np.uint8)
        self._last_seen = self._tables.open_table("seen", ["time"], "<i8")
        self._is_open: Array | None = None
        """[rules, entities], derived from the episodes."""

    def process_window(
        self, _samples: object, predictions: pa.RecordBatch | None, labels: SeriesLabels | None
    ) -> AlertOutput:
        """Evaluate the steps of `labels`, each with its part of `predictions`."""
        if labels is None:
            return AlertOutput()
        times_ms = self._timeline.get_start_times(labels.steps).tolist()
        if self._is_open is None:
            self._episodes.clear_removed_rules(set(self._rule_names), times_ms[0])
        if self._is_open is None or not set(self._tables.entities).issuperset(labels.entities):
            self._add_entities(labels.entities)
        entities = self._tables.entities
        values = align_axis(labels.values, 1, labels.entities, entities)
        quantiles = _group_quantiles(predictions, entities) if predictions else {}
        for step, time_ms, step_values in zip(labels.steps.tolist(), times_ms, values, strict=True):
            closed = ClosedStep(step, entities, labels.channels, step_values, quantiles.get(time_ms, {}))
            self._process_step(closed, time_ms)
        self._tables.is_dirty = True
        return self._episodes.take_output()

    def _add_entities(self, names: list[str]) -> None:
        """Add columns for `names`, and drop those of other entities that do not take part."""
        tables = self._tables
        active = [name for name, time in zip(tables.entities, self._last_seen.cells[0], strict=True) if time]
        tables.set_entities(sorted({*active, *names}))
        rows, columns = (
            {name: index for index, name in enumerate(axis)} for axis in (self._rule_names, tables.entities)
        )
        self._is_open = np.zeros((len(rows), len(columns)), bool)
        for key in self._episodes:
            self._is_open[rows[key.rule], columns[key.entity]] = True

    def _process_step(self, closed: ClosedStep, time_ms: int) -> None:
        is_open, normal_counts, last_seen = self._is_open, self._normal_counts.cells, self._last_seen.cells[0]
        assert is_open is not None
        self._expire_entities(np.flatnonzero((last_seen > 0) & (last_seen < time_ms - EXPIRY_MS)), time_ms)
        last_seen[~np.isnan(closed.values).all(1)] = time_ms
        severities = np.concatenate([detector.compute_severities(closed) for detector in self._detectors])
        severities[:, last_seen == 0] = np.nan
        if isinstance(thresholds := self._detectors[0], ThresholdDetector):
            for row, column in np.argwhere(thresholds.has_exceedance_started).tolist():
                self._episodes.score_exceedance(self._get_key(row, column), time_ms)
        normal_counts += is_open & (severities < CLEAR_SEVERITY)
        normal_counts *= is_open & ~(severities >= CLEAR_SEVERITY)
        has_changed = (normal_counts >= CLEAR_STEP_COUNT) | (~is_open & (severities >= RAISE_SEVERITY))
        is_open ^= has_changed
        for row, column in np.argwhere(has_changed).tolist():
            self._publish_change(closed, time_ms, row, column, bool(is_open[row, column]))

    def _publish_change(
        self, closed: ClosedStep, time_ms: int, row: int, column: int, is_raised: bool
    ) -> None:
        (detector, detector_row), key = self._rows[row], self._get_key(row, column)
        fields = detector.describe_alert(closed, detector_row, column, is_raised)
        if (step := fields.get("prediction")) is not None:
            times_ms = self._timeline.get_start_times(np.array([step]))
            [fields["prediction"]] = build_prediction_ids(
                self._job, pa.array([key.entity]), times_ms
            ).tolist()
        if is_raised:
            # An exceedance that is under way has already been scored as a miss.
            is_pending = (
                isinstance(detector, ThresholdDetector)
                and not detector.is_exceeding.cells[detector_row, column]
            )
            self._episodes.raise_episode(detector.rules[detector_row], key, time_ms, is_pending, **fields)
        else:
            self._episodes.clear_episode(key, time_ms, **fields)

    def _expire_entities(self, columns: Array, time_ms: int) -> None:
        assert self._is_open is not None
        for column in columns.tolist():
            for row in np.flatnonzero(self._is_open[:, column]).tolist():
                key = self._get_key(row, column)
                message = f"{key.entity} expired after {EXPIRY_MS // DAY_MS} days of silence."
                self._episodes.clear_episode(key, time_ms, message=message)
            self._is_open[:, column] = False
            self._tables.clear_column(column)

    def _get_key(self, row: int, column: int) -> EpisodeKey:
        return EpisodeKey(self._rule_names[row], self._tables.entities[column])


def _group_quantiles(predictions: pa.RecordBatch, entities: list[str]) -> dict[int, dict[str, Array]]:
    """Return `ClosedStep.quantiles` by the time of the forecasts."""
    forecasts = unpack_forecasts(predictions)
    times_ms, time_indices = np.unique(forecasts.times_ms, return_inverse=True)
    channels = forecasts.channels.dictionary_encode()
    columns = pc.index_in(forecasts.entities, pa.array(entities)).to_numpy()
    shape = len(times_ms), len(channels.dictionary), len(entities), 3, forecasts.median.shape[1]
    quantiles = np.full(shape, np.nan, np.float32)
    quantiles[time_indices, channels.indices.to_numpy(), columns] = np.stack(
        [forecasts.low, forecasts.median, forecasts.high], 1
    )
    names, has_forecast = channels.dictionary.to_pylist(), ~np.asarray(np.isnan(quantiles[..., 0, 0]).all(-1))
    return {
        time_ms: {
            names[channel]: quantiles[index, channel] for channel in np.flatnonzero(has_forecast[index])
        }
        for index, time_ms in enumerate(times_ms.tolist())
    }
