"""Zip archives and workbooks."""

import io
import subprocess
import sys
import zipfile
from datetime import date, time

import pytest
import xlsxwriter

from cityahead.pipeline.recordings import archives, workbooks
from tests.driver import read_jsonl
from tests.importers.support import get_import_error, import_rows
from tests.recordings.reading import save

MEMORY_CAP_BYTES = 1 << 30


def make_archive(files, declared_bytes=None):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
        archive.infolist()[-1].file_size = declared_bytes or archive.infolist()[-1].file_size
    return stream.getvalue()


def make_workbook(cells):
    """`cells` are values by (row, column)."""
    with xlsxwriter.Workbook(stream := io.BytesIO()) as workbook:
        sheet = workbook.add_worksheet()
        formats = {date: "yyyy-mm-dd", time: "hh:mm"}
        for (row, column), value in cells.items():
            sheet.write(
                row, column, value, workbook.add_format({"num_format": formats.get(type(value), "General")})
            )
        workbook.add_worksheet("Notes")
    return stream.getvalue()


def test_archive_tables_are_read_and_other_files_named(tmp_path):
    files = {
        "2027/march.csv": "station,time,n\nP,2027-03-02,1\nP,later,1\n",
        "april.jsonl": '{"station": "P", "time": "2027-04-02T00:00:00Z", "n": 2}\n',
        "stations.csv": "station,latitude\nP,50\n",
        "README.txt": b"\xff",
        "__MACOSX/._march.csv": b"\0\5",
    }
    rows, report = import_rows(tmp_path, make_archive(files), name="in.zip")
    assert rows == [("P", "03-02T00:00", 1), ("P", "04-02T00:00", 2)]
    assert "were not read: `stations.csv`, `README.txt`\n" in report
    [rejected] = read_jsonl(tmp_path / "out.rejected.jsonl")
    assert rejected["file"].endswith("in.zip/2027/march.csv") and rejected["row"] == 3


def test_archive_without_the_columns_is_refused(tmp_path):
    error = get_import_error(
        tmp_path, make_archive({"a.csv": "stop,time,n\nP,2027-03-02,1\n"}), name="in.zip"
    )
    assert "a.csv: there is no column `station`" in error


def test_workbook_with_a_title_dates_and_times_of_day(tmp_path):
    rows = [
        ["Counts"],
        [],
        ["station", "day", "clock", "n"],
        ["007", date(2027, 3, 2), time(7, 15), 1.5],
        [12, date(2027, 3, 2), time(0), 4],
    ]
    cells = {
        (row + 1, column + 1): value for row, values in enumerate(rows) for column, value in enumerate(values)
    }
    actual, report = import_rows(
        tmp_path, make_workbook(cells), 'columns.time = ["day", "clock"]', name="in.xlsx"
    )
    assert actual == [("12", "03-02T00:00", 4), ("007", "03-02T07:15", 1.5)] and "`Notes`" in report


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", make_archive({"a.csv": "x"}, archives.MAX_ARCHIVE_BYTES + 1), "limit is 4,096 MiB"),
        (
            "a.xlsx",
            make_archive({"xl/workbook.xml": "x"}, workbooks.MAX_WORKBOOK_BYTES + 1),
            "limit is 256 MiB",
        ),
        ("b.xlsx", make_workbook({(0, 0): "station", (1_000_000, 16_000): 1}), "limit is 10,000,000 cells"),
    ],
    ids=["archive", "workbook-bytes", "workbook-cells"],
)
def test_file_past_a_limit_is_refused_under_a_memory_cap(tmp_path, name, content, message):
    code = (
        f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_CAP_BYTES},) * 2);"
        "from cityahead.cli.main import main; main()"
    )
    arguments = "import", "table", save(tmp_path, name, content), "--job", "flow", "--out", tmp_path / "o.csv"
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert result.returncode == 1 and message in result.stderr
