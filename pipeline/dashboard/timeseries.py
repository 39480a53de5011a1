"""The stations or sensors of a job, with their latest forecasts."""

from array import array
from dataclasses import dataclass, field

import msgspec

from cityahead.operators.events import SECOND_MS
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.timeseries.entities import MAX_ENTITIES
from cityahead.operators.timeseries.messages import Forecast, QualityFlag
from cityahead.pipeline.dashboard.lru_cache import LruCache
from cityahead.pipeline.dashboard.usual import WeeklyMeans
from cityahead.pipeline.dashboard.view import EntityView
from cityahead.pipeline.http.errors import RequestError

FAULT_FLAGS = {"stuck", "spike"}
"""Observations with these flags do not count towards the usual level."""

decode_forecast = msgspec.json.Decoder(Forecast).decode


@dataclass(slots=True)
class EntityState:
    time_ms: int = 0
    step_ms: int = 0
    observed_time_ms: int | None = None
    observed: dict[str, float | None] = field(default_factory=dict)
    quality: list[QualityFlag] = field(default_factory=list)
    forecast: dict[str, "array[float]"] = field(default_factory=dict)
    usual: dict[str, WeeklyMeans] = field(default_factory=dict)

    def set_forecast(self, forecast: Forecast, time_ms: int) -> None:
        self.time_ms, self.step_ms = time_ms, forecast.step * SECOND_MS
        self.observed, self.quality = forecast.observed, forecast.quality
        self.forecast = {channel: array("d", values) for channel, values in forecast.forecast.items()}
        if any(value is not None for value in forecast.observed.values()):
            self.observed_time_ms = time_ms

    def get_usual(self, channel: str, time_ms: int) -> float | None:
        return self.usual[channel].get_mean(time_ms) if channel in self.usual else None


class TimeSeriesView(EntityView):
    kind = "timeseries"

    def __init__(self, max_bytes: int | None) -> None:
        super().__init__(max_bytes)
        self.entities: LruCache[str, EntityState] = LruCache(MAX_ENTITIES, EntityState)
        self.channels: list[str] = []

    def add_prediction(self, message: bytes) -> None:
        _check_shapes(forecast := decode_forecast(message))
        time_ms = parse_epoch_ms(forecast.time)
        self.predictions.add_message(forecast.entity, time_ms, forecast.entity, message)
        # In a trained version's step, the entities that fall back to the pretrained model have version 0.
        earlier_version = self.version if time_ms == self.latest_time_ms else None
        self.version, self.latest_time_ms = max(forecast.version, earlier_version or 0), time_ms
        self.channels = list(forecast.observed)
        state = self.entities.get_or_create(forecast.entity)
        state.set_forecast(forecast, time_ms)
        self.step_ms = state.step_ms
        for channel, value in forecast.observed.items():
            if value is not None and FAULT_FLAGS.isdisjoint(forecast.quality):
                if channel not in state.usual:
                    state.usual[channel] = WeeklyMeans(time_ms)
                state.usual[channel].add_value(time_ms, value)

    def get_entity(self, entity: str) -> EntityState:
        if state := self.entities.get(entity):
            return state
        raise RequestError(404, f"there is no entity {entity!r}", "entity")

    def locate_entity(self, entity: str, scene: str | None) -> tuple[str, int, int]:
        if scene is not None:
            raise RequestError(400, "only motion has scenes", "scene")
        state = self.get_entity(entity)
        return entity, state.time_ms, state.step_ms


def _check_shapes(forecast: Forecast) -> None:
    lengths, *other_lengths = (
        {channel: len(values) for channel, values in series.items()}
        for series in (forecast.forecast, forecast.low, forecast.high)
    )
    if forecast.step <= 0 or other_lengths != [lengths, lengths]:
        raise ValueError("step must be positive, and forecast, low and high must have the same shape")
