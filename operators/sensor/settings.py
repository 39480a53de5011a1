from typing import Annotated, Literal

from msgspec import Meta

from cityahead.operators.timeseries.settings import Horizon, Length, TimeSeriesSettings

Part = Literal["local", "global", "temporal", "external"]


class Settings(TimeSeriesSettings):
    window: Length | None = None  # type: ignore[assignment]
    """By default 24, or 12 for the paper's form."""
    horizon: Horizon = 6
    neighbours: Annotated[int, Meta(ge=1, le=64)] = 12
    """The paper's k."""
    without: list[Part] = []  # noqa: RUF012
