"""Makes several events of one row, for tables with a column per entity or per time of day."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.operators.events import DAY_MS, MAX_ID_LENGTH, Array
from cityahead.operators.local_steps import WallClock
from cityahead.pipeline.importers.mapping import Wide
from cityahead.pipeline.recordings.fields import build_event_table
from cityahead.pipeline.recordings.headers import LEVEL_SEPARATOR
from cityahead.pipeline.recordings.periods import find_periods
from cityahead.pipeline.recordings.rows import Rows

Columns = dict[str, Any]
"""Values by field, with one for each row."""


def split_wide_names(wide: Wide, names: list[str]) -> dict[str, tuple[str, str]]:
    """Return the entity and channel of each of the columns `names` that is not ignored."""
    if wide.channel:
        return {name: (name, wide.channel) for name in names}
    parts = {name: name.split(LEVEL_SEPARATOR) for name in names}
    channel_index = wide.header_rows.index("channel")
    return {
        name: (cells[1 - channel_index], cells[channel_index])
        for name, cells in parts.items()
        if len(cells) == 2 and not set(cells) & set(wide.ignore)
    }


def unpivot_entities(
    rows: Rows, event: Columns, entity_field: str, cells: list[tuple[str, str, Array]]
) -> pa.Table:
    """Return an event per row and entity that has a value. `cells` are (entity, channel, values)."""
    channels = {channel: np.full(len(rows), np.nan) for _, channel, _ in cells}
    if reserved := [channel for channel in channels if channel in (*event, entity_field)]:
        raise CityaheadError(f"a channel cannot be named `{reserved[0]}`, which is a field of the job")
    values_by_entity: defaultdict[str, list[Columns]] = defaultdict(lambda: [{}])
    for entity, channel, values in cells:
        rows.reject(
            ~np.isnan(values) & (len(entity) > MAX_ID_LENGTH), "a column's name is too long for an id"
        )
        if channel in values_by_entity[entity][-1]:  # Two columns have been given one alias.
            values_by_entity[entity].append({})
        values_by_entity[entity][-1][channel] = values
    events = [
        {entity_field: pa.repeat(entity, len(rows))} | event | channels | columns
        for entity, groups in values_by_entity.items()
        for columns in groups
    ]
    return _build_table(rows, events or [event], list(channels))


def unpivot_periods(
    rows: Rows,
    event: Columns,
    columns: dict[str, Columns],
    clock: WallClock,
    shift_ms: int,
) -> pa.Table:
    """Return an event per row and time of day that has a value.

    `event` has each row's day as `time`. `columns` has the channels in each column that is a time of day.
    """
    if not (periods := find_periods(list(columns))):
        raise CityaheadError("[periods] needs columns that are named like 07:00, 7 AM, H07 or 07:00-07:15")
    # The nearest midnight is the row's day even if its date was stored as midnight in UTC.
    midnights = (clock.to_wall_time(event["time"]) + DAY_MS // 2 - 1) // DAY_MS * DAY_MS
    events, channels = [], {}
    for name, offset_ms in periods.items():
        times, times_after_change = clock.to_utc(midnights + offset_ms + shift_ms)
        channels, is_skipped = columns[name], times > times_after_change
        for channel, values in channels.items():
            lost_count = int((is_skipped & rows.kept & ~np.isnan(values)).sum())
            rows.findings.counts["values are in an hour that a clock change skips, and were left out"] += (
                lost_count
            )
            channels[channel] = np.where(is_skipped, np.nan, values)
        events.append(event | {"time": times} | channels)
    return _build_table(rows, events, list(channels))


def _build_table(rows: Rows, events: list[Columns], channels: list[str]) -> pa.Table:
    has_value = np.zeros((len(events), len(rows)), bool)
    for index, event in enumerate(events):
        for channel in channels:
            has_value[index] |= ~np.isnan(event[channel])
    rows.reject(np.asarray(~has_value.any(0)), "the row has no values", "filtered")
    return build_event_table(rows, events, has_value)
