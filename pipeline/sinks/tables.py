"""The schemas of the tables. The store adds the column `job`."""

from typing import NamedTuple

import pyarrow as pa

from cityahead.pipeline.recordings.capture import COLUMNS

TIME = pa.timestamp("ms", "UTC")
TEXT, INTEGER, NUMBER = pa.string(), pa.int64(), pa.float64()


class TableSpec(NamedTuple):
    schema: pa.Schema
    time_column: str
    """Parquet files are partitioned by its day in UTC."""
    index_columns: tuple[str, ...]
    """Of the index in PostgreSQL, after `job`."""


_SERIES_KEY = {"entity": TEXT, "channel": TEXT, "issue_time": TIME, "target_time": TIME, "horizon": INTEGER}
_SERIES_INDEX = ("entity", "channel", "target_time")
_AGENT_KEY = {"scene": TEXT, "entity": TEXT}

TABLES = {
    "forecasts": TableSpec(
        pa.schema(
            _SERIES_KEY
            | {"forecast": NUMBER, "low": NUMBER, "high": NUMBER, "version": INTEGER, "model": TEXT}
        ),
        "issue_time",
        _SERIES_INDEX,
    ),
    "quantiles": TableSpec(
        pa.schema(_SERIES_KEY | {"level": NUMBER, "value": NUMBER}), "issue_time", _SERIES_INDEX
    ),
    "observations": TableSpec(
        pa.schema({"entity": TEXT, "channel": TEXT, "time": TIME, "value": NUMBER, "quality": TEXT}),
        "time",
        ("entity", "channel", "time"),
    ),
    "paths": TableSpec(
        pa.schema(
            _AGENT_KEY
            | {"issue_time": TIME, "target_time": TIME, "horizon": INTEGER, "mode": INTEGER}
            | {"probability": NUMBER, "x": NUMBER, "y": NUMBER, "version": INTEGER}
        ),
        "issue_time",
        ("scene", "issue_time"),
    ),
    "positions": TableSpec(
        pa.schema(_AGENT_KEY | {"time": TIME, "x": NUMBER, "y": NUMBER}), "time", ("scene", "time")
    ),
    "destinations": TableSpec(
        pa.schema(
            {"card": TEXT, "time": TIME, "origin": TEXT, "rank": INTEGER, "station": TEXT}
            | {"probability": NUMBER, "version": INTEGER, "published_time": TIME}
        ),
        "time",
        ("card",),
    ),
    "scores": TableSpec(
        pa.schema(
            {"start_time": TIME, "end_time": TIME, "version": INTEGER, "channel": TEXT, "horizon": INTEGER}
            | {"count": INTEGER, "metric": TEXT, "model": NUMBER, "baseline": NUMBER}
        ),
        "start_time",
        ("start_time",),
    ),
    "alerts": TableSpec(
        pa.schema(
            {"id": TEXT, "time": TIME}
            | dict.fromkeys(("state", "rule", "kind", "entity", "message", "channel", "scene", "other"), TEXT)
            | dict.fromkeys(("probability", "value", "limit", "time_to_conflict"), NUMBER)
        ),
        "time",
        ("time",),
    ),
    "inputs": TableSpec(COLUMNS, "timestamp", ()),
}
