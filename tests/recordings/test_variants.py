"""Common variants of a file give the same events, or an error that names the flag to pass."""

import gzip
import json

import pytest

from cityahead.errors import CityaheadError
from cityahead.operators.messages import parse_epoch_ms
from tests.recordings.reading import read, save

CLEAN = "sensor,time,pm25\n007,2027-01-04T08:00:00Z,1088.5\n东四,2027-01-14T09:00:00Z,-3.25\n"
EVENTS = [
    {"sensor": "007", "time": parse_epoch_ms("2027-01-04T08:00:00Z"), "pm25": 1088.5},
    {"sensor": "东四", "time": parse_epoch_ms("2027-01-14T09:00:00Z"), "pm25": -3.25},
]
LINES = "".join(json.dumps(event) + "\n" for event in EVENTS)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
EQUIVALENT_FILES = {
    "bom-crlf.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr.CSV": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + GERMAN,
    "thousands-points.csv": GERMAN.replace("1088", "1.088"),
    "thousands-commas.csv": CLEAN.replace("1088.5", '"1,088.5"'),
    "tabs.txt": CLEAN.replace(",", "\t"),
    "title.csv": "Readings, by sensor\n\n" + CLEAN,
    "header.csv": CLEAN.replace("sensor,time,pm25", " Sensor , TIME,PM25 "),
    "empty-rows.csv": CLEAN.replace("5\n", "5\n\n  \n,,\n"),
    "spaces.csv": CLEAN.replace(",", ", ").replace("007", ' "007"'),
    "trailing-separator.csv": CLEAN.replace(".5\n", ".5,\n").replace(".25\n", ".25,\n"),
    "repeated-name.csv": CLEAN.replace("pm25", "pm25,flag,flag")
    .replace(".5\n", ".5,a,b\n")
    .replace(".25\n", ".25,,\n"),
    "minus.csv": CLEAN.replace("-3", "\N{MINUS SIGN}3"),
    "packed.csv.GZ": gzip.compress(CLEAN.encode()),
    "bom-crlf.jsonl": "\ufeff" + LINES.replace("\n", "\r\n \r\n"),
    "array.json": json.dumps(EVENTS, indent=2),
    "cr.json": json.dumps(EVENTS, indent=2).replace("\n", "\r"),
    "short-row-with-a-line-break.csv": CLEAN.replace("pm25", "pm25,note,flag").replace(".5\n", '.5,"a\nb"\n'),
    "arrays.jsonl": "".join(json.dumps([event]) + "\n" for event in EVENTS),
    "quoted.jsonl": LINES.replace("1088.5", '"1088.5"'),
    "no-extension": LINES.strip(),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_equal_events(tmp_path, name):
    assert read(save(tmp_path, name, EQUIVALENT_FILES[name]), channels=["pm25"]) == (EVENTS, [])


def read_times(directory, *cells, **dialect):
    text = "sensor,time,v\n" + "".join(f'a,"{cell}",1\n' for cell in cells)
    events, dead_letters = read(save(directory, "t.csv", text), **dialect)
    return [event["time"] for event in events], [dead_letter.detail for dead_letter in dead_letters]


@pytest.mark.parametrize(
    ("cell", "dialect"),
    [
        ("2027-01-14 20:02:00", {}),
        ("2027/1/14 20:02", {}),
        ("14.01.2027 20:02", {}),
        ("14/01/2027 20:02:00.000", {}),
        ("1/14/2027 8:02 PM", {}),
        ("14 Jan 2027 20:02", {}),
        ("2027年1月14日 20:02", {}),
        ("2027-01-14T17:32:00+0530", {}),
        ("2027-01-14 07:02:00 -05:00", {}),
        ("2027-01-14 12:02:00 UTC", {}),
        ("2027-01-14T12:02:00.000000001Z", {}),
        ("1799928120000", {}),
        ("1799928120", {"time_format": "s"}),
        ("202701142002", {"time_format": "%Y%m%d%H%M"}),
        ("46401.8347222222", {"time_format": "excel"}),
        ("1/14/27 20:02", {"day_first": False}),
        ("2027-01-14 20:02-20:17", {}),
        ("14/01/2027 20:02 \N{EN DASH} 21:02", {}),
        ("2027-01-14 20:02 CST", {}),
        ("2027-01-14 07:02:00 EST", {}),
        ("Thu Jan 14 13:02:00 CET 2027", {"time_format": "%a %b %d %H:%M:%S %Z %Y"}),
        ("1,799,928,120,000", {}),
        ("1.799.928.120", {"time_format": "s"}),
        ("46401,8347222222", {"time_format": "excel"}),
    ],
)
def test_time_formats(tmp_path, cell, dialect):
    assert read_times(tmp_path, cell, timezone="Asia/Shanghai", **dialect) == (
        [parse_epoch_ms("2027-01-14T12:02Z")],
        [],
    )


def test_fractional_seconds_and_hour_24(tmp_path):
    actual, _ = read_times(tmp_path, "2027/01/14 08:00:00.29", "2027-01-14 24:00", timezone="UTC")
    assert actual == [parse_epoch_ms("2027-01-14T08:00:00.290Z"), parse_epoch_ms("2027-01-15T00:00Z")]


@pytest.mark.parametrize(
    ("cells", "dialect", "expected"),
    [
        (["2027-01-04 07:00-08:00", "2027-01-04 08:00-09:00"], {}, ["04T07:00", "04T08:00"]),
        (["2027-01-04 01:00-05:00", "2027-01-04 02:00-05:00"], {}, ["04T06:00", "04T07:00"]),
        (["2027-01-04T01:00-05:00", "2027-01-04T07:00:00-00:00"], {}, ["04T06:00", "04T07:00"]),
        (["2027-01-04T07:00-08:00", "2027-01-04T08:00-09:00"], {}, ["04T07:00", "04T08:00"]),
        (["2027-01-04 07:00-08:00"], {"time_format": "%Y-%m-%d %H:%M"}, ["04T07:00"]),
        (["2027-01-04 07:00-08:00"], {"time_format": "%Y-%m-%d %H:%M%z"}, ["04T15:00"]),
        (["2027-01-04 07-08", "2027-01-04 08-09"], {}, ["04T07:00", "04T08:00"]),
        (
            ["4012027 5", "4012027 145", "14012027 2400"],
            {"time_format": "%d%m%Y %H%M"},
            ["04T00:05", "04T01:45", "15T00:00"],
        ),
        (["2027010424"], {"time_format": "%Y%m%d%H"}, ["05T00:00"]),
        (["2027-01-04 24"], {}, ["05T00:00"]),
    ],
)
def test_ranges_lost_zeros_and_hour_24(tmp_path, cells, dialect, expected):
    actual, details = read_times(tmp_path, *cells, timezone="UTC", **dialect)
    assert (actual, details) == ([parse_epoch_ms(f"2027-01-{time}Z") for time in expected], [])


def test_date_starts_at_its_first_moment_where_midnight_is_skipped(tmp_path):
    assert read_times(tmp_path, "2027-03-28", timezone="Asia/Beirut") == (
        [parse_epoch_ms("2027-03-28T01:00+03:00")],
        [],
    )


def test_day_order_is_inferred_from_one_unambiguous_date(tmp_path):
    actual, _ = read_times(tmp_path, "04/01/2027", "14/01/2027", timezone="UTC")
    assert actual == [parse_epoch_ms("2027-01-04T00:00Z"), parse_epoch_ms("2027-01-14T00:00Z")]


@pytest.mark.parametrize(
    ("cells", "flag"),
    [
        (["04/01/2027 08:00Z"], "--day-first"),
        (["14/01/2027 08:00Z", "01/14/2027 08:00Z"], "--day-first"),
        (["27/01/04 08:00Z"], "--day-first"),
        (["2027-01-04 08:00"], "--timezone"),
        (["1799928120"], "--time-format s"),
        (["202701142002"], "--time-format %Y%m%d%H%M"),
        (["46401.83"], "--time-format excel"),
        (["1.79993E+12"], "rounded"),
        (["0.5", "12"], "--time-format s or ms"),
        (["202701", "202702"], "--time-format %Y%m,"),
        (["2027-01-04 07:00-08:00"], "ranges of times"),
        (["2027-01-04 07:00 IST"], "--timezone"),
        (["2027-01-04 130"], "%H%M"),
    ],
)
def test_ambiguous_time_error_names_the_flag(tmp_path, cells, flag):
    with pytest.raises(CityaheadError, match=f"row 2.*{flag}"):
        read_times(tmp_path, *cells)


@pytest.mark.parametrize("year", ["2027", "2055"])
def test_clock_changes(tmp_path, year):
    cells = ["03-28 01:30", "03-28 02:30", "03-28 03:30", "10-31 02:30", "10-31 03:30", "02-30 00:00"]
    actual, details = read_times(tmp_path, *(f"{year}-{cell}" for cell in cells), timezone="Europe/Berlin")
    expected = ["03-28T00:30", "03-28T01:30", "10-31T00:30", "10-31T02:30"]
    assert actual == [parse_epoch_ms(f"{year}-{time}Z") for time in expected]
    assert "clock change skips" in details[0] and "not a time" in details[1]


@pytest.mark.parametrize(("row", "mark"), [("a;1799928120000;1.041", ","), ('a,1799928120000,"1,041"', ".")])
def test_ambiguous_decimal_mark_requires_the_flag(tmp_path, row, mark):
    path = save(tmp_path, "n.csv", row[1].join(["sensor", "time", "v"]) + f"\n{row}\n")
    with pytest.raises(CityaheadError, match="--decimal"):
        read(path)
    assert read(path, decimal=mark)[0][0]["v"] == 1041


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16", "utf-16-le"])
def test_non_utf8_encoding_requires_the_flag(tmp_path, encoding):
    path = save(tmp_path, "e.csv", CLEAN, encoding)
    with pytest.raises(CityaheadError, match="--encoding"):
        read(path)
    assert read(path, encoding=encoding) == (EVENTS, [])


def test_ids_reformatted_by_pandas_or_spreadsheets(tmp_path):
    assert read(save(tmp_path, "a.csv", "sensor,time,v\n17.0,1799928120000,1\n"))[0][0]["sensor"] == "17"
    events, [dead_letter] = read(
        save(
            tmp_path,
            "b.csv",
            "sensor,time,v\n1.0,1799928120000,1\ne\u0301,1799928120000,1\n6.2E+17,1799928120000,1\n",
        )
    )
    assert [event["sensor"] for event in events] == ["1.0", "é"] and "rounded" in dead_letter.detail
