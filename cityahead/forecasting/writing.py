"""Writes a table of forecasts as CSV or Parquet."""

from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from cityahead.operators.durations import format_time
from cityahead.pipeline.recordings.files import replace_atomically

FORMULA_PATTERN = r"^([=@]|[+-].*[^\d.])"


def write_forecast(table: pa.Table, path: Path) -> None:
    """Write `table` to `path` atomically: as Parquet if its suffix is .parquet, else as CSV."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix.lower() == ".parquet":
            pa.parquet.write_table(table, file)
        else:
            write_csv(table, file)


def write_csv(table: pa.Table, file: BinaryIO) -> None:
    """Write `table` to `file`, with local times and their offsets.

    A name that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name in ("entity", "channel"):
        columns[name] = pc.replace_substring_regex(table[name], FORMULA_PATTERN, r"'\1")
    times = table["time"].cast(pa.int64()).combine_chunks().dictionary_encode()
    texts = [format_time(time_ms, table["time"].type.tz) for time_ms in times.dictionary.to_pylist()]
    columns["time"] = pa.array(texts).take(times.indices)
    pa.csv.write_csv(pa.table(columns), file)
