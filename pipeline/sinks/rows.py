"""Converts Kafka records to the rows of the tables."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from cityahead.operators.alerts.messages import Alert
from cityahead.operators.destination.messages import DestinationPrediction
from cityahead.operators.events import SECOND_MS, Array
from cityahead.operators.messages import Score
from cityahead.operators.motion.messages import MotionPrediction
from cityahead.operators.timeseries.messages import Forecast
from cityahead.pipeline.sinks.tables import NUMBER, TABLES, TEXT, TIME

Tables = dict[str, pa.Table]
Converter = Callable[[Sequence[Any]], Tables]
"""Takes consumer records, and raises one of `CONVERSION_ERRORS` if any is not a message of its type."""
CONVERSION_ERRORS = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


def _decode_records(records: Sequence[Any], message_type: type) -> list[Any]:
    return list(map(msgspec.json.Decoder(message_type).decode, [record.value for record in records]))


def _build_column(values: Sequence[Any], arrow_type: pa.DataType) -> pa.Array:
    if arrow_type == TIME and isinstance(values[0] if values else "", str):
        return pa.array(values, TEXT).cast(TIME)
    return pa.array(values, arrow_type)


def _build_table(name: str, rows: Sequence[Sequence[Any]]) -> pa.Table:
    """Each of `rows` has the table's columns in order."""
    schema = TABLES[name].schema
    columns = zip(*rows, strict=True) if rows else [()] * len(schema)
    return pa.table([_build_column(*pair) for pair in zip(columns, schema.types, strict=True)], schema)


def _build_step_table(name: str, rows: list[dict[str, Any]], step_columns: Sequence[str]) -> pa.Table:
    """Return a row per step of each of `rows`, which has `step` in seconds and lists as `step_columns`."""
    schema, columns = TABLES[name].schema, {}
    lengths = np.array([len(row[step_columns[0]]) for row in rows], np.int64)
    row_indices: Array = np.repeat(np.arange(len(rows)), lengths)
    for field in schema:
        if field.name in step_columns:
            columns[field.name] = pa.array([row[field.name] for row in rows], pa.list_(NUMBER)).flatten()
        elif field.name not in ("horizon", "target_time"):
            columns[field.name] = _build_column([row[field.name] for row in rows], field.type).take(
                row_indices
            )
    horizons = np.arange(len(row_indices)) - np.repeat(lengths.cumsum() - lengths, lengths) + 1
    steps_ms = np.array([round(row["step"] * SECOND_MS) for row in rows], np.int64)[row_indices]
    target_times = columns["issue_time"].to_numpy().view(np.int64) + horizons * steps_ms
    return pa.table(columns | {"horizon": horizons, "target_time": pa.array(target_times, TIME)}, schema)


def convert_forecasts(records: Sequence[Any]) -> Tables:
    forecasts, quantiles, observations = [], [], []
    for message in _decode_records(records, Forecast):
        header = {"entity": message.entity, "issue_time": message.time, "step": message.step}
        header |= {"version": message.version, "model": message.model}
        for channel, values in message.forecast.items():
            interval = {"low": message.low[channel], "high": message.high[channel]}
            forecasts.append({**header, "channel": channel, "forecast": values, **interval})
        for channel, levels in (message.quantiles or {}).items():
            for level, values in levels.items():
                quantiles.append({**header, "channel": channel, "level": float(level), "value": values})
        for channel, value in message.observed.items():
            if value is not None:
                observations.append((message.entity, channel, message.time, value, ",".join(message.quality)))
    return {
        "forecasts": _build_step_table("forecasts", forecasts, ("forecast", "low", "high")),
        "quantiles": _build_step_table("quantiles", quantiles, ("value",)),
        "observations": _build_table("observations", observations),
    }


def convert_paths(records: Sequence[Any]) -> Tables:
    messages = _decode_records(records, MotionPrediction)
    paths = [
        {"scene": m.scene, "entity": m.entity, "issue_time": m.time, "step": m.step, "version": m.version}
        | {"mode": number, "probability": mode.p, "x": mode.x, "y": mode.y}
        for m in messages
        for number, mode in enumerate(m.modes, start=1)
    ]
    return {
        "paths": _build_step_table("paths", paths, ("x", "y")),
        "positions": _build_table("positions", [(m.scene, m.entity, m.time, m.x, m.y) for m in messages]),
    }


def convert_destinations(records: Sequence[Any]) -> Tables:
    rows = [
        (m.entity, m.time, m.origin, rank, destination.station, destination.p, m.version, record.timestamp)
        for record, m in zip(records, _decode_records(records, DestinationPrediction), strict=True)
        for rank, destination in enumerate(m.destinations, start=1)
    ]
    return {"destinations": _build_table("destinations", rows)}


def convert_scores(records: Sequence[Any]) -> Tables:
    rows = [
        (m.start, m.end, m.version, m.channel, m.horizon, m.count, metric, value, m.baseline.get(metric))
        for m in _decode_records(records, Score)
        for metric, value in m.model.items()
    ]
    return {"scores": _build_table("scores", rows)}


def convert_alerts(records: Sequence[Any]) -> Tables:
    get_row = attrgetter(*TABLES["alerts"].schema.names)
    return {"alerts": _build_table("alerts", list(map(get_row, _decode_records(records, Alert))))}


def convert_inputs(records: Sequence[Any]) -> Tables:
    return {"inputs": _build_table("inputs", list(map(attrgetter(*TABLES["inputs"].schema.names), records)))}


PREDICTION_CONVERTERS: dict[type, Converter] = {
    Forecast: convert_forecasts,
    MotionPrediction: convert_paths,
    DestinationPrediction: convert_destinations,
}
