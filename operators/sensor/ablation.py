"""Removes a factor of a sensor's forecast from the raw events."""

from cityahead.operators.events import EventBatch
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.timeseries.ablation import TimeSeriesAblation
from cityahead.operators.timeseries.covariates import is_future_covariate
from cityahead.operators.timeseries.messages import Forecast, ForecastFactor


class SensorAblation(TimeSeriesAblation):
    def select_history(self, events: EventBatch, prediction: Forecast) -> EventBatch:
        """Return the readings in the context of `prediction`, and the covariates issued by its time."""
        start_ms, end_ms, horizon_end_ms = self._get_bounds(prediction)
        events = events.take((events["time"] >= start_ms) & (events["time"] < horizon_end_ms))
        is_covariate = is_future_covariate(events)
        is_issued = events.columns.get("issued", 0) <= parse_epoch_ms(prediction.time)
        return events.take((is_covariate & is_issued) | (~is_covariate & (events["time"] < end_ms)))

    def remove_feature(
        self, history: EventBatch, prediction: Forecast, factor: ForecastFactor
    ) -> EventBatch | None:
        """Return `history` without the values that `factor` stands for, or None if it stands for none."""
        if factor.kind in ("time", "site"):
            return None
        is_covariate, channels = is_future_covariate(history), [factor.reading] if factor.reading else None
        is_masked = ~is_covariate & (history["sensor"] == (factor.entity or prediction.entity))
        if factor.kind == "span":
            is_masked &= self._is_in_span(history, factor)
        return self._mask_values(history, is_covariate if factor.kind == "weather" else is_masked, channels)
