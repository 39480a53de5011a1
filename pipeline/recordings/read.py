"""Reads recordings, and the tables of sites and lanes."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cityahead.errors import CityaheadError
from cityahead.operators.events import Array, EventBatch, Field, Schema
from cityahead.operators.interfaces import Job, RejectedRecord
from cityahead.pipeline.batch import InputBatch, RecordMetadata, Tombstone
from cityahead.pipeline.codecs.event_parser import NO_CHANNEL_DETAIL
from cityahead.pipeline.recordings.batches import split_into_batches
from cityahead.pipeline.recordings.capture_files import is_capture_of, read_captures
from cityahead.pipeline.recordings.collector import EventCollector, ParsedBatch, SeriesRules
from cityahead.pipeline.recordings.fields import FieldParser
from cityahead.pipeline.recordings.files import (
    add_path_to_errors,
    is_own_recording,
    read_rows,
)
from cityahead.pipeline.recordings.options import DEFAULT_PARSE_OPTIONS, ParseOptions
from cityahead.pipeline.recordings.rows import ROW_NUMBER, Rows
from cityahead.pipeline.recordings.sorting import SpillFile

OffsetsCallback = Callable[[Path, dict[int, int]], None]
SITES = Schema(
    (
        Field("sensor", "text"),
        Field("latitude", "number", False, largest=90),
        Field("longitude", "number", False, largest=360),
    ),
    open=True,
)
LANES = Schema(
    (
        Field("scene", "text"),
        Field("lane", "text"),
        Field("x", "number"),
        Field("y", "number"),
        Field("intersection", "number", False, largest=1),
        Field("turn", "text", False, choices=("none", "left", "right")),
        Field("control", "number", False, largest=1),
    )
)


def _print_warning(text: str) -> None:
    print("".join(filter(str.isprintable, text)), file=sys.stderr)


def _parse_file(path: Path, schema: Schema, dialect: ParseOptions) -> Iterator[ParsedBatch]:
    parser, required_columns = FieldParser(dialect), [f.name for f in schema.fields if f.required]
    text_columns = [field.name for field in schema.fields if field.kind == "text"]
    for rows in read_rows(path, dialect, required_columns, text_columns):
        yield ParsedBatch(rows, parser.parse_table(rows, schema))


def _to_array(column: pa.ChunkedArray) -> Array:
    """Text goes through a dictionary, so equal ids share one object and its cached hash."""
    if column.type == pa.string():
        column = column.fill_null("").dictionary_encode()
    if not pa.types.is_dictionary(column.type):
        return np.array(column.to_numpy())
    encoded = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    texts: Array = encoded.dictionary.to_numpy(zero_copy_only=False).take(encoded.indices.to_numpy())
    return texts


def to_event_batch(table: pa.Table) -> EventBatch:
    """Convert an event table, with one record per event."""
    columns = {name: _to_array(table[name]) for name in table.column_names if name != ROW_NUMBER}
    return EventBatch(columns, np.arange(len(table)), np.zeros(len(table), bool))


def read_columns(
    path: Path, schema: Schema, dialect: ParseOptions = DEFAULT_PARSE_OPTIONS
) -> dict[str, Array]:
    """Return the fields of `schema` for the whole file `path`, in its order. An invalid row is an error."""
    tables = []
    with add_path_to_errors(path):
        for rows, table in _parse_file(path, schema, dialect):
            rows.require_unambiguous()
            if len(rejected := rows.get_rejected_rows()):
                raise CityaheadError(f"row {rejected['record'][0]}: {rejected['detail'][0]}")
            for name, texts in rows.findings.non_number_texts.items():
                if texts:
                    raise CityaheadError(f"`{name}` has {next(iter(texts))[:40]!r}, which is not a number")
            tables.append(table)
        if not any(map(len, tables)):
            raise CityaheadError("the file has no rows")
    return to_event_batch(pa.concat_tables(tables, promote_options="default")).columns


def _require_model_channels(path: Path, job: Job, schema: Schema, observed: set[str]) -> None:
    """`observed` names the numeric columns that have a value."""
    expected = [field.name for field in schema.fields if field not in job.schema.fields and not field.is_flag]
    if expected and observed.isdisjoint(expected):
        raise CityaheadError(f"it has none of the model's channels: {', '.join(expected)}")
    if missing := [name for name in expected if name not in observed]:
        _print_warning(f"{path} has no values for the model's {', '.join(missing)}")


def _get_row_metadata(file_name: str, rejected: dict[str, list[Any]], index: int) -> RecordMetadata:
    return RecordMetadata(
        {"file": file_name, "row": rejected["record"][index]}, None, rejected["value"][index]
    )


def _create_collector(
    paths: Sequence[Path], job: Job, schema: Schema, dialect: ParseOptions
) -> EventCollector:
    if not job.schema.open:
        return EventCollector(dialect)
    rules = SeriesRules(
        job.schema.fields[0].name,
        should_drop_constants=schema.open,
        is_cumulative=None,
        should_require_channels=schema.open,
    )
    return EventCollector(
        dialect, rules.relax_for_own_recording() if all(map(is_own_recording, paths)) else rules
    )


def _read_collected_tables(
    collector: EventCollector, path: Path, job: Job, schema: Schema
) -> Iterator[pa.Table]:
    """Apply the checks of whole files, and print what they found. `path` stands for all the files."""
    tables = collector.read_tables()
    _require_model_channels(path, job, schema, collector.observed_channels)
    for line in collector.report.findings.format_lines():
        _print_warning(f"{path}: {line}")
    return tables


def _read_table(path: Path, job: Job, schema: Schema, dialect: ParseOptions) -> Iterator[InputBatch]:
    with _create_collector([path], job, schema, dialect) as collector, SpillFile() as rejections:

        def store_rejected_rows(_: Rows, rejected_rows: pa.Table) -> None:
            if len(rejected_rows):
                rejections.write_table(rejected_rows)

        collector.add_file("the file", _parse_file(path, schema, dialect), store_rejected_rows)
        tables = _read_collected_tables(collector, path, job, schema)
        pa.default_memory_pool().release_unused()  # The operators allocate through NumPy and cannot reuse it.
        for rejected in map(pa.Table.to_pydict, rejections.read_tables()):
            parts = list(
                map(RejectedRecord, range(len(rejected["record"])), rejected["cause"], rejected["detail"])
            )
            yield InputBatch(parts, partial(_get_row_metadata, path.name, rejected))
        for table in tables:
            yield from split_into_batches(
                to_event_batch(table), path.name, row_numbers=table[ROW_NUMBER].to_numpy()
            )


def _check_capture(
    path: Path, job: Job, schema: Schema, batches: Iterator[InputBatch]
) -> Iterator[InputBatch]:
    """Pass `batches` through, then require that they held the model's channels."""
    observed, has_events = set[str](), False
    for batch in batches:
        rejected = (part for part in batch.parts if isinstance(part, RejectedRecord))
        has_events |= any(part.detail.startswith(NO_CHANNEL_DETAIL) for part in rejected)
        for events in (part for part in batch.parts if isinstance(part, EventBatch)):
            has_events = True
            observed |= {n for n, c in events.columns.items() if c.dtype == float and not np.isnan(c).all()}
        yield batch
    if has_events:
        _require_model_channels(path, job, schema, observed)


