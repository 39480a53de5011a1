"""Future covariates, such as weather forecasts. A sample uses only those that were issued by its time."""

import numpy as np

from cityahead.operators.events import ABSENT_TIME, DAY_MS, Array, EventBatch
from cityahead.operators.interfaces import RejectedRecord
from cityahead.operators.messages import Cause
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.observations import ENTITY, TIME, VALUES, ObservationBuffer, hash_names
from cityahead.operators.timeseries.settings import Timeline

MAX_LEAD_DAYS = 31
MAX_BUFFERED_ROWS = 1_000_000


def is_future_covariate(events: EventBatch) -> Array:
    """Return [events]: whether each has `issued`."""
    return np.broadcast_to(events.columns.get("issued", ABSENT_TIME) != ABSENT_TIME, len(events))


def fill_with_mean(values: Array, is_shared: Array | bool = True) -> Array:
    """Replace NaN in `values` [steps, offsets, names, channels] by the mean of the names that `is_shared`."""
    is_valid = ~np.isnan(values)
    is_counted = is_valid & is_shared
    with np.errstate(invalid="ignore"):
        mean = values.sum(2, where=is_counted, keepdims=True) / is_counted.sum(2, np.float32, keepdims=True)
    return np.where(is_valid, values, mean)


class FutureCovariateStore:
    """Rows are buffered under the step that they apply to, with `issued` as their time."""

    def __init__(self, timeline: Timeline, state: StateManager, channels: list[str]) -> None:
        self._timeline, self.channels = timeline, channels
        self._buffer = ObservationBuffer(state, "outlooks", channels)
        self.row_count = self._count_rows(list(self._buffer.steps))

    def _count_rows(self, steps: list[int]) -> int:
        return sum(len(rows) for step in steps for rows in self._buffer.steps[step])

    def set_channels(self, channels: list[str]) -> None:
        """Give all rows the value columns `channels`."""
        self.channels = channels
        self._buffer.set_channels(channels)

    def append_events(self, events: EventBatch, names: list[str], values: Array) -> list[RejectedRecord]:
        """Buffer `events` with their `names` and their `values` [events, channels]. Return the rejected."""
        is_unused = np.isnan(values).all(1)
        is_too_far = events["time"] - events["issued"] > MAX_LEAD_DAYS * DAY_MS
        is_accepted = ~is_unused & ~is_too_far
        is_over_limit = is_accepted & (self.row_count + is_accepted.cumsum() > MAX_BUFFERED_ROWS)
        is_accepted &= ~is_over_limit
        rows = np.hstack([np.zeros((len(events), VALUES)), values])
        rows[:, ENTITY], rows[:, TIME] = hash_names(names), events["issued"]
        self._buffer.append_rows(self._timeline.get_steps(events["time"][is_accepted]), rows[is_accepted])
        self.row_count += int(is_accepted.sum())
        readable = ", ".join(f"`{name}`" for name in self.channels) or "nothing"
        rejections: list[tuple[Array, Cause, str]] = [
            (
                np.asarray(is_unused),
                "invalid",
                f"of an event with `issued`, the model reads {readable}: train a version on such events",
            ),
            (is_too_far & ~is_unused, "time_jump", f"`time` is over {MAX_LEAD_DAYS} days after `issued`"),
            (is_over_limit, "limit", f"{MAX_BUFFERED_ROWS} forecasts are already buffered"),
        ]
        return [
            RejectedRecord(record, cause, detail)
            for is_rejected, cause, detail in rejections
            for record in events.record[is_rejected].tolist()
        ]

    def evict_steps(self, end_step: int) -> None:
        """Delete the rows that apply before `end_step`."""
        steps = self._buffer.get_steps_before(end_step)
        self.row_count -= self._count_rows(steps)
        self._buffer.delete_steps(steps)

    def read_values(self, steps: Array, offsets: range, names: list[str]) -> tuple[Array, Array]:
        """Return the newest values at `offsets` from each of the increasing `steps` that were issued by it.

        They are [steps, offsets, `names` and then the other names with a value, channels]. Also return the
        hash of each name on that axis.
        """
        first_step, end_step = steps[0] + offsets.start, steps[-1] + offsets.stop
        buffered_steps = [step for step in self._buffer.steps if first_step <= step < end_step]
        rows, step_indices = self._buffer.gather_rows(buffered_steps)
        name_hashes = hash_names(names)
        hashes = np.append(name_hashes, np.setdiff1d(rows[:, ENTITY], name_hashes))
        hash_order = np.argsort(hashes)
        columns = hash_order[hashes.searchsorted(rows[:, ENTITY], sorter=hash_order)]
        row_steps = np.array(buffered_steps, np.int64)[step_indices]
        order = np.lexsort((rows[:, TIME], row_steps, columns))
        rows, row_steps, columns = rows[order], row_steps[order], columns[order]
        # A row applies to a range of samples, which ends where its next issue applies.
        starts = np.maximum(
            steps.searchsorted(row_steps - offsets.stop, "right"),
            self._timeline.get_start_times(steps).searchsorted(rows[:, TIME]),
        )
        ends = steps.searchsorted(row_steps - offsets.start, "right")
        values = np.full((len(steps), len(offsets), len(hashes), len(self.channels)), np.nan, np.float32)
        for channel, channel_values in enumerate(rows[:, VALUES:].T):
            valid = np.flatnonzero(~np.isnan(channel_values))
            first, end = starts[valid], ends[valid]
            reissued = np.flatnonzero((np.diff(row_steps[valid]) == 0) & (np.diff(columns[valid]) == 0))
            end[reissued] = np.minimum(end[reissued], first[reissued + 1])
            counts = np.maximum(end - first, 0)
            used = valid.repeat(counts)
            samples = np.arange(len(used)) + (first + counts - counts.cumsum()).repeat(counts)
            positions = row_steps[used] - steps[samples] - offsets.start
            values[samples, positions, columns[used], channel] = channel_values[used]
        return values, hashes
