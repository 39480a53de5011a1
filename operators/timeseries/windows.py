"""The window of a time series job: steps by entities by channels, with NaN for a missing value."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import repeat
from typing import ClassVar

import msgspec
import numpy as np

from cityahead.operators.events import Array, EventBatch
from cityahead.operators.interfaces import Options, WindowOperator, WindowOutput
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.admission import AdmissionController, Segment
from cityahead.operators.timeseries.batches import SeriesLabels, SeriesSamples, find_observed_entities
from cityahead.operators.timeseries.flush_policy import FlushPolicy
from cityahead.operators.timeseries.frames import FrameStore
from cityahead.operators.timeseries.history import HistorySnapshot
from cityahead.operators.timeseries.observations import ENTITY, SOURCE, TIME, VALUES, hash_names
from cityahead.operators.timeseries.pretrained import MIN_STEP_MS, get_max_history_length
from cityahead.operators.timeseries.schema import find_new_channels, read_channels
from cityahead.operators.timeseries.settings import ForecastSpec, Timeline
from cityahead.operators.timeseries.watermark_store import WatermarkStore
from cityahead.operators.watermark import Gap

MAX_PREDICTIONS_PER_OUTPUT = 2048
MAX_VALUE = 1e12
MIN_HISTORY_STEPS = 1024
"""The history of a job that does not keep the pretrained model's. It bounds the age of a late event."""
SeriesOutput = WindowOutput[SeriesSamples, SeriesLabels]


class WindowSpec(msgspec.Struct):
    """What the job retains: enough for every version that it has served, so a rollback loses nothing."""

    channels: list[str] = []
    context_length: int = 0
    prediction_length: int = 0
    history_length: int = MIN_HISTORY_STEPS


