"""The interface between `SeriesAlerts` and the rules of one kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from cityahead.operators.alerts.rules import Rule
from cityahead.operators.events import Array

RAISE_SEVERITY = 1.0
CLEAR_SEVERITY = 0.5
"""Between the two, an episode stays as it is."""
AnyRule = TypeVar("AnyRule", bound=Rule)


@dataclass(frozen=True)
class SeriesSpec:
    """What the rules have to know of the job that they monitor."""

    job: str
    step_ms: int
    prediction_length: int
    forecast_stride: int


@dataclass(frozen=True)
class ClosedStep:
    """What was observed in a step, and forecast from it. NaN is missing."""

    step: int
    entities: list[str]
    channels: list[str]
    values: Array
    """[entities, channels]"""
    quantiles: dict[str, Array]
    """[entities, (low, median, high), prediction length] for each channel with a forecast at this step."""

    def get_values(self, channel: str) -> Array:
        if channel not in self.channels:
            return np.full(len(self.entities), np.nan, np.float32)
        return self.values[:, self.channels.index(channel)]


class Detector(Generic[AnyRule]):
    """Evaluates all rules of one kind for all entities. Its state is in `EntityTables`."""

    def __init__(self, rules: Sequence[AnyRule]) -> None:
        self.rules = rules

    def compute_severities(self, closed: ClosedStep) -> Array:
        """Apply `closed` to the state, and return [rules, entities] severities, with NaN for unknown."""
        raise NotImplementedError

    def describe_alert(self, closed: ClosedStep, row: int, column: int, is_raised: bool) -> dict[str, Any]:
        """Return the `Alert` fields for a cell of the latest severities. `prediction` is a step number."""
        raise NotImplementedError


def round_number(value: float) -> float | None:
    """Return `value` without the noise digits of a float32, or None for NaN."""
    return None if np.isnan(value) else float(f"{value:.7g}")
