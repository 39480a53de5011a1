"""Reads a file or a table into observations, with the readers of `cityahead import table`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from cityahead.errors import CityaheadError
from cityahead.forecasting.diagnostics import emit_warning
from cityahead.operators.counting import SwipeCounter
from cityahead.operators.events import ABSENT_TIME, Array
from cityahead.operators.swipe_windows import FLOW_SCHEMA
from cityahead.operators.timeseries.steps import RowTimes
from cityahead.pipeline.importers import counting
from cityahead.pipeline.importers.mapping import Mapping
from cityahead.pipeline.importers.tables import build_series_rules, create_mapper, map_batches, read_table
from cityahead.pipeline.recordings.collector import EventCollector, ParsedBatch
from cityahead.pipeline.recordings.files import add_path_to_errors, is_own_recording, read_rows
from cityahead.pipeline.recordings.repeats import RepeatResolver
from cityahead.pipeline.recordings.rows import Rows
from cityahead.pipeline.recordings.series import get_channel_names

ENTITY_FIELDS = {"flow": "station", "sensor": "sensor"}
MAX_MAGNITUDE = 1e12
MAX_REPORTED_CAUSES = 10


@dataclass(frozen=True)
class Observations(RowTimes):
    """One valid row per entity and time, sorted by both. Arrays have the shape [row]."""

    channels: dict[str, Array]
    """NaN is missing."""


def read_observations(source: Any, mapping: Mapping) -> Observations:
    """Read `source`, a path or anything that `pyarrow.table` accepts, under `mapping`."""
    if isinstance(source, str | Path):
        path = Path(source)
        with add_path_to_errors(path):
            time_source = mapping.columns.get("time", "time")
            time_columns = [time_source] if isinstance(time_source, str) else time_source
            mapping = _select_job(mapping, read_rows(path, mapping, time_columns))
            return _collect_observations(read_table(mapping, False, path), mapping, is_own_recording(path))
    rows = _convert_to_rows(source)
    mapping = _select_job(mapping, iter([rows]))
    return _collect_observations(map_batches(create_mapper(mapping), [rows]), mapping)


def count_observations(source: Any, mapping: Mapping, step: str) -> Observations:
    """As `read_observations`, for swipes that are counted per `step` as `import --count` does."""
    counter = SwipeCounter(counting.parse_step(step), mapping.timezone)
    mapping = structs.replace(mapping, job=mapping.job or "destination")
    if isinstance(source, str | Path):
        with add_path_to_errors(Path(source)):
            swipes = _collect_valid_rows(read_table(mapping, True, Path(source)), mapping, False)
    else:
        batches = map_batches(create_mapper(mapping, True), [_convert_to_rows(source)])
        swipes = _collect_valid_rows(batches, mapping, False)
    flows = list(counter.count_steps(swipes))
    for line in counting.describe_counting(counter):
        emit_warning(line)
    return _build_observations(pa.concat_tables(flows).cast(FLOW_SCHEMA), "flow")


def _convert_to_rows(source: Any) -> Rows:
    try:
        table = pa.table(source)
    except (TypeError, ValueError) as error:
        raise CityaheadError(f"table must be an Arrow, pandas or Polars table, or a path: {error}") from None
    for index, field in enumerate(table.schema):  # Arrow cannot decode the dictionaries that Polars exports.
        if pa.types.is_dictionary(field.type) and pa.types.is_string_view(field.type.value_type):
            column = table[index].cast(pa.dictionary(field.type.index_type, pa.string()))
            table = table.set_column(index, field.name, column)
    return Rows(table, np.arange(1, len(table) + 1))


def _select_job(mapping: Mapping, batches: Iterator[Rows]) -> Mapping:
    """Return `mapping` with its job set, by default from the entity column of the first of `batches`."""
    if mapping.job in ENTITY_FIELDS:
        return mapping
    if mapping.job:
        raise CityaheadError(f"the mapping's job must be flow or sensor for a forecast; got {mapping.job!r}")
    for job, field in ENTITY_FIELDS.items():
        if field in mapping.columns or field in mapping.constants:
            return structs.replace(mapping, job=job)
    if (rows := next(batches, None)) is None:
        raise CityaheadError("the input has no rows")
    for job, field in ENTITY_FIELDS.items():
        if rows.has_column(field):
            return structs.replace(mapping, job=job)
    raise CityaheadError(
        f"there is no column `station` or `sensor` among {', '.join(rows.table.column_names[:30])}: "
        "rename one, or name it in a mapping"
    )


def _collect_valid_rows(batches: Iterable[ParsedBatch], mapping: Mapping, is_checked: bool) -> pa.Table:
    """Return one row per entity, time and source. `is_checked` is True for a file that cityahead wrote."""
    rules = build_series_rules(mapping)
    if rules and is_checked:
        rules = rules.relax_for_own_recording()
    with EventCollector(mapping, rules and rules._replace(should_merge=True)) as collector:
        collector.add_file("the input", batches)
        table, report = pa.concat_tables(collector.read_tables()), collector.report
    for detail, count in report.get_invalid_counts().most_common(MAX_REPORTED_CAUSES):
        emit_warning(
            f"skipped invalid rows: {detail} ({count:,} in all, first in row {report.first_rows[detail]})"
        )
    for line in report.findings.format_lines():
        emit_warning(line)
    return table


def _collect_observations(
    batches: Iterable[ParsedBatch], mapping: Mapping, is_checked: bool = False
) -> Observations:
    return _build_observations(_collect_valid_rows(batches, mapping, is_checked), str(mapping.job))


def _build_observations(table: pa.Table, job: str) -> Observations:
    is_count, entity_field = job == "flow", ENTITY_FIELDS[job]
    if "issued" in table.column_names:  # A row with `issued` is a forecast, such as of the weather.
        table = table.filter(pc.equal(table["issued"].fill_null(ABSENT_TIME), ABSENT_TIME))
    if "source" in table.column_names and len(table):
        resolver = RepeatResolver(entity_field, "sum" if is_count else "mean", should_merge=True)
        table = resolver.resolve_table(table.drop_columns("source"))
    channels = {
        name: _mask_implausible_values(table[name].to_numpy(), name, is_count)
        for name in get_channel_names(table)
    }
    channels = {name: values for name, values in channels.items() if not np.isnan(values).all()}
    if not channels:
        raise CityaheadError(f"no column other than `{entity_field}` and `time` holds numbers to forecast")
    entities = table[entity_field].unique().sort()
    entity_indices, time_ms = pc.index_in(table[entity_field], entities).to_numpy(), table["time"].to_numpy()
    # Rows without a value, such as the future rows of a template, must not move the origin.
    rows = np.flatnonzero(np.any([~np.isnan(values) for values in channels.values()], axis=0))
    rows = rows[np.lexsort((time_ms[rows], entity_indices[rows]))]
    return Observations(
        is_count,
        entities.to_pylist(),
        entity_indices[rows],
        time_ms[rows],
        {name: values[rows] for name, values in channels.items()},
    )


def _mask_implausible_values(values: Array, channel: str, is_count: bool) -> Array:
    is_implausible = (np.abs(values) > MAX_MAGNITUDE) | (is_count & (values < 0))
    if is_implausible.any():
        limits = (
            f"a station's count is from 0 to {MAX_MAGNITUDE:g}"
            if is_count
            else f"the limit is ±{MAX_MAGNITUDE:g}"
        )
        emit_warning(
            f"treated values of `{channel}` as missing ({is_implausible.sum():,} in all, such as "
            f"{values[is_implausible][0]:g}): {limits}"
        )
    return np.where(is_implausible, np.nan, values)
