"""Replaces the faulty values in the contexts of samples, before any model reads them."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.timeseries.batches import SeriesSamples
from cityahead.operators.timeseries.covariate_samples import find_closures
from cityahead.operators.timeseries.faults import (
    find_spikes,
    find_stuck_steps,
    mask_faults,
    screen_runs,
    screen_spikes,
)
from cityahead.operators.timeseries.reference import ReferenceReader
from cityahead.operators.timeseries.settings import ForecastSpec


class RepairedContexts(NamedTuple):
    values: Array
    """[samples, context_length, entities, channels]. A closure is NaN, a fault NaN or an estimate."""
    valid_counts: Array
    """[samples, entities, channels]: how many values were observed and are no fault."""
    flags: dict[str, Array]
    """For `stuck` and `spike`, a mask [samples, entities]."""


class ContextRepairer:
    """Screens all series at once, and reads the history only for the few that may have a fault.

    Spikes are masked in every channel, and stuck runs in the targets.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        self._spec, self.is_count = ForecastSpec.from_metadata(metadata), metadata.job == "flow"
        self.should_detect_faults = True
        """Training turns this off: it reads each sample many times, and adds gaps and spikes of its own."""
        self._results = WeakKeyDictionary[SeriesSamples, RepairedContexts]()

    def repair_contexts(self, samples: SeriesSamples) -> RepairedContexts:
        """The result is cached for as long as `samples` exists, and must not be changed."""
        if samples not in self._results:
            self._results[samples] = self._compute_contexts(samples)
        return self._results[samples]

    def repair_history(
        self, samples: SeriesSamples, index: int, series: tuple[Array, list[str]], history: Array
    ) -> Array:
        """Return `history` [series, steps] of sample `index` with its context repaired, and older faults NaN.

        `series` has the entity index and the channel of each row.
        """
        repaired, (entities, channels) = history.T.copy(), series
        mask_faults(repaired, self.is_count)
        context = self.repair_contexts(samples).values[index]
        repaired[-len(context) :] = context[:, entities, list(map(samples.channels.index, channels))]
        return repaired.T

    def _compute_contexts(self, samples: SeriesSamples) -> RepairedContexts:
        values = samples.values[samples.context_rows[:, -self._spec.context_length :]]
        values[find_closures(samples, self._spec.context_length, 0)] = np.nan
        flags = {name: np.zeros((len(samples), len(samples.entities)), bool) for name in ("stuck", "spike")}
        contexts = RepairedContexts(values, (~np.isnan(values)).sum(1, np.uint16).astype(np.float64), flags)
        if self.should_detect_faults:
            self._repair_faults(samples, contexts)
        return contexts

    def _repair_faults(self, samples: SeriesSamples, contexts: RepairedContexts) -> None:
        values = contexts.values
        is_target = np.isin(samples.channels, self._spec.targets or samples.channels)
        may_spike = screen_spikes(values.swapaxes(0, 1), self.is_count)
        may_stick = screen_runs(values.swapaxes(0, 1), self.is_count) & is_target
        reader = ReferenceReader(samples)
        for sample, entity, channel in np.argwhere(may_spike | may_stick).tolist():
            series, context = (sample, entity, channel), values[sample, :, entity, channel]
            low, high = reader.get_spike_free_range(*series)
            if not may_stick[series] and not ((context < low) | (context > high)).any():
                continue
            entities, reference = reader.read_channel(sample, channel)
            column = int(entities.searchsorted(entity))
            self._repair_series(contexts, series, reference, column, may_spike[series], may_stick[series])

    def _repair_series(
        self,
        contexts: RepairedContexts,
        series: tuple[int, int, int],
        reference: Array,
        column: int,
        may_spike: bool,
        may_stick: bool,
    ) -> None:
        """`series` is a sample, an entity and a channel, and `column` of `reference` [steps, entities]."""
        sample, entity, channel = series
        repaired, context_start = reference[:, column].copy(), len(reference) - self._spec.context_length
        faults = {}
        if may_spike:
            faults["spike"] = find_spikes(reference, column, self.is_count)
            repaired[faults["spike"]] = np.nan
        if may_stick:
            faults["stuck"], estimates = find_stuck_steps(reference, column, self.is_count)
            repaired[faults["stuck"]] = estimates
        recent_faults = {name: steps[steps >= context_start] for name, steps in faults.items()}
        if not len(faulty_steps := np.unique(np.concatenate(list(recent_faults.values())))):
            return
        if np.isnan(repaired[context_start:]).all():  # A model needs one value, and gets the last valid one.
            repaired[faulty_steps[-1]] = repaired[~np.isnan(repaired)][-1]
        contexts.values[sample, :, entity, channel] = repaired[context_start:]
        contexts.valid_counts[series] -= len(faulty_steps)
        for name, steps in recent_faults.items():
            contexts.flags[name][sample, entity] |= len(steps) > 0
