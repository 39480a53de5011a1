"""The window of all sensors, with the future covariates of its horizon."""

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.timeseries.batches import align_axis
from cityahead.operators.timeseries.covariate_windows import CovariateWindows, is_logger_sentinel
from cityahead.operators.timeseries.covariates import fill_with_mean


class SensorWindows(CovariateWindows):
    """`covariates` is [rows, prediction_length, sensors, channels], and `covariate_rows` is [samples]."""

    entity_field = "sensor"
    is_averaged = True

    def is_missing_sentinel(self, values: Array) -> Array:
        """Return which of `values` are a data logger's code for a missing reading."""
        return is_logger_sentinel(values)

    def capture_covariates(self, steps: Array, entities: Array, names: list[str]) -> tuple[Array, Array]:
        """Return one row per sample, or one shared row of NaN if no covariate is buffered."""
        if not self._covariates.row_count:
            shape = (1, self.spec.prediction_length, len(names), len(self.spec.channels))
            return np.full(shape, np.nan, np.float32), np.zeros(len(steps), np.int64)
        values, _ = self._covariates.read_values(steps, range(1, self.spec.prediction_length + 1), names)
        values = fill_with_mean(values)[:, :, : len(names)]
        return align_axis(values, 3, self._covariates.channels, self.spec.channels), np.arange(len(steps))
