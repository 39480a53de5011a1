"""Counts swipes into station flows."""

from collections.abc import Iterator
from itertools import pairwise
from math import gcd

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cityahead.operators.events import DAY_MS, MINUTE_MS, Array
from cityahead.operators.local_steps import LocalSteps
from cityahead.operators.outages import OutageDetector

MAX_ZERO_FILL_MS = DAY_MS
"""A longer gap in the swipes of all stations is always missing data."""
MAX_SLOT_MS = 15 * MINUTE_MS
MAX_TABLE_ROWS = 1 << 18


class CounterState(msgspec.Struct):
    stations: list[str] = []
    previous_step: int | None = None
    outages: OutageDetector = msgspec.field(default_factory=OutageDetector)


class SwipeCounter:
    """A station has a row in each step from its first swipe on. A step in a feed outage has no rows."""

    def __init__(self, step_ms: int, timezone: str | None, state: CounterState | None = None) -> None:
        self.steps, self.state = LocalSteps(step_ms, timezone or "UTC"), state or CounterState()
        self.slot_ms = step_ms if step_ms <= MAX_SLOT_MS else gcd(step_ms, MAX_SLOT_MS)
        """The resolution at which outages are detected."""
        self.repeat_count = self.missing_step_count = 0

    def count_steps(self, swipes: pa.Table) -> Iterator[pa.Table]:
        """Yield `station`, `time`, `entries` and `exits`. `state` is final once the iterator is exhausted.

        `swipes` are whole steps, in time order, and later than those of earlier calls. They have `time`,
        `station` and `action`, and optionally `card`, which identifies repeats, and the weight `riders`.
        """
        swipes = self._drop_repeats(swipes)
        times = swipes["time"].to_numpy()
        steps, riders = self.steps.get_indices(times), np.ones(len(swipes))
        if "riders" in swipes.column_names:
            riders = np.nan_to_num(swipes["riders"].to_numpy(), nan=1)
        stations, station_indices, first_steps = self._register_stations(swipes["station"], steps)
        grid = self._select_steps(np.unique(steps), times, riders)
        is_counted = np.isin(steps, grid)
        is_exit = pc.equal(swipes["action"], "exit").to_numpy()
        bins = ((grid.searchsorted(steps) * len(stations) + station_indices) * 2 + is_exit)[is_counted]
        steps, riders, stride = steps[is_counted], riders[is_counted], MAX_TABLE_ROWS // len(stations) + 1
        for start in range(0, len(grid), stride):
            grid_slice = grid[start : start + stride]
            rows = slice(*steps.searchsorted([grid_slice[0], grid_slice[-1] + 1]))
            counts = np.bincount(
                bins[rows] - start * len(stations) * 2, riders[rows], len(grid_slice) * len(stations) * 2
            )
            step_index, station_index = np.nonzero(grid_slice[:, None] >= first_steps)
            entries, exits = counts.reshape(len(grid_slice), -1, 2)[step_index, station_index].T
            yield pa.table(
                {
                    "station": stations.take(station_index),
                    "time": self.steps.get_start_times(grid_slice)[step_index],
                    "entries": entries.astype(np.int64),
                    "exits": exits.astype(np.int64),
                }
            )

    def _drop_repeats(self, swipes: pa.Table) -> pa.Table:
        """Keep the first swipe of each card, time, station and action, and all that have no card."""
        if "card" not in swipes.column_names:
            return swipes
        numbered = swipes.append_column("index", pa.array(np.arange(len(swipes))))
        groups = numbered.group_by(["card", "time", "station", "action"], use_threads=False)
        is_kept = np.array(pc.equal(swipes["card"], "").fill_null(True))
        is_kept[groups.aggregate([("index", "min")])["index_min"].to_numpy()] = True
        self.repeat_count += int((~is_kept).sum())
        return swipes.filter(is_kept)

    def _register_stations(self, column: pa.ChunkedArray, steps: Array) -> tuple[pa.Array, Array, Array]:
        """Return all stations, each swipe's index in them, and the step from which each station has rows."""
        known_count = len(self.state.stations)
        stations = pa.concat_arrays([pa.array(self.state.stations, pa.string()), column.unique()]).unique()
        self.state.stations += stations[known_count:].to_pylist()
        indices = pc.index_in(column, stations).to_numpy()
        present, first_rows = np.unique(indices, return_index=True)
        first_steps = np.append(np.full(known_count, -np.inf), steps[first_rows[present >= known_count]])
        return stations, indices, first_steps

    def _select_steps(self, observed_steps: Array, times: Array, riders: Array) -> Array:
        """Return `observed_steps` and the empty steps before each, without those in an outage."""
        selected, totals = [], np.append(0, riders.clip(1).cumsum()).astype(np.int64)
        for step in observed_steps.tolist():
            previous_step, self.state.previous_step = self.state.previous_step, step
            first_step = step if previous_step is None else previous_step + 1
            if (step - first_step + 1) * self.steps.step_ms > MAX_ZERO_FILL_MS:
                self.missing_step_count += step - first_step
                first_step = step
            edges = self.steps.get_start_times(np.arange(first_step, step + 2))
            slot_edges = np.append(np.arange(edges[0], edges[-1], self.slot_ms), edges[-1])
            counts = np.diff(totals[times.searchsorted(slot_edges)]).tolist()
            slots = list(zip(self.steps.clock.to_wall_time(slot_edges[:-1]).tolist(), counts, strict=True))
            bounds = slot_edges.searchsorted(edges).tolist()
            # A clock change can skip a whole step.
            steps = {first_step + i: slots[a:b] for i, (a, b) in enumerate(pairwise(bounds)) if a < b}
            outages = self.state.outages.find_outages(list(steps.values()))
            selected += [index for index, is_outage in zip(steps, outages, strict=True) if not is_outage]
            self.missing_step_count += sum(outages)
        return np.array(selected, np.int64)
