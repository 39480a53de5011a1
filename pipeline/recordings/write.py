"""Writes recordings. The file's extension selects the format."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from cityahead.errors import CityaheadError
from cityahead.operators.events import ABSENT_TIME, Array
from cityahead.pipeline.recordings.files import build_recording_metadata, replace_atomically
from cityahead.pipeline.recordings.rows import ROW_NUMBER

SUFFIXES = (".parquet", ".csv", ".jsonl")
TIME_COLUMNS = ("time", "issued")
_TIMESTAMP = pa.timestamp("ms", "UTC")


def require_writable(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise CityaheadError(f"{path}: the name must end in {', '.join(SUFFIXES)}")


def _to_storage_types(table: pa.Table) -> pa.Table:
    """Convert times to timestamps, and absent values to null."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name == ROW_NUMBER:
            continue
        if name in TIME_COLUMNS:
            is_absent, column = pc.equal(column, ABSENT_TIME), column.cast(_TIMESTAMP)
        else:
            is_absent = pc.equal(column, "") if column.type == pa.string() else pc.is_nan(column)
        columns[name] = pc.if_else(is_absent, None, column) if pc.any(is_absent).as_py() else column
    return pa.table(columns)


def _format_times(table: pa.Table) -> pa.Table:
    for index, field in enumerate(table.schema):
        if field.type == _TIMESTAMP:
            spaced = table[index].cast(pa.timestamp("ms")).cast(pa.string())
            texts = pc.binary_join_element_wise(pc.replace_substring(spaced, " ", "T"), "Z", "")
            table = table.set_column(index, field.name, texts)
    return table


def _require_no_formulas(table: pa.Table) -> None:
    for texts in (pa.array(table.column_names), *(c for c in table.columns if c.type == pa.string())):
        if pc.any(pc.match_substring_regex(texts, r"^([=@]|[+-].*[^\d.])")).as_py():
            raise CityaheadError(
                "a spreadsheet would run one of the ids as a formula: write .parquet or .jsonl"
            )


def write_tables(path: Path, tables: Iterable[pa.Table], job: str | None = None) -> None:
    """Replace `path` with a recording of `job`. `tables` are at least one, all with the same columns."""
    require_writable(path)
    with replace_atomically(path) as partial_path, partial_path.open("wb") as file:
        writer = None
        try:
            for index, table in enumerate(map(_to_storage_types, tables)):
                if path.suffix.lower() == ".parquet":
                    writer = writer or _create_parquet_writer(
                        file, table.schema.with_metadata(build_recording_metadata(job))
                    )
                    writer.write_table(table)
                elif path.suffix.lower() == ".csv":
                    _require_no_formulas(table)
                    pa.csv.write_csv(
                        _format_times(table), file, pa.csv.WriteOptions(include_header=index == 0)
                    )
                else:
                    rows = _format_times(table).to_pylist()
                    events = [{name: cell for name, cell in row.items() if cell is not None} for row in rows]
                    file.write(msgspec.json.Encoder().encode_lines(events))
        finally:
            if writer:
                writer.close()


def _create_parquet_writer(file: object, schema: pa.Schema) -> pa.parquet.ParquetWriter:
    times = [name for name in schema.names if name in TIME_COLUMNS]
    return pa.parquet.ParquetWriter(
        file,
        schema,
        use_dictionary=[name for name in schema.names if name not in times],
        column_encoding=dict.fromkeys(times, "DELTA_BINARY_PACKED"),
        write_statistics=times,
    )


def write_columns(path: Path, columns: dict[str, Array], job: str | None = None) -> None:
    """Replace `path` with a recording of `job` that holds `columns`, as in `EventBatch.columns`."""
    typed = {name: c.astype(np.float64) if c.dtype.kind == "b" else c for name, c in columns.items()}
    write_tables(path, [pa.table(typed)], job)
