"""Imports the TIDES tables fare_transactions and station_activities."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec import structs

from cityahead.errors import CityaheadError
from cityahead.operators.durations import format_duration
from cityahead.operators.events import DAY_MS, HOUR_MS, MINUTE_MS, Array, Field
from cityahead.pipeline.importers.mapping import Mapping
from cityahead.pipeline.importers.tables import create_mapper, map_batches, merge_mappings
from cityahead.pipeline.recordings.collector import ParsedBatch
from cityahead.pipeline.recordings.fields import FieldParser
from cityahead.pipeline.recordings.files import add_path_to_errors, read_rows
from cityahead.pipeline.recordings.rows import Rows

_FARE_ACTIONS: dict[str, str | int] = {
    spelling: action
    for name, action in {
        "Enter": "enter",
        "Transfer entrance": "enter",
        "Exit": "exit",
        "Transfer exit": "exit",
    }.items()
    for spelling in (name, name.lower(), name.upper(), name.title())
}
FARE_TRANSACTIONS = Mapping(
    job="destination",
    columns={"time": "event_timestamp", "station": "stop_id", "action": "fare_action"},
    values={"action": _FARE_ACTIONS},
    keep={"fare_action": list(_FARE_ACTIONS)},
    missing=("NA", "NaN"),
)
STATION_ACTIVITIES = Mapping(
    job="flow",
    columns={"station": "stop_id", "time": "time_period_start"},
    missing=("NA", "NaN"),
    cumulative=False,
)
_PERIOD_FIELDS = Field("time_period_start", "time"), Field("time_period_end", "time", required=False)


def detect_tides_mapping(path: Path, user_mapping: Mapping, is_counting: bool) -> Mapping:
    """Return the mapping of the TIDES table whose columns `path` has, merged with `user_mapping`."""
    with add_path_to_errors(path):
        rows = next(read_rows(path, user_mapping, ["stop_id"]), None)
        if rows is None or not (rows.has_column("fare_action") or rows.has_column("time_period_start")):
            raise CityaheadError("this has no rows of TIDES fare_transactions or station_activities")
    if not rows.has_column("fare_action"):
        preset, optional = STATION_ACTIVITIES, {"entries": "total_entries", "exits": "total_exits"}
    else:
        preset, optional = (
            FARE_TRANSACTIONS,
            {"card": "token_id"} | ({"riders": "num_riders"} if is_counting else {}),
        )
    columns = {field: column for field, column in optional.items() if rows.has_column(column)}
    return merge_mappings(structs.replace(preset, columns=preset.columns | columns), user_mapping)


def _get_period_lengths(rows: Rows, parser: FieldParser) -> Array:
    """Return each row's period to the minute, or 0 if it has no end. A day may have 23 or 25 hours."""
    probe = Rows(rows.table, rows.row_numbers, separator=rows.separator)  # The mapper rejects invalid rows.
    start, end = (parser.parse_column(probe, field, probe.get_column(field.name)) for field in _PERIOD_FIELDS)
    lengths = np.where(probe.kept & (end > start), np.round((end - start) / MINUTE_MS) * MINUTE_MS, 0)
    return np.where(np.abs(lengths - DAY_MS) <= HOUR_MS, DAY_MS, lengths).astype(np.int64)


def read_station_activities(mapping: Mapping, path: Path) -> Iterator[ParsedBatch]:
    """Read the rows with the file's commonest period. Others, such as daily totals, overlap them."""
    mapper, parser, row_counts = create_mapper(mapping), FieldParser(mapping), Counter[int]()
    for rows in read_rows(path, mapping, mapper.required_columns):
        row_counts.update(filter(None, _get_period_lengths(rows, parser).tolist()))
    period_ms = max(sorted(row_counts), key=row_counts.__getitem__, default=0)

    def filter_periods(rows: Rows) -> Rows:
        lengths = _get_period_lengths(rows, parser)
        detail = f"the period is not {format_duration(period_ms)}, as in most rows"
        rows.reject((lengths > 0) & (lengths != period_ms), detail, "filtered")
        return rows

    return map_batches(mapper, map(filter_periods, read_rows(path, mapping, mapper.required_columns)))
