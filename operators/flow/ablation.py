"""Removes a factor of a station's forecast from the raw events."""

import numpy as np

from cityahead.operators.events import EventBatch
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.timeseries.ablation import TimeSeriesAblation
from cityahead.operators.timeseries.covariates import is_future_covariate
from cityahead.operators.timeseries.messages import Forecast, ForecastFactor


class FlowAblation(TimeSeriesAblation):
    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__(metadata)
        self._profiled_stations = set(metadata.stations if "profiles" in metadata.arrays else ())

    def select_history(self, events: EventBatch, prediction: Forecast) -> EventBatch:
        """Return all `events` up to the step of `prediction`, since the profiles depend on every step."""
        return events.take(events.available_time < self._get_bounds(prediction)[1])

    def remove_feature(
        self, history: EventBatch, prediction: Forecast, factor: ForecastFactor
    ) -> EventBatch | None:
        """Return `history` without the values of `factor`, or None for a profile that the version holds."""
        if factor.kind == "profile" and prediction.entity in self._profiled_stations:
            return None
        stations, is_in_context = (
            history["station"],
            history["time"] >= self._get_bounds(prediction)[0],
        )
        is_covariate = is_future_covariate(history)
        if factor.kind == "weather" and factor.reading:
            return self._mask_values(history, is_covariate, [factor.reading])
        if factor.kind == "profile":
            is_masked = ~is_in_context & (stations == prediction.entity)
        elif factor.kind == "station":
            is_masked = is_in_context & (stations == factor.entity)
        elif factor.kind == "network":
            is_masked = is_in_context
            is_masked[is_masked] = ~np.isin(stations[is_masked], [prediction.entity, *(factor.besides or [])])
        else:
            is_masked = self._is_in_span(history, factor) & (stations == prediction.entity)
        return self._mask_values(history, is_masked & ~is_covariate)
