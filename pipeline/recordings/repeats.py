"""Combines the rows that share an entity and time, or else counts their conflicts."""

import numpy as np
import pyarrow as pa

from cityahead.operators.events import Array
from cityahead.operators.messages import format_rfc3339
from cityahead.pipeline.recordings.options import Repeats
from cityahead.pipeline.recordings.rows import ROW_NUMBER
from cityahead.pipeline.recordings.series import SeriesGroups, get_channel_names


def _get_last_indices(values: Array, starts: Array) -> Array:
    """Return the index of each group's last value, or of its first row if it has none."""
    indices = np.maximum.reduceat(np.where(np.isnan(values), 0, np.arange(len(values))), starts)
    return np.asarray(np.maximum(indices, starts))


def _combine_values(values: Array, starts: Array, repeats: Repeats | None) -> Array:
    if repeats not in ("sum", "mean"):
        return np.asarray(values[_get_last_indices(values, starts)])
    counts = np.add.reduceat(~np.isnan(values), starts, dtype=int)
    totals = np.where(counts, np.add.reduceat(np.nan_to_num(values), starts), np.nan)
    return totals if repeats == "sum" else totals / counts.clip(1)


class RepeatResolver:
    def __init__(self, entity: str, repeats: Repeats | None, should_merge: bool) -> None:
        """With `should_merge` or `repeats`, the rows of an entity and time become one event."""
        self._entity, self._repeats, self._should_merge = entity, repeats, should_merge or bool(repeats)
        self.conflict_count, self._example = 0, ""

    def resolve_table(self, table: pa.Table) -> pa.Table:
        """`table` is in time order, and has all the rows of its times."""
        groups = SeriesGroups(table)
        if len(groups.starts) == len(table):
            return table
        if not self._repeats:
            self._count_conflicts(table, groups)
        if not self._should_merge:
            return table
        time_order = np.argsort(groups.get_first_rows())
        merged = table.take(groups.get_first_rows()[time_order])
        for name in get_channel_names(table):
            values = _combine_values(groups.get_values(name), groups.starts, self._repeats)[time_order]
            merged = merged.set_column(merged.column_names.index(name), name, pa.array(values))
        return merged

    def _count_conflicts(self, table: pa.Table, groups: SeriesGroups) -> None:
        is_conflict, sizes = np.zeros(len(table), bool), np.diff(groups.starts, append=len(table))
        for name in get_channel_names(table):
            values = groups.get_values(name)
            last_indices = _get_last_indices(values, groups.starts).repeat(sizes)
            differs = np.abs(values - values[last_indices]) > 0
            is_conflict |= differs
            if differs.any() and not self._example:
                index = differs.argmax()
                first, last = table.take(groups.order[[index, last_indices[index]]]).to_pylist()
                self._example = (
                    f"{first[self._entity]} has {name}={first[name]:g} in row {first[ROW_NUMBER]} and "
                    f"{name}={last[name]:g} in row {last[ROW_NUMBER]}, "
                    f"both at {format_rfc3339([first['time']])[0]}"
                )
        self.conflict_count += int(is_conflict.sum())

    def describe_conflicts(self) -> str:
        """Return the text that follows `conflict_count` in a message."""
        return (
            f"rows repeat a {self._entity} and time with another value: {self._example}. "
            'Set repeats = "sum" for parts of a total, repeats = "mean" for several readings '
            'or repeats = "last" for corrections, in a mapping or with --repeats'
        )
