"""The fields that `flow` and `sensor` add to predictions and factors."""

from typing import Literal

import msgspec

from cityahead.operators.messages import Factor, Prediction

QualityFlag = Literal["stuck", "spike", "stale", "conflicting", "closed"]


class Forecast(Prediction):
    step: int
    """Seconds."""
    forecast: dict[str, list[float]]
    low: dict[str, list[float]]
    high: dict[str, list[float]]
    observed: dict[str, float | None]
    """The newest step's values."""
    quality: list[QualityFlag] = msgspec.field(default_factory=list)
    """What is unusual about the input of this forecast."""
    quantiles: dict[str, dict[str, list[float]]] | None = None
    """By channel, then by level, such as "0.95". Absent unless the setting `quantiles` names levels."""


class ForecastFactor(Factor, kw_only=True):
    """`effect` is the mean distance that erasing it moves the forecast of `channel`, over the horizon.

    It is positive if the factor raises the forecast.
    """

    channel: str = ""
    effects: dict[str, float] | None = None
    """The same for each channel, if several are forecast."""
    entity: str | None = None
    """The other station or sensor."""
    reading: str | None = None
    """The channel that is erased."""
    start: str | None = None
    end: str | None = None
    besides: list[str] | None = None
    """The stations that a factor of kind `network` excludes."""
