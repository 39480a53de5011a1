"""A window that also buffers the future covariates of its steps."""

from collections.abc import Iterator
from itertools import pairwise

import msgspec
import numpy as np

from cityahead.operators.events import Array, EventBatch
from cityahead.operators.interfaces import Options, RejectedRecord, WindowOutput
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.covariates import FutureCovariateStore, is_future_covariate
from cityahead.operators.timeseries.schema import read_channels
from cityahead.operators.timeseries.windows import MAX_VALUE, SeriesOutput, TimeSeriesWindows

MISSING_SENTINELS = (-999, -999.9, -999.99, -9999, -9999.9, -9999.99, -32767, -32768, -99999, -999999)
"""What data loggers write for a missing reading."""


def is_logger_sentinel(values: Array) -> Array:
    """Return which of `values` are in `MISSING_SENTINELS`."""
    is_sentinel = values <= max(MISSING_SENTINELS)
    is_sentinel[is_sentinel] = np.isin(values[is_sentinel].round(2), MISSING_SENTINELS)
    return is_sentinel


class CovariateWindows(TimeSeriesWindows):
    """Keeps the covariates that any version served by the job reads, so that a rollback loses nothing."""

    fixed_covariates: tuple[str, ...] = ()
    """Those that the job reads under every version."""

    def __init__(self, metadata: ModelMetadata, state: StateManager, options: Options) -> None:
        super().__init__(metadata, state, options)
        self._covariates = FutureCovariateStore(self.timeline, state, self._extend_covariates(metadata))
        self._window_start = 0

    def _extend_covariates(self, metadata: ModelMetadata) -> list[str]:
        """Add the covariates of `metadata` to the stored names, and return all of them."""
        stored = self._stream_store.values.get("covariates")
        names = msgspec.msgpack.decode(stored, type=list[str]) if stored else []
        if added := [name for name in metadata.facts.get("outlook", []) if name not in names]:
            self._stream_store.put("covariates", msgspec.msgpack.encode(names + added))
        return [*self.fixed_covariates, *names, *added]

    def use_model(self, metadata: ModelMetadata) -> None:
        """Also buffer the covariates that `metadata` reads."""
        super().use_model(metadata)
        self._covariates.set_channels(self._extend_covariates(metadata))

    def process_batch(self, events: EventBatch) -> Iterator[SeriesOutput]:
        """Buffer the future covariates among `events`, and apply the observations."""
        is_covariate = is_future_covariate(events)
        if not is_covariate.any():
            yield from self.apply_observations(events)
            return
        # Covariates are stored before the observations of their part of the batch. A part ends where an
        # earlier observation may close a step that would use the covariate, which must not see it.
        steps = np.maximum.accumulate(self.timeline.get_steps(np.where(is_covariate, 0, events["time"])))
        is_late = is_covariate & (events["issued"] <= self.timeline.get_start_times(steps - 1))
        observation_counts = (~is_covariate).cumsum()[is_late]
        boundaries = np.flatnonzero(is_late)[np.diff(observation_counts, prepend=0) > 0]
        for start, end in pairwise([0, *boundaries.tolist(), len(events)]):
            part = events.take(slice(start, end))
            if rejected := self._append_covariates(part.take(is_covariate[start:end])):
                yield WindowOutput(rejected=rejected)
            yield from self.apply_observations(part.take(~is_covariate[start:end]))

    def apply_observations(self, events: EventBatch) -> Iterator[SeriesOutput]:
        """Apply `events`, none of which has `issued`. Then delete the covariates before the window."""
        yield from super().process_batch(events)
        self._covariates.evict_steps(self._window_start)

    def _append_covariates(self, events: EventBatch) -> list[RejectedRecord]:
        values = read_channels(events, self._covariates.channels)
        values[(np.abs(values) > MAX_VALUE) | is_logger_sentinel(values)] = np.nan
        return self._covariates.append_events(events, events[self.entity_field].tolist(), values)

    def evict_steps(self, end_step: int) -> None:
        """Also release the covariates before `end_step`, which samples of this batch may still read."""
        super().evict_steps(end_step)
        self._window_start = end_step
