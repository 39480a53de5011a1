"""The window of all stations, with their profiles. A step updates the profiles as it leaves the window."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cityahead.operators.events import ABSENT_TIME, Array, EventBatch, normalize_field_name
from cityahead.operators.flow.profiles import ProfileStore, SlotCalendar
from cityahead.operators.flow.trained_profiles import TrainedProfileMerger
from cityahead.operators.interfaces import Options
from cityahead.operators.metadata import ModelMetadata, PackedArray
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.batches import SeriesSamples, find_observed_entities
from cityahead.operators.timeseries.covariate_samples import CLOSED, CovariateSamples
from cityahead.operators.timeseries.covariate_windows import CovariateWindows
from cityahead.operators.timeseries.covariates import fill_with_mean, is_future_covariate
from cityahead.operators.timeseries.observations import hash_names
from cityahead.operators.timeseries.schema import read_channels
from cityahead.operators.timeseries.windows import SeriesOutput


class FlowWindows(CovariateWindows):
    """`covariate_rows` is [samples, context and prediction steps, (weekly slot, daily slot)]."""

    entity_field = "station"
    is_averaged = False
    fixed_covariates = (CLOSED,)

    def __init__(self, metadata: ModelMetadata, state: StateManager, options: Options) -> None:
        super().__init__(metadata, state, options)
        self._profiles = ProfileStore(metadata, state, self.spec.channels)
        self._merger = TrainedProfileMerger(self._profiles, self._stream_store)
        self._adopt_version(metadata)

    def use_model(self, metadata: ModelMetadata) -> None:
        """Also take the calendar of `metadata`, and merge its profiles."""
        super().use_model(metadata)
        self._adopt_version(metadata)

    def _adopt_version(self, metadata: ModelMetadata) -> None:
        self._metadata, self._calendar = metadata, SlotCalendar(metadata)
        self._station_hashes = hash_names(metadata.stations)
        self._merger.use_model(metadata, self._admission.index.names)

    def extend_channels(self) -> None:
        """Add empty profiles for the new channels."""
        self._profiles.extend_channels(self.spec.channels)

    def is_missing_sentinel(self, values: Array) -> Array:
        """A count is never negative."""
        return values < 0

    def process_batch(self, events: EventBatch) -> Iterator[SeriesOutput]:
        """An observation that has `closed` is also a covariate, issued at the start of its own step."""
        has_closed = ~np.isnan(read_channels(events, [CLOSED])[:, 0]) & ~is_future_covariate(events)
        if has_closed.any():
            issued = np.broadcast_to(events.columns.get("issued", ABSENT_TIME), len(events))
            rows = np.arange(len(events)).repeat(1 + has_closed)
            events, issued, copies = events.take(rows), issued[rows], np.flatnonzero(np.diff(rows) == 0)
            issued[copies] = self.timeline.get_start_times(self.timeline.get_steps(events["time"][copies]))
            events = replace(events, columns=events.columns | {"issued": issued})
        return super().process_batch(events)

    def apply_observations(self, events: EventBatch) -> Iterator[SeriesOutput]:
        """`closed` is no channel."""
        if len(events):
            self._merger.record_start(int(events["time"][0]))
        columns = {
            name: column for name, column in events.columns.items() if normalize_field_name(name) != CLOSED
        }
        return super().apply_observations(replace(events, columns=columns))

    def find_excluded(self, steps: list[int]) -> Array:
        """Exclude the closures that were known while `steps` were in the window."""
        if not steps or not self._covariates.row_count:
            return super().find_excluded(steps)
        age, names = self.spec.context_length - 1, self._admission.index.names
        values, _ = self._covariates.read_values(np.array(steps) + age, range(-age, 1 - age), names)
        is_closed: Array = values[:, 0, : len(names), self._covariates.channels.index(CLOSED)] > 0
        return is_closed

    def _build_output(self, steps: Array, selected_entities: set[int] | None = None) -> SeriesOutput:
        output = super()._build_output(steps, selected_entities)
        if samples := output.samples:
            output.samples = CovariateSamples(
                **vars(samples),
                known_channels=self._covariates.channels,
                known_values=self._read_known_values(samples),
            )
        return output

    def _read_known_values(self, samples: SeriesSamples) -> Array:
        """The covariates of a name that is no station apply to the stations that have none of their own."""
        offsets = range(1 - self.spec.context_length, self.spec.prediction_length + 1)
        channels, station_count = self._covariates.channels, len(samples.entities)
        if not self._covariates.row_count:
            return np.broadcast_to(
                np.float32(np.nan), (len(samples), len(offsets), station_count, len(channels))
            )
        values, hashes = self._covariates.read_values(samples.steps, offsets, samples.entities)
        is_observed = np.asarray((~np.isnan(samples.values)).any(axis=2))
        is_station = np.tile(np.isin(hashes, self._station_hashes), (len(samples), 1))
        is_station[:, :station_count] |= is_observed[samples.context_rows].any(axis=1)
        is_shared = ~is_station[:, None, :, None] & (np.array(channels) != CLOSED)
        return fill_with_mean(values, is_shared)[:, :, :station_count]

    def _register_stations(self, entities: Array) -> None:
        names = self._admission.index.names
        self._merger.merge_new_stations(names, self._profiles.register_stations(len(names), entities))

    def _remove_frames(self, end_step: int) -> tuple[Array, Array]:
        """Move the steps before `end_step` to the history, and return them with their frames."""
        steps, frames = self.archive_steps(end_step)
        if len(steps):
            self._register_stations(find_observed_entities(frames))
        return steps, frames

    def capture_covariates(self, steps: Array, entities: Array, names: list[str]) -> tuple[Array, Array]:
        """Return for each sample the profiles that include exactly the steps before its context."""
        self._register_stations(entities)
        context_starts = steps - self.spec.context_length + 1
        evicted_steps, frames = self._remove_frames(context_starts[-1])
        offsets = np.arange(self.spec.context_length + self.spec.prediction_length)
        slots, update_slots = map(
            self._calendar.get_slots, (context_starts[:, None] + offsets, evicted_steps)
        )
        update_counts = evicted_steps.searchsorted(context_starts)
        return self._profiles.capture_slots(slots, entities, update_slots, frames, update_counts)

    def evict_steps(self, end_step: int) -> None:
        """Move the steps before `end_step` from the window to the profiles."""
        steps, frames = self._remove_frames(end_step)
        for slots, frame in zip(self._calendar.get_slots(steps).tolist(), frames, strict=True):
            self._profiles.update_slots(slots, frame)
        super().evict_steps(end_step)

    def delete_entities(self, entities: list[int]) -> None:
        """Clear the profiles of `entities`."""
        self._profiles.delete_stations(entities)

    def pack_profiles(self) -> PackedArray:
        """Return the profiles of the version's stations, for its metadata."""
        return self._profiles.pack_profiles(self._admission.index.names, self._metadata.stations)
