"""Separates what a model version has seen in training from the rest of a replay."""

import numpy as np
import pyarrow as pa

from cityahead.operators.messages import Score, parse_epoch_ms
from cityahead.operators.metadata import PRETRAINED_VERSION, ModelMetadata


class TrainingPeriod:
    """From a version's first training event to its last validation event. A pretrained model has none."""

    def __init__(self, metadata: ModelMetadata) -> None:
        self._step_ms, self._start_ms, self._end_ms = metadata.step_ms, 0, -1
        if metadata.version != PRETRAINED_VERSION and metadata.trained_from:
            self._start_ms, self._end_ms = map(
                parse_epoch_ms, (metadata.trained_from, metadata.trained_until)
            )

    def count_predictions(self, predictions: pa.RecordBatch) -> int:
        """Return how many of `predictions` have a `time` in the period."""
        times_ms = predictions["time"].cast(pa.timestamp("ms", "UTC")).cast(pa.int64()).to_numpy()
        return int(np.count_nonzero((self._start_ms <= times_ms) & (times_ms <= self._end_ms)))

    def is_overlapping(self, score: Score) -> bool:
        """Return whether the period overlaps the labels of `score` or the steps of their forecasts."""
        first_ms = parse_epoch_ms(score.start) - (score.horizon or 0) * self._step_ms
        return first_ms <= self._end_ms and parse_epoch_ms(score.end) > self._start_ms
