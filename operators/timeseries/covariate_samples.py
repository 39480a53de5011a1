"""Samples that also hold what is known in advance about their context and their horizon."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.timeseries.batches import SeriesSamples, align_axis

CLOSED = "closed"


@dataclass(frozen=True, eq=False, kw_only=True)
class CovariateSamples(SeriesSamples):
    known_channels: list[str]
    known_values: Array
    """[samples, context and prediction steps, entities, known_channels]"""

    def take(self, rows: Array) -> Self:
        """Return a copy of the samples at `rows`."""
        return replace(super().take(rows), known_values=self.known_values[rows])

    def select_entities(self, entities: list[str]) -> Self:
        """Return the same samples for `entities`, with NaN for those that they lack."""
        known_values = align_axis(self.known_values, 2, self.entities, entities)
        return replace(super().select_entities(entities), known_values=known_values)

    def get_known_values(self, channels: list[str], context_length: int, prediction_length: int) -> Array:
        """Return `known_values` for `channels`, and for a context and a horizon that may be shorter."""
        end = self.context_rows.shape[1]
        values = self.known_values[:, end - context_length : end + prediction_length]
        return align_axis(values, 3, self.known_channels, channels)


def find_closures(samples: SeriesSamples, context_length: int, prediction_length: int) -> Array:
    """Return [samples, context and prediction steps, entities]: where an entity is known to be closed."""
    if isinstance(samples, CovariateSamples):
        return samples.get_known_values([CLOSED], context_length, prediction_length)[..., 0] > 0
    return np.zeros((len(samples), context_length + prediction_length, len(samples.entities)), bool)