class TimeSeriesWindows(WindowOperator[SeriesSamples, SeriesLabels]):
    """Emits a sample and a label for each step that the watermark closes. Subclasses add the covariates."""

    entity_field: ClassVar[str]
    is_averaged: ClassVar[bool]
    """Whether several observations in a step are averaged instead of summed."""

    def __init__(self, metadata: ModelMetadata, state: StateManager, options: Options) -> None:
        self.timeline, self.max_predictions_per_output = Timeline(metadata), MAX_PREDICTIONS_PER_OUTPUT
        self._first_predicted_step = int(self.timeline.get_steps(options.prediction_start_ms))
        self._admission = AdmissionController(self.timeline)
        WatermarkStore(self._admission, state)
        self._stream_store = state.open_store("stream")
        stored_spec = self._stream_store.values.get("window")
        self.spec = msgspec.msgpack.decode(stored_spec, type=WindowSpec) if stored_spec else WindowSpec()
        if options.keeps_history and self.timeline.step_ms >= MIN_STEP_MS:
            self.spec.history_length = max(MIN_HISTORY_STEPS, get_max_history_length(self.timeline.step_ms))
        self._extend_spec(metadata)
        self._frames = FrameStore(state, self.spec.channels, self.is_averaged)
        self._flush_policy = FlushPolicy(self._admission.watermark, self._frames.observations, self.timeline)
        self._idle_timeout_ms: int | None = None
        self._is_idle_timeout_stale = True

    def _extend_spec(self, metadata: ModelMetadata) -> None:
        required = ForecastSpec.from_metadata(metadata)
        self._discovers_channels = not required.channels
        self._update_spec(
            channels=list(dict.fromkeys([*self.spec.channels, *required.channels])),
            context_length=max(self.spec.context_length, required.context_length),
            prediction_length=max(self.spec.prediction_length, required.prediction_length),
        )

    def _update_spec(self, **changes: object) -> None:
        self.spec = msgspec.structs.replace(self.spec, **changes)
        self.channels = [] if self._discovers_channels else self.spec.channels
        self._admission.context_length = self.spec.context_length
        self._admission.history_length = self.spec.history_length
        if (encoded := msgspec.msgpack.encode(self.spec)) != self._stream_store.values.get("window"):
            self._stream_store.put("window", encoded)

    def use_model(self, metadata: ModelMetadata) -> None:
        """Extend the window to the channels, context length and prediction length of `metadata`."""
        self._extend_spec(metadata)
        self._frames.set_channels(self.spec.channels)
        self.extend_channels()

    def extend_channels(self) -> None:
        """Extend the state of a subclass to `spec.channels`, which starts with the previous channels."""

    def is_missing_sentinel(self, values: Array) -> Array:
        """Return which of `values` mean "missing", in addition to those over `MAX_VALUE`."""
        raise NotImplementedError

    def capture_covariates(self, steps: Array, entities: Array, names: list[str]) -> tuple[Array, Array]:
        """Return `covariates` and `covariate_rows` for the samples at `steps` and the indices `entities`."""
        raise NotImplementedError

    def find_excluded(self, steps: list[int]) -> Array:
        """Return [steps, entity indices]: which values must not enter the history."""
        return np.zeros((len(steps), len(self._admission.index.names)), bool)

    def archive_steps(self, end_step: int) -> tuple[Array, Array]:
        """Move the buffered steps before `end_step` to the history. Return them, and their new values."""
        steps = self._frames.observations.get_steps_before(end_step)
        return np.array(steps, np.int64), self._frames.archive_steps(steps, self.find_excluded(steps))

    def evict_steps(self, end_step: int) -> None:
        """Remove the steps before `end_step`, which have left the window."""
        self.archive_steps(end_step)

    def delete_entities(self, entities: list[int]) -> None:
        """Delete the state of the indices `entities` before they are reassigned."""

    def _build_rows(self, events: EventBatch) -> Array:
        rows = np.zeros((len(events), VALUES + len(self.spec.channels)))
        rows[:, VALUES:] = read_channels(events, self.spec.channels)
        rows[(np.abs(rows) > MAX_VALUE) | self.is_missing_sentinel(rows)] = np.nan
        rows[:, TIME] = events["time"]
        if "source" in events.columns and events["source"].dtype == object and events["source"].any():
            rows[:, SOURCE] = hash_names(events["source"].tolist())
        return rows

    def process_batch(self, events: EventBatch) -> Iterator[SeriesOutput]:
        """Buffer the observations `events`, and yield the steps that they close."""
        self._is_idle_timeout_stale = True
        while self._discovers_channels and (found := find_new_channels(events, self.spec.channels)):
            row, channels = found
            yield from self._apply_events(events.take(slice(row)))
            self._update_spec(channels=[*self.spec.channels, *channels])
            self._frames.set_channels(self.spec.channels)
            self.extend_channels()
            events = events.take(slice(row, None))
        yield from self._apply_events(events)

    def _apply_events(self, events: EventBatch) -> Iterator[SeriesOutput]:
        names, indices = events[self.entity_field].tolist(), self._admission.index.indices
        steps, rows = self.timeline.get_steps(events["time"]), self._build_rows(events)

        def is_archived(row: int) -> bool:
            return self._frames.history.has_values(
                steps[row], indices[names[row]], ~np.isnan(rows[row, VALUES:])
            )

        for segment in self._admission.admit_events(events, names, steps, is_archived):
            span, rejected_rows = slice(segment.start, segment.end), [row.record for row in segment.rejected]
            rows[span, ENTITY] = list(map(indices.get, names[span], repeat(-1)))
            accepted = np.delete(
                np.arange(segment.start, segment.end), np.array(rejected_rows, int) - segment.start
            )
            self._frames.append_rows(steps[accepted], rows[accepted])
            yield from self._close_steps(segment)
            if segment.rejected or segment.late_count:
                rejected = [row._replace(record=int(events.record[row.record])) for row in segment.rejected]
                yield WindowOutput(rejected=rejected, late=segment.late_count)

    def flush_windows(self) -> Iterator[SeriesOutput]:
        """Close the steps that half of the entities have reached, or else a minority's."""
        if (streak_step := self._admission.watermark.find_streak_step()) is not None:
            yield from self._flush_minority_steps(streak_step)
        elif last_step := self._flush_policy.find_reached_step() or self._flush_policy.find_near_step():
            yield from self._flush_steps(last_step)

    def flush_all_windows(self) -> Iterator[SeriesOutput]:
        """Close every buffered step."""
        if steps := self._frames.observations.steps:
            yield from self._flush_minority_steps(max(steps))

    def _flush_minority_steps(self, last_step: int) -> Iterator[SeriesOutput]:
        """Close the steps through `last_step`. Nothing confirms those that only a minority has reached."""
        if (reached_step := self._flush_policy.find_reached_step()) is not None:
            yield from self._flush_steps(reached_step)
        if last_step >= self._admission.watermark.state.step:
            yield from self._flush_steps(last_step, is_unconfirmed=True)

    def _flush_steps(self, last_step: int, is_unconfirmed: bool = False) -> Iterator[SeriesOutput]:
        self._is_idle_timeout_stale = True
        for segment in self._admission.advance_watermark(last_step + 1, is_unconfirmed):
            yield from self._close_steps(segment)

    def get_idle_timeout_ms(self) -> int | None:
        """Return the flush policy's timeout, which changes only with events and flushes."""
        if self._is_idle_timeout_stale:
            self._idle_timeout_ms = self._flush_policy.compute_idle_timeout_ms()
            self._is_idle_timeout_stale = False
        return self._idle_timeout_ms

    def _close_steps(self, segment: Segment) -> Iterator[SeriesOutput]:
        move, open_step = segment.move, self._admission.first_open_step
        if move and move.gap:
            self._reopen_gap(move.gap, move.previous_step)
        elif open_step > segment.first_open_step:
            steps = self._frames.observations.get_steps_before(open_step)
            if steps := steps[bisect_left(steps, segment.first_open_step) :]:
                self._admission.watermark.record_closed_steps(steps)
                yield from self._predict_steps(steps, move.first_unconfirmed_step if move else None)
                # Eviction follows the closed steps and not the watermark, which may have jumped wrongly.
                self.evict_steps(steps[-1] + 2 - self.spec.context_length)
                self._frames.history.evict_blocks(steps[-1], self.spec.history_length)
        if entities := list(map(self._admission.index.indices.__getitem__, segment.expired_names)):
            self._frames.delete_entities(entities)
            self.delete_entities(entities)
        repeat_count, conflict_count = self._frames.drain_repeat_counts()
        if repeat_count:
            yield WindowOutput(repeats=repeat_count, conflicts=conflict_count)

    def _reopen_gap(self, gap: Gap, previous_open_step: int) -> None:
        """Buffer the steps of `gap` that have late values, and archive the closed steps after it."""
        frames, open_step = self._frames, self._admission.first_open_step
        closed_steps = [
            step for step in frames.observations.get_steps_before(previous_open_step) if step >= gap.end
        ]
        frames.archive_steps(closed_steps, self.find_excluded(closed_steps))
        frames.observations.add_steps([step for step in frames.history.steps if open_step <= step < gap.end])

    def _predict_steps(self, steps: list[int], first_unconfirmed_step: int | None) -> Iterator[SeriesOutput]:
        """From `first_unconfirmed_step` on, only the entities with events in those steps are predicted."""
        steps = steps[bisect_left(steps, self._first_predicted_step) :]
        confirmed_count = (
            len(steps) if first_unconfirmed_step is None else bisect_left(steps, first_unconfirmed_step)
        )
        unconfirmed_steps = steps[confirmed_count:]
        reporters = set(
            self._frames.observations.gather_rows(unconfirmed_steps)[0][:, ENTITY].astype(int).tolist()
        )
        max_steps = max(1, self.max_predictions_per_output // max(1, len(self._admission.index.names)))
        for group, entities in ((steps[:confirmed_count], None), (unconfirmed_steps, reporters)):
            for start in range(0, len(group), max_steps):
                yield self._build_output(np.array(group[start : start + max_steps]), entities)

    def _build_output(self, steps: Array, selected_entities: set[int] | None = None) -> SeriesOutput:
        context_steps = steps[:, None] + np.arange(1 - self.spec.context_length, 1)
        distinct_steps = np.unique(context_steps)
        all_names, context_rows = self._admission.index.names, distinct_steps.searchsorted(context_steps)
        values = self._frames.read_frames(distinct_steps.tolist(), len(all_names))
        observed = set(find_observed_entities(values).tolist())
        indices = sorted(observed & (selected_entities or observed), key=all_names.__getitem__)
        if not indices:
            return WindowOutput()
        names, entities = list(map(all_names.__getitem__, indices)), np.array(indices)
        values, times = values.take(entities, axis=1), self.timeline.get_start_times(steps)
        conflicts = {
            step: set(map(all_names.__getitem__, self._frames.conflicts[step]))
            for step in self._frames.conflicts.keys() & distinct_steps.tolist()
        }
        covariates = self.capture_covariates(steps, entities, names)
        self.evict_steps(int(context_steps[-1, 0]))
        history = HistorySnapshot(
            self._frames.history.blocks.copy(),
            dict(zip(names, indices, strict=True)),
            self.spec.history_length,
        )
        samples = SeriesSamples(
            steps,
            times,
            names,
            self.spec.channels,
            values,
            context_rows,
            *covariates,
            conflicts,
            history,
        )
        labels = SeriesLabels(steps, names, self.spec.channels, values[context_rows[:, -1]])
        reporting_count, recent_count = (
            len(find_observed_entities(values[rows])) for rows in (context_rows[-1, -1:], context_rows[-1])
        )
        return WindowOutput(samples, labels, reporting=reporting_count / max(1, recent_count))
