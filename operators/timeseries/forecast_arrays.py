"""Published forecasts as NumPy arrays, for the operators that read them."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cityahead.operators.events import Array


class ForecastArrays(NamedTuple):
    """One row per prediction and channel, in the order of the predictions, which is by time."""

    prediction_rows: Array
    times_ms: Array
    """The start of the newest step. Column 0 of `median` is the step after it."""
    entities: pa.StringArray
    channels: pa.StringArray
    low: Array
    """[rows, prediction_length], like `median` and `high`."""
    median: Array
    high: Array


def unpack_forecasts(predictions: pa.RecordBatch) -> ForecastArrays:
    """Return the arrays of `predictions`: one or more `Forecast`s of one length, and not a slice."""
    medians = predictions["forecast"]
    rows = np.repeat(np.arange(len(predictions)), np.diff(medians.offsets.to_numpy()))
    times_ms = predictions["time"].cast(pa.timestamp("ms", "UTC")).cast(pa.int64()).to_numpy()
    low, median, high = (
        predictions[name].items.flatten().to_numpy().reshape(len(rows), -1)
        for name in ("low", "forecast", "high")
    )
    entities = predictions["entity"].take(rows)
    return ForecastArrays(rows, times_ms[rows], entities, medians.keys, low, median, high)
