"""The settings of both jobs, what a version reads and forecasts, and the division of time into steps."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta

from cityahead.operators.calendar import Calendar
from cityahead.operators.events import DAY_MS, Array
from cityahead.operators.local_steps import LocalSteps
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.metadata import ModelMetadata

MAX_CHANNELS = 64
MAX_WINDOW = 96
MAX_PREDICTION_LENGTH = 1024
DEFAULT_QUANTILE_LEVELS = (0.1, 0.5, 0.9)
Length = Annotated[int, Meta(ge=1, le=MAX_WINDOW)]
Horizon = Annotated[int, Meta(ge=1, le=MAX_PREDICTION_LENGTH)]
Positive = Annotated[int, Meta(ge=1)]


class TimeSeriesSettings(msgspec.Struct, forbid_unknown_fields=True):
    """Training fills in the window, the channels and the targets, so the metadata always has them."""

    preset: Literal["default", "paper"] = "default"
    step: Annotated[int, Meta(ge=1, le=86_400)] | None = None
    """Seconds."""
    window: Length = 12
    horizon: Horizon = 12
    channels: list[str] = []
    targets: list[str] = []
    updates: Positive | None = None
    """How many minibatches to train on."""


@dataclass(frozen=True)
class ForecastSpec:
    """What one model version reads and forecasts.

    Its `forecast` tensor is [samples, entities, targets, quantile_levels, prediction_length].
    """

    channels: list[str]
    targets: list[str]
    context_length: int
    prediction_length: int
    quantile_levels: tuple[float, ...] = DEFAULT_QUANTILE_LEVELS
    """Increasing, and with 0.5."""

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata) -> Self:
        """Read the version's settings, and `quantile_levels` from its facts if they have it."""
        settings = metadata.settings
        levels = tuple(metadata.facts.get("quantile_levels", DEFAULT_QUANTILE_LEVELS))
        return cls(metadata.channels, settings["targets"], settings["window"], settings["horizon"], levels)

    @property
    def target_indices(self) -> list[int]:
        """In `channels`."""
        return [self.channels.index(name) for name in self.targets]

    @property
    def median_index(self) -> int:
        """In `quantile_levels`."""
        return self.quantile_levels.index(0.5)

    @property
    def published_indices(self) -> list[int]:
        """Of a prediction's `low`, `forecast` and `high` in `quantile_levels`."""
        return [0, self.median_index, len(self.quantile_levels) - 1]


class Timeline:
    """Steps are numbered from 1970 and start at local midnight all year. A job's versions all share them."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self.step_ms, self.steps_per_day = metadata.step_ms, max(1, DAY_MS // metadata.step_ms)
        self._steps = LocalSteps(metadata.step_ms, metadata.timezone)
        # State is keyed by step. Its numbering is anchored at the larger UTC offset of 2025, modulo the step.
        seasons = np.array([parse_epoch_ms("2025-01-01T00:00:00Z"), parse_epoch_ms("2025-07-01T00:00:00Z")])
        offsets_ms = Calendar(metadata).to_local_time(seasons) - seasons
        summer_ms = seasons[[offsets_ms.argmax()]]
        stored_step = (summer_ms + offsets_ms.max() % self.step_ms) // self.step_ms
        self._shift = int((self._steps.get_indices(summer_ms) - stored_step)[0])

    def get_steps(self, times_ms: Array | int) -> Array:
        """Return the step that contains each of `times_ms`."""
        return np.asarray(self._steps.get_indices(np.asarray(times_ms)) - self._shift)

    def get_start_times(self, steps: Array | int) -> Array:
        """Return the epoch milliseconds at which each of `steps` starts."""
        return np.asarray(self._steps.get_start_times(np.asarray(steps) + self._shift))
