"""Rules of kind `anomaly`: an observation far outside the interval that was forecast for it."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from cityahead.operators.alerts.detector import ClosedStep, Detector, SeriesSpec, round_number
from cityahead.operators.alerts.rules import AnomalyRule
from cityahead.operators.alerts.tables import EntityTables
from cityahead.operators.events import Array
from cityahead.operators.timeseries.settings import DEFAULT_QUANTILE_LEVELS

INTERVAL_DEVIATIONS = NormalDist().inv_cdf(DEFAULT_QUANTILE_LEVELS[-1])
"""The distance from the median to `low` or `high`, in standard deviations."""
SINGLE_STEP_WEIGHT = 0.6
"""One step alone is weaker evidence than the mean of two."""
MIN_READING_DEVIATION, MIN_COUNT_DEVIATION = 0.01, 0.15
"""Fractions of the median."""
MIN_COUNT_DISPERSION = 2
"""A count's variance over its mean. People travel in groups."""


class ForecastErrors:
    """Compares one channel with its two newest forecasts.

    Two consecutive steps are compared with a forecast from before both, since a later one has adapted.
    """

    def __init__(self, channel: str, spec: SeriesSpec, tables: EntityTables) -> None:
        self._channel, self._is_count, self._length = channel, spec.job == "flow", spec.forecast_stride + 1
        dtype = np.dtype([("step", "<i8"), ("error", "<f4"), ("quantiles", "<f4", (self._length, 3))])
        self._forecasts = tables.open_table(f"errors:{channel}:{self._length}", ["newest", "previous"], dtype)

    def compute_deviations(self, closed: ClosedStep) -> Array:
        """Return [entities] absolute errors in standard deviations, and store the forecast of `closed`."""
        forecasts = self._forecasts.cells
        offsets = closed.step - forecasts["step"] - 1
        is_covered = (offsets >= 0) & (offsets < self._length)
        quantiles = np.take_along_axis(forecasts["quantiles"], (offsets * is_covered)[..., None, None], 2)
        low, median, high = np.where(is_covered, quantiles[:, :, 0].transpose(2, 0, 1), np.nan)
        errors = closed.get_values(self._channel) - median
        scales = np.where(errors > 0, high - median, median - low) / INTERVAL_DEVIATIONS
        errors /= np.maximum(scales, self._get_min_scales(np.abs(median)))
        single, paired = SINGLE_STEP_WEIGHT * np.abs(errors[0]), np.abs(errors + forecasts["error"]) / 2
        deviations = np.vstack([single, paired])
        forecasts["error"] = errors
        largest = np.nan_to_num(deviations).argmax(0), np.arange(len(single))
        self.medians, self.forecast_steps = median[[0, 0, 1]][largest], forecasts["step"][[0, 0, 1]][largest]
        """[entities], of the forecast with the largest error."""
        if (newest := closed.quantiles.get(self._channel)) is not None:
            forecasts[1] = forecasts[0]
            forecasts[0] = closed.step, np.nan, np.nan
            forecasts["quantiles"][0, :, : newest.shape[-1]] = newest[..., : self._length].swapaxes(1, 2)
        result: Array = np.fmax.reduce(deviations)
        return result

    def _get_min_scales(self, medians: Array) -> Array:
        """An interval may have no width, and says little about the tails."""
        if self._is_count:
            return np.asarray(
                np.sqrt(MIN_COUNT_DISPERSION * np.maximum(medians, 1) + (MIN_COUNT_DEVIATION * medians) ** 2)
            )
        return np.asarray(np.maximum(MIN_READING_DEVIATION * medians, 1e-9))


class AnomalyDetector(Detector[AnomalyRule]):
    def __init__(self, rules: Sequence[AnomalyRule], spec: SeriesSpec, tables: EntityTables) -> None:
        super().__init__(rules)
        channels = dict.fromkeys(rule.channel for rule in rules)
        self._errors = {channel: ForecastErrors(channel, spec, tables) for channel in channels}
        self._min_deviations = np.array([[rule.deviations] for rule in rules])

    def compute_severities(self, closed: ClosedStep) -> Array:
        deviations = {channel: errors.compute_deviations(closed) for channel, errors in self._errors.items()}
        return np.asarray(np.array([deviations[rule.channel] for rule in self.rules]) / self._min_deviations)

    def describe_alert(self, closed: ClosedStep, row: int, column: int, is_raised: bool) -> dict[str, Any]:
        channel, entity = self.rules[row].channel, closed.entities[column]
        errors, value = self._errors[channel], closed.get_values(channel)[column]
        fields = {"channel": channel, "value": round_number(value)}
        if not is_raised:
            return fields | {"message": f"{entity}: {channel} is back within its forecast."}
        message = f"{entity}: {channel} is {value:.6g}, and was forecast as {errors.medians[column]:.6g}."
        return fields | {"message": message, "prediction": int(errors.forecast_steps[column])}
