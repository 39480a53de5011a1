"""The recent history against which the values of a sample are judged."""

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.timeseries.batches import SeriesSamples
from cityahead.operators.timeseries.covariate_samples import find_closures
from cityahead.operators.timeseries.faults import compute_spike_free_range

REFERENCE_STEPS = 1024
"""Every job's history has this many."""
MAX_SHARED_STEPS = 256
"""Samples that are this close together share one read of the history."""


class ReferenceReader:
    """It is cheapest to read the samples in their order."""

    def __init__(self, samples: SeriesSamples) -> None:
        self._samples = samples
        self._is_closed = find_closures(samples, samples.context_rows.shape[1], 0)
        self._is_observed = ~np.asarray(np.isnan(samples.values).all(2))
        self._end_steps = range(0)
        self._earlier = np.empty(0)
        """[channels, steps, entities], for the samples that end in `_end_steps`."""
        self._spike_free_ranges: dict[tuple[int, int], tuple[float, float]] = {}

    def read_channel(self, sample: int, channel: int) -> tuple[Array, Array]:
        """Return the entities in the context of `sample`, and their values [REFERENCE_STEPS, entities].

        The other entities of the samples depend on the batch, so they must have no effect.
        """
        samples, start = self._samples, self._load_history(sample)
        rows = samples.context_rows[sample]
        context = np.where(self._is_closed[sample], np.nan, samples.values[rows, :, channel])
        values = np.concatenate(
            [self._earlier[channel, start : start + REFERENCE_STEPS - len(rows)], context]
        )
        entities = np.flatnonzero(self._is_observed[rows].any(0))
        return entities, values if len(entities) == values.shape[1] else values.take(entities, 1)

    def get_spike_free_range(self, sample: int, entity: int, channel: int) -> tuple[float, float]:
        """Return `compute_spike_free_range` of the steps that the samples near `sample` have in common."""
        self._load_history(sample)
        if (entity, channel) not in self._spike_free_ranges:
            start, end = (
                len(self._end_steps) - 1,
                max(0, REFERENCE_STEPS - self._samples.context_rows.shape[1]),
            )
            shared_values = self._earlier[channel, start:end, entity]
            self._spike_free_ranges[entity, channel] = compute_spike_free_range(shared_values)
        return self._spike_free_ranges[entity, channel]

    def _load_history(self, sample: int) -> int:
        """Return the index in `_earlier` at which the reference of `sample` starts."""
        samples, end_step = self._samples, int(self._samples.steps[sample]) + 1
        if end_step not in self._end_steps:
            self._end_steps = range(end_step, min(end_step + MAX_SHARED_STEPS, samples.steps.max() + 2))
            earlier = samples.history.read_steps(
                end_step - REFERENCE_STEPS,
                self._end_steps[-1] - samples.context_rows.shape[1],
                samples.entities,
                len(samples.channels),
            )
            self._earlier, self._spike_free_ranges = np.ascontiguousarray(earlier.transpose(2, 0, 1)), {}
        return end_step - self._end_steps.start
