"""What both jobs share to remove a factor of a forecast from the raw events."""

import numpy as np

from cityahead.operators.events import Array, EventBatch
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.timeseries.messages import Forecast, ForecastFactor
from cityahead.operators.timeseries.settings import ForecastSpec, Timeline


class TimeSeriesAblation:
    def __init__(self, metadata: ModelMetadata) -> None:
        self._spec, self._timeline = ForecastSpec.from_metadata(metadata), Timeline(metadata)

    def _get_bounds(self, prediction: Forecast) -> list[int]:
        """Return the times at which the context of `prediction` starts and ends, and its horizon ends."""
        next_step = self._timeline.get_steps(parse_epoch_ms(prediction.time)) + 1
        offsets = np.array([-self._spec.context_length, 0, self._spec.prediction_length])
        bounds: list[int] = self._timeline.get_start_times(next_step + offsets).tolist()
        return bounds

    def _is_in_span(self, events: EventBatch, factor: ForecastFactor) -> Array:
        assert factor.start and factor.end
        return (events["time"] >= parse_epoch_ms(factor.start)) & (
            events["time"] < parse_epoch_ms(factor.end)
        )

    def _mask_values(
        self, events: EventBatch, is_masked: Array, channels: list[str] | None = None
    ) -> EventBatch:
        """Keep the events without their values, so that the same steps close."""
        masked = {name: np.where(is_masked, np.nan, events[name]) for name in channels or self._spec.channels}
        return EventBatch(events.columns | masked, events.record, events.is_array_end)

    def compute_distance(self, prediction: Forecast, other: Forecast) -> float:
        """Return the mean absolute difference of the first channel's forecasts, like a factor's `effect`."""
        channel = next(iter(prediction.forecast))
        return float(np.abs(np.subtract(prediction.forecast[channel], other.forecast[channel])).mean())
