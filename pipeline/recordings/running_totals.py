"""Recognizes running totals, such as turnstile registers, and converts them to counts per interval."""

import numpy as np
import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array
from cityahead.pipeline.recordings.findings import Findings
from cityahead.pipeline.recordings.rows import ROW_NUMBER
from cityahead.pipeline.recordings.series import SeriesGroups, get_channel_names, get_key_names

DEVICE = "\0device"
"""The extra column of an event table that tells an entity's counters apart."""
MAX_FALL_FRACTION, MIN_CHANGES_PER_SERIES = 0.05, 24
MAX_SMALL_RISE, MIN_SMALL_RISE_COUNT = 0.01, 4


def _is_running_total(values: Array, series: Array, is_count: bool) -> bool:
    """A long series hardly ever falls. A short count also rises by amounts that are tiny for its level."""
    is_present = ~np.isnan(values)
    values, series = values[is_present], series[is_present]
    is_change = (np.diff(series) == 0) & (np.diff(values) != 0)
    changes, levels = np.diff(values)[is_change], values[1:][is_change]
    fall_count = (changes < 0).sum()
    is_long = len(changes) >= MIN_CHANGES_PER_SERIES * max(1, len(np.unique(series[1:][is_change])))
    if is_long and fall_count <= MAX_FALL_FRACTION * len(changes):
        return True
    small_rise_count = ((changes > 0) & (changes < MAX_SMALL_RISE * levels)).sum()
    return bool(is_count and small_rise_count >= max(MIN_SMALL_RISE_COUNT, 4 * fall_count, len(changes) / 2))


def require_no_running_totals(table: pa.Table, is_count: bool) -> None:
    """`table` is in time order. One rising channel among a sensor's readings is no evidence."""
    groups, channels = SeriesGroups(table), get_channel_names(table)
    # The highest of an entity's registers is a running total too.
    totals = [
        name
        for name in channels
        if _is_running_total(
            np.fmax.reduceat(groups.get_values(name), groups.starts),
            groups.is_series_start.cumsum(),
            is_count,
        )
    ]
    if totals and (is_count or totals == channels):
        raise CityaheadError(
            f"`{totals[0]}` almost never falls, so it may be a running total. In the mapping of "
            "`cityahead import table`, add [cumulative] to take its differences, "
            "or cumulative = false to keep it"
        )


def compute_differences(table: pa.Table, findings: Findings) -> pa.Table:
    """Return the increase over each interval at its start, summed over an entity's devices, in time order.

    `table` is in time order. An interval in which any device's register falls has no value.
    """
    groups, channels = SeriesGroups(table), get_channel_names(table)
    table, series = table.take(groups.get_first_rows()), groups.is_series_start.cumsum()
    for name in channels:
        values = table[name].to_numpy()
        rows = np.flatnonzero(~np.isnan(values))
        is_interval = np.diff(series[rows]) == 0
        differences = np.full(len(table), np.nan)
        differences[rows[:-1][is_interval]] = np.diff(values[rows])[is_interval]
        findings.counts[f"intervals have no `{name}`, because a register fell"] += int(
            (differences < 0).sum()
        )
        table = table.set_column(table.column_names.index(name), name, pa.array(differences))
    table = table.drop_columns([DEVICE] * (DEVICE in table.column_names)).sort_by("time")
    groups, columns = SeriesGroups(table), {}
    for name in channels:
        values = groups.get_values(name)
        totals = np.add.reduceat(np.nan_to_num(values), groups.starts)
        columns[name] = np.where(np.fmin.reduceat(values, groups.starts) >= 0, totals.round(9), np.nan)
    keys = table.select([*get_key_names(table), ROW_NUMBER]).take(groups.get_first_rows())
    counts = pa.table(dict(zip(keys.column_names, keys.columns, strict=True)) | columns)
    counts = counts.filter(~np.isnan(list(columns.values())).all(axis=0))
    if not len(counts):
        raise CityaheadError("[cumulative] needs two readings of a device, and no device has them")
    return counts.sort_by("time")