def read_batches(
    path: Path, job: Job, schema: Schema, dialect: ParseOptions = DEFAULT_PARSE_OPTIONS
) -> Iterator[InputBatch]:
    """Yield the recording `path` in replay order. With an open `schema`, every numeric column is a channel.

    A table is validated to its end before its first batch, and its rejected rows come first.
    """
    with add_path_to_errors(path):
        if is_capture_of(path, job):
            yield from _check_capture(path, job, schema, read_captures(path, job, schema))
        else:
            yield from _read_table(path, job, schema, dialect)


def _print_rejections(path: Path, counts: Counter[str], first_sources: dict[str, str]) -> None:
    if counts:
        _print_warning(f"{path}: left out {counts.total():,} that are not valid")
    for detail, count in counts.most_common(10):
        _print_warning(f"{count:>10,}  {detail} (first at {first_sources[detail]})")


def _read_table_events(
    paths: Sequence[Path], job: Job, schema: Schema, dialect: ParseOptions, on_offsets: OffsetsCallback
) -> list[EventBatch]:
    """Read the tables together, since one may repeat the rows of another."""
    name = paths[0] if len(paths) == 1 else Path(f"{paths[0]} and {len(paths) - 1} more")
    with _create_collector(paths, job, schema, dialect) as collector:
        for path in paths:
            with add_path_to_errors(path):
                collector.add_file(path.name, _parse_file(path, schema, dialect))
        with add_path_to_errors(name):
            tables, report = _read_collected_tables(collector, name, job, schema), collector.report
        _print_rejections(
            name, report.get_invalid_counts(), {d: f"row {n}" for d, n in report.first_rows.items()}
        )
        on_offsets(name, report.findings.utc_offsets)
        return list(map(to_event_batch, tables))


