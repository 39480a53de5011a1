"""Infers the step of a time series job from the first events of its input."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from cityahead.operators.events import ABSENT_TIME, Array, EventBatch
from cityahead.operators.interfaces import Job
from cityahead.operators.timeseries.steps import (
    MIN_HISTORY_MS,
    MIN_HISTORY_STEPS,
    RowTimes,
    find_gaps,
    infer_step,
    reject_longer_steps,
)
from cityahead.pipeline.batch import InputBatch, Part

SAMPLE_EVENT_COUNT = 200_000
MIN_MIXED_GAP_COUNT = 8
"""A station that sends no zero counts has a few equal gaps by chance."""


class StepSampler:
    """Collects the entities and times of events. Known future inputs have no step, and are left out."""

    def __init__(self, job: Job) -> None:
        self._entity_field, self._is_count = job.schema.fields[0].name, job.name == "flow"
        self._entities: list[pa.StringArray] = []
        self._times: list[Array] = [np.empty(0, np.int64)]
        self._event_count = self._checked_event_count = 0

    def add_events(self, parts: Iterable[Part]) -> None:
        """Collect the events among `parts`."""
        for events in (part for part in parts if isinstance(part, EventBatch)):
            if "issued" in events.columns:
                events = events.take(events["issued"] == ABSENT_TIME)
            self._entities.append(pa.array(events[self._entity_field], pa.string()))
            self._times.append(events["time"])
            self._event_count += len(events)

    def is_complete(self, has_backlog: bool) -> bool:
        """Return whether an entity has enough history for a forecast, and any backlog is well sampled."""
        if has_backlog and self._event_count < SAMPLE_EVENT_COUNT:
            return False
        if self._event_count == self._checked_event_count:
            return False
        self._checked_event_count = self._event_count
        if np.ptp(np.concatenate(self._times)) < MIN_HISTORY_MS:
            return False
        rows = self._sort_rows()
        gaps = find_gaps(rows)
        gap_entities = rows.entity_indices[gaps.start_rows]
        has_steps = np.bincount(gap_entities) >= MIN_HISTORY_STEPS - 1
        return bool((has_steps & (np.bincount(gap_entities, gaps.durations_ms) >= MIN_HISTORY_MS)).any())

    def infer_step(self, timezone: str) -> int:
        """Return the step in milliseconds. Raise `CityaheadError` if there is none, or there are several."""
        rows = self._sort_rows()
        step_ms = infer_step(gaps := find_gaps(rows))
        if self._is_count:  # A slower sensor only leaves gaps, but a slower count covers several steps.
            reject_longer_steps(rows, gaps, step_ms, timezone, MIN_MIXED_GAP_COUNT)
        return step_ms

    def _sort_rows(self) -> RowTimes:
        entities = pa.chunked_array(self._entities, pa.string()).combine_chunks().dictionary_encode()
        indices, times = entities.indices.to_numpy(), np.concatenate(self._times)
        order = np.lexsort((times, indices))
        return RowTimes(self._is_count, entities.dictionary.to_pylist(), indices[order], times[order])


def infer_recording_step(
    job: Job, batches: Iterator[InputBatch], timezone: str
) -> tuple[int, Iterator[InputBatch]]:
    """Return the step of a recording in milliseconds, and its `batches` again from the first."""
    sampler, sampled_batches = StepSampler(job), []
    for batch in batches:
        sampled_batches.append(batch)
        sampler.add_events(batch.parts)
        if sampler.is_complete(has_backlog=True):
            break
    return sampler.infer_step(timezone), chain(sampled_batches, batches)
