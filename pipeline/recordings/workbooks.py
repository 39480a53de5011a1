"""Reads the first sheet of an .xlsx workbook as CSV text."""

import re
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cityahead.errors import CityaheadError
from cityahead.pipeline.recordings.archives import open_archive

MAX_WORKBOOK_BYTES = 256 << 20
MAX_SHEET_CELLS = 10_000_000
"""Empty cells count, since the library allocates the rectangle around all cells."""
_BLOCK_BYTES = 1 << 22
_ROW_NUMBER, _COLUMN_NAME = re.compile(rb'row r="(\d+)"'), re.compile(rb' r="([A-Z]+)\d+"[^>/]*>')


def is_workbook(archive: zipfile.ZipFile) -> bool:
    return "xl/workbook.xml" in archive.namelist()


def _require_small_sheet(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Reading `member` to its end also verifies its declared size, which the library does not enforce."""
    row_count, column_count = 0, 0
    with archive.open(member) as stream:
        while block := stream.read(_BLOCK_BYTES) + stream.readline(64):
            if not member.filename.startswith("xl/worksheets/"):
                continue
            if names := set(_COLUMN_NAME.findall(block)):
                last_name = max(names, key=lambda name: (len(name), name))
                number = sum((letter - ord("A") + 1) * 26**i for i, letter in enumerate(last_name[::-1]))
                column_count = max(column_count, number)
                row_count = max([row_count, *map(int, _ROW_NUMBER.findall(block))])
            if row_count * column_count > MAX_SHEET_CELLS:
                raise CityaheadError(
                    f"a sheet spans {row_count:,} rows and {column_count:,} columns, "
                    f"and the limit is {MAX_SHEET_CELLS:,} cells: save it as CSV"
                )


def read_first_sheet(path: Path) -> tuple[pa.Buffer, list[str]]:
    """Return the first sheet as UTF-8 CSV with the same row numbers, and the names of the other sheets."""
    import fastexcel

    with open_archive(path, MAX_WORKBOOK_BYTES) as archive:
        for member in archive.infolist():
            _require_small_sheet(archive, member)
    try:
        workbook = fastexcel.read_excel(path.read_bytes())
        sheet = workbook.load_sheet_eager(0, header_row=None, skip_rows=0, dtypes="string")
    except fastexcel.FastExcelError as error:
        raise CityaheadError(f"the workbook cannot be read: {error}") from None
    columns = [_format_times_of_day(column) for column in sheet.columns]
    stream = pa.BufferOutputStream()
    pa.csv.write_csv(pa.table(columns, sheet.schema.names), stream, pa.csv.WriteOptions(include_header=False))
    return stream.getvalue(), workbook.sheet_names[1:]


def _format_times_of_day(cells: pa.Array) -> pa.Array:
    """A workbook stores a time of day as a time on its day 0, and 24:00 as the start of day 1."""
    cells = pc.replace_substring_regex(cells, "^1899-12-31 ", "")
    return pc.if_else(pc.equal(cells, "1900-01-01 00:00:00"), "24:00:00", cells)
