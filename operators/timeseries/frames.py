"""Frames: the values of one step as [entity indices, channels], with NaN for a missing value."""

import numpy as np

from cityahead.operators.events import Array
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.history import HistoryStore
from cityahead.operators.timeseries.observations import ObservationBuffer, aggregate_observations


class FrameStore:
    """Aggregates the buffered `observations` on demand, and moves steps from there to the `history`."""

    def __init__(self, state: StateManager, channels: list[str], is_averaged: bool) -> None:
        """With `is_averaged`, an entity's observations in a step are averaged instead of summed."""
        self.observations, self.history = ObservationBuffer(state, "reports", channels), HistoryStore(state)
        self._channel_count, self._is_averaged = len(channels), is_averaged
        self._empty_frame = np.empty((0, 0), np.float32)
        self._cached_frames: dict[int, Array] = {}
        self.conflicts: dict[int, list[int]] = {}
        """For the steps that have been read: the entity indices of which a repeat changed a value."""
        self._repeat_counts: dict[int, Array] = {}
        """By step: the repeats and the conflicts that have been counted."""
        self._new_repeat_counts = np.zeros(2, np.int64)

    def set_channels(self, channels: list[str]) -> None:
        """Extend the frames to `channels`, which starts with the current ones."""
        self.observations.set_channels(channels)
        self._channel_count = len(channels)

    def append_rows(self, steps: Array, rows: Array) -> None:
        """Buffer each of `rows` under its step in `steps`."""
        for step in self.observations.append_rows(steps, rows):
            self._cached_frames.pop(step, None)

    def _aggregate_steps(self, steps: list[int], entity_count: int) -> Array:
        """Return a new array of the frames of `steps`, from their buffered observations alone."""
        shape = entity_count, self._channel_count
        if shape != self._empty_frame.shape:
            self._empty_frame = np.full(shape, np.nan, np.float32)
            self._cached_frames.clear()
        frames = self._cached_frames
        if uncached := [step for step in steps if step not in frames and step in self.observations.steps]:
            rows, step_indices = self.observations.gather_rows(uncached)
            sums, counts, repeats, conflicts = aggregate_observations(
                rows, step_indices, len(uncached), entity_count
            )
            if self._is_averaged:
                sums /= np.maximum(counts, np.float32(1))
            frames.update(zip(uncached, sums, strict=True))
            for index in np.flatnonzero(repeats.any(1)).tolist():
                step, totals = uncached[index], np.array([repeats[index].sum(), conflicts[index].sum()])
                self._new_repeat_counts += (totals - self._repeat_counts.get(step, 0)).clip(0)
                self._repeat_counts[step] = totals
                if conflicts[index].any():
                    self.conflicts[step] = np.flatnonzero(conflicts[index]).tolist()
        stacked = np.array([frames.get(step, self._empty_frame) for step in steps], np.float32)
        return stacked.reshape(len(steps), *shape)

    def read_frames(self, steps: list[int], entity_count: int) -> Array:
        """Return a new array of the frames of `steps`. The history supplies values that the buffer lacks."""
        frames = self._aggregate_steps(steps, entity_count)
        for index, step in enumerate(steps):
            if step in self.history.steps:
                archived = self.history.get_frame(step)[:entity_count]
                values = frames[index, : len(archived), : archived.shape[1]]
                np.copyto(values, archived, where=np.isnan(values))
        return frames

    def archive_steps(self, steps: list[int], is_excluded: Array) -> Array:
        """Move the buffered `steps` to the history, and return the frames that were added to it.

        The values where `is_excluded` [steps, entity indices] is set are dropped.
        """
        frames = self._aggregate_steps(steps, is_excluded.shape[1])
        frames[is_excluded] = np.nan
        self.history.write_frames(np.array(steps, np.int64), frames)
        self.observations.delete_steps(steps)
        for step in steps:
            for values_by_step in (self._cached_frames, self.conflicts, self._repeat_counts):
                values_by_step.pop(step, None)
        return frames

    def delete_entities(self, entities: list[int]) -> None:
        """Delete all values of the indices `entities`."""
        self.observations.delete_entities(entities)
        self.history.delete_entities(entities)
        self._cached_frames.clear()
        self.conflicts.clear()

    def drain_repeat_counts(self) -> list[int]:
        """Return how many repeats were found since the previous call, and how many changed a value."""
        counts: list[int] = self._new_repeat_counts.tolist()
        self._new_repeat_counts[:] = 0
        return counts