def _read_captured_events(path: Path, job: Job, schema: Schema) -> list[EventBatch]:
    """A key's events before its last tombstone are dropped."""
    parts: list[EventBatch] = []
    tombstone_indices: dict[str, int] = {}
    rejected_counts, first_sources = Counter[str](), dict[str, str]()
    for batch in read_batches(path, job, schema):
        for part in batch.parts:
            if isinstance(part, EventBatch):
                parts.append(part)
            elif isinstance(part, Tombstone):
                tombstone_indices[part.key] = len(parts)
            else:
                rejected_counts[part.detail] += 1
                if part.detail not in first_sources:
                    source = batch.origin(part.record).source
                    first_sources[part.detail] = ", ".join(
                        f"{k} {v}" for k, v in source.items() if k != "file"
                    )
    _print_rejections(path, rejected_counts, first_sources)
    if not tombstone_indices or not job.key:
        return parts
    return [
        part.take(np.array([tombstone_indices.get(key, 0) <= index for key in part[job.key]], bool))
        for index, part in enumerate(parts)
    ]


def read_events(
    paths: Sequence[Path],
    job: Job,
    schema: Schema,
    dialect: ParseOptions = DEFAULT_PARSE_OPTIONS,
    on_offsets: OffsetsCallback = lambda *_: None,
) -> EventBatch:
    """Return the valid events of all `paths`, in time order. Rejections are counted on standard error.

    `on_offsets` receives the name of the tables among `paths`, and their `Findings.utc_offsets`.
    """
    captures, tables = list[Path](), list[Path]()
    for path in paths:
        with add_path_to_errors(path):
            (captures if is_capture_of(path, job) else tables).append(path)
    parts = _read_table_events(tables, job, schema, dialect, on_offsets) if tables else []
    parts += [part for path in captures for part in _read_captured_events(path, job, schema)]
    if not parts:
        raise CityaheadError("the recording has no valid events")
    first_names: dict[str, str] = {}  # Two files may write a channel's name in different cases.
    for part in parts:
        for name in [n for n in part.columns if first_names.setdefault(n.casefold(), n) not in part.columns]:
            part.columns[first_names[name.casefold()]] = part.columns.pop(name)
    columns = {
        name: np.concatenate(
            [p.columns.pop(name) if name in p.columns else np.full(len(p), np.nan) for p in parts]
        )
        for name in dict.fromkeys([name for part in parts for name in part.columns])
    }
    event_count = len(columns["time"])
    events = EventBatch(columns, np.arange(event_count), np.zeros(event_count, bool))
    return events if (np.diff(events.available_time) >= 0).all() else events.sort_by_time()
