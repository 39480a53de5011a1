"""Assigns local times in an hour that a clock change repeats to its first or second pass, by file order."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from cityahead.operators.events import DAY_MS, Array
from cityahead.operators.local_steps import WallClock
from cityahead.pipeline.recordings.findings import Findings
from cityahead.pipeline.recordings.options import ParseOptions
from cityahead.pipeline.recordings.rows import ROW_NUMBER, Rows
from cityahead.pipeline.recordings.series import get_key_names

MIN_ORDERED_FRACTION = 0.65
UNRESOLVED = "times in an hour that a clock change repeats were read as its first occurrence"


def _find_second_pass(times: Array, hour_ms: float, is_series: bool) -> Array:
    """Return which of `times`, read as the first pass, follow the point at which the clock went back.

    Only a series has one value at a time, so only there an equal time is evidence.
    """
    steps = np.diff(times)
    has_equal_times = is_series and len(np.unique(times)) < len(times)
    restarts = np.flatnonzero(steps < (0 if has_equal_times else -hour_ms / 2))
    if len(restarts) == 1:
        return np.asarray(np.arange(len(times)) > restarts[0])
    is_repeat = np.append(False, steps == 0)
    is_paired = has_equal_times and not len(restarts) and not (is_repeat[1:] & is_repeat[:-1]).any()
    return np.asarray(is_repeat & is_paired)


class RepeatedHourResolver:
    """Buffers the events of the rows that have such a time until the end of their file."""

    def __init__(self, options: ParseOptions, is_series: bool) -> None:
        """`is_series` is True for flow and sensor, whose rows are ordered for each entity by itself."""
        self._clock, self._is_series = WallClock(options.timezone or "UTC"), is_series
        self._has_repeats = options.repeats is not None
        self._tables: list[pa.Table] = []
        self._keys: list[tuple[object, ...]] = []
        self._previous_times: dict[tuple[object, ...], int] = {}
        self._step_counts = {1: 0, -1: 0}
        """How often time rose and fell from one event of a sequence to the next."""

    def buffer_events(self, rows: Rows, table: pa.Table) -> pa.Table:
        """Return the events of `table` that are not buffered."""
        if not rows.has_repeated_hour.any():
            return table
        row_indices = rows.row_numbers.searchsorted(table[ROW_NUMBER].to_numpy())
        keys = self._get_keys(rows, table, row_indices)
        is_buffered = np.isin(table[ROW_NUMBER], rows.row_numbers[rows.has_repeated_hour])
        self._tables.append(table.filter(is_buffered))
        self._keys += [keys[index] for index in np.flatnonzero(is_buffered)]
        previous_times = self._previous_times
        for key, time in zip(keys, table["time"].to_pylist(), strict=True):
            if previous_times.setdefault(key, time) != time:
                self._step_counts[1 if time > previous_times[key] else -1] += 1
            previous_times[key] = time
        return table.filter(~is_buffered)

    def _get_keys(self, rows: Rows, table: pa.Table, row_indices: Array) -> list[tuple[object, ...]]:
        """Return what identifies the sequence of each event, such as a station and a fare class."""
        if not self._is_series:  # The starts of trips are in order, and their ends are not.
            return [(is_start,) for is_start in (np.diff(row_indices, prepend=-1) != 0).tolist()]
        labels = [*rows.label_names, *(rows.get_unread_names() if self._has_repeats else ())]
        columns = [table[name] for name in get_key_names(table) if name not in ("time", "issued")]
        columns += [rows.peek_column(name).take(row_indices) for name in labels]
        return list(zip(*(map(str, column.to_pylist()) for column in columns), strict=True))

    def resolve_events(self, findings: Findings) -> pa.Table | None:
        """Return the buffered events with their final times."""
        if not self._tables:
            return None
        table = pa.concat_tables(self._tables, promote_options="default")
        times = table["time"].to_numpy()
        wall_times = self._clock.to_wall_time(times)
        shifts_ms = self._clock.to_utc(wall_times)[1] - times
        sequences = defaultdict(list)
        for index in np.flatnonzero(shifts_ms).tolist():
            if self._keys[index] != (False,):
                sequences[self._keys[index], wall_times[index] // DAY_MS].append(index)
        direction = max(self._step_counts, key=self._step_counts.__getitem__)
        is_ordered = self._step_counts[direction] >= MIN_ORDERED_FRACTION * sum(self._step_counts.values())
        is_second = np.zeros(len(table), bool)
        for indices in (indices[::direction] for indices in sequences.values()):
            if is_ordered or not self._is_series:
                is_second[indices] = _find_second_pass(times[indices], shifts_ms[indices[0]], self._is_series)
            findings.counts[UNRESOLVED] += 0 if is_second[indices].any() else len(indices)
        if not self._is_series:  # A trip that starts in the second pass ends in it, or later.
            is_second = np.isin(table[ROW_NUMBER], table[ROW_NUMBER].filter(is_second))
        return table.set_column(
            table.column_names.index("time"), "time", pa.array(times + shifts_ms * is_second)
        )
