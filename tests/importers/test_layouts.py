"""Tables whose shape the mapping declares, and the errors that name the setting when it does not."""

import json

import pytest

from tests.importers.support import get_import_error, import_rows, run_import

TWO_ROW_EVENTS = [("Pier", "03-02T10:00", 1, 2), ("Dock", "03-02T10:00", 3, 4)]


@pytest.mark.parametrize(
    ("header", "order"),
    [
        ("time,Pier,,Dock,\n,up,down,up,down", "station channel"),
        (",Pier,Pier,Dock,Dock\ntime,up,down,up,down", "station channel"),
        ("Counts\ntime,up,down,up,down\n,Pier,,Dock,", "channel station"),
    ],
)
def test_two_header_rows(tmp_path, header, order):
    mapping = f"wide.header_rows = {order.split()}"
    assert import_rows(tmp_path, f"{header}\n2027-03-02 10:00,1,2,3,4\n", mapping)[0] == TWO_ROW_EVENTS


def test_numbers_under_an_empty_name_are_refused(tmp_path):
    text = "time,Pier,,Dock,\n,up,down,up,down\n2027-03-02 10:00,1,2,3,4\n"
    assert "columns 3 and 5 hold numbers" in get_import_error(tmp_path, text, 'wide.channel = "n"')


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("09:00,09:30", ["03-02T08:00", "03-02T08:30"]),
        ("0900-0915,0915-0930", ["03-02T08:00", "03-02T08:15"]),
        ("11-12PM,12:00-1:00PM", ["03-02T10:00", "03-02T11:00"]),
        ("H23,H24", ["03-02T22:00", "03-02T23:00"]),
        ("23:00,00:00", ["03-02T22:00", "03-02T23:00"]),
    ],
)
def test_columns_per_time_of_day(tmp_path, names, expected):
    text = f"station,time,{names},Total\nPier,2027-03-02,5,7,12\n"
    rows, report = import_rows(tmp_path, text, 'periods.name = "n"', timezone="Europe/Paris")
    assert rows == [("Pier", expected[0], 5), ("Pier", expected[1], 7)] and "not read: `Total`" in report


def test_columns_per_time_of_day_follow_the_wall_clock(tmp_path):
    text = "station,time,way,01:00,02:00,03:00\nPier,2027-03-28,up,5,1,7\nPier,2027-03-28,down,6,,8\n"
    assert "[periods]" in get_import_error(tmp_path, text)
    rows, report = import_rows(tmp_path, text, 'periods.channel = "way"', timezone="Europe/Paris")
    assert rows == [("Pier", "03-28T00:00", 5, 6), ("Pier", "03-28T01:00", 7, 8)]
    assert "1 values are in an hour that a clock change skips" in report


@pytest.mark.parametrize("separator", [",", ";", "\t", "   "])
def test_table_without_a_header(tmp_path, separator):
    text = "".join(
        separator.join(row) + "\n"
        for row in (("2027-03-02", "10:00", "07", "5"), ("2027-03-02", "11:00", "07", "3"))
    )
    assert "no header" in get_import_error(tmp_path, text)
    mapping = 'header = ["day", "clock", "station", "n"]\ncolumns.time = ["day", "clock"]'
    assert import_rows(tmp_path, text, mapping)[0] == [("07", "03-02T10:00", 5), ("07", "03-02T11:00", 3)]
    assert "`header` has 5 names" in get_import_error(tmp_path, text, mapping.replace('"n"', '"n", "m"'))


def test_unnamed_time_column(tmp_path):
    text = ",Pier\n2027-03-02 10:00,4\n"
    assert '"Unnamed: 0"' in get_import_error(tmp_path, text, 'wide.channel = "n"')
    rows, _ = import_rows(tmp_path, text, 'wide.channel = "n"\ncolumns.time = "Unnamed: 0"')
    assert rows == [("Pier", "03-02T10:00", 4)]


def test_short_rows_are_padded_and_a_cut_last_line_is_rejected(tmp_path):
    lines = [
        "station,time,a,b",
        "P,2027-03-01,0,0",
        "P,2027-03-02,1",
        "P,2027-03-03,2,3",
        "P,2027-03-04,4,5,,",
        "P,2027-03-05,6,7",
        "P,2027-03-06,8",
    ]
    rows, report = import_rows(tmp_path, "\n".join(lines))
    assert [row[2:] for row in rows] == [(0, 0), (1,), (2, 3), (4, 5), (6, 7)] and "1  malformed" in report
    assert import_rows(tmp_path, "\n".join(lines) + "\n")[0][-1] == ("P", "03-06T00:00", 8)


@pytest.mark.parametrize("header", ["station,time,b", "TIME,STATION,a", "station,time,a,b,c", "station,time"])
def test_second_header_with_other_columns_is_refused(tmp_path, header):
    text = f"station,time,a\nP,2027-03-02,1\nP,2027-03-03,1\n{header}\nP,2027-03-04,2\n"
    assert "row 4 is a second header" in get_import_error(tmp_path, text)


def test_repeated_header_and_comments_are_skipped(tmp_path):
    block = "# Site {0}\nstation,time,a\n{0},2027-03-02,1\n"
    rows, report = import_rows(tmp_path, block.format("P") + block.format("Q"))
    assert [row[0] for row in rows] == ["P", "Q"] and "0 rejected" in report


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_in_a_json_envelope(tmp_path, indent):
    document = json.dumps(
        {"time": "2027-03-02T10:00:00Z", "result": {"items": [{"station": "P", "n": 3}]}}, indent=indent
    )
    assert 'records = "result.items"' in get_import_error(tmp_path, document, name="in.json")
    assert 'records = "result.items"' in get_import_error(
        tmp_path, document, 'records = "rows"', name="in.json"
    )
    rows, _ = import_rows(tmp_path, document, 'records = "result.items"', name="in.json")
    assert rows == [("P", "03-02T10:00", 3)]


def test_frames_and_scale(tmp_path):
    text, mapping = "agent,time,x,y\na,3,10,100\na,4,20,100\n", 'job = "motion"\nconstants.scene = "s"\n'
    assert "frame_rate" in get_import_error(tmp_path, text, mapping, job="motion")
    events, _, _ = run_import(
        tmp_path, "motion", text, mapping + "frame_rate = 30\nscale = {x = 0.3048, y = 0.01}"
    )
    assert [(e["time"], e["x"], e["y"]) for e in events] == [(100, 3.048, 1), (133, 6.096, 1)]


def test_scale_of_an_unknown_channel_is_refused(tmp_path):
    assert "scale.m" in get_import_error(tmp_path, "station,time,n\nP,2027-03-02,1\n", "scale.m = 2")


TRIP = 'trip = {start = "t0", end = "t1", origin = "a", destination = "b"}'


def test_open_trip_keeps_its_known_end(tmp_path):
    text = "card,t0,t1,a,b\nc,2027-03-02 10:00,,P,\nd,2027-03-02 10:01,2027-03-02 10:09,,Q\n"
    rows, report = import_rows(tmp_path, text, TRIP, job="destination")
    assert rows == [("c", "03-02T10:00", "P", "enter"), ("d", "03-02T10:09", "Q", "exit")]
    assert "2 trips have only one known end" in report


def test_trips_across_a_repeated_hour(tmp_path):
    clocks = [("02:05", "02:20"), ("02:50", "02:10"), ("02:15", "02:30"), ("02:45", "03:05")]
    lines = (f"c{i},2027-10-31 {start},2027-10-31 {end},P,Q\n" for i, (start, end) in enumerate(clocks))
    rows, _ = import_rows(
        tmp_path, "card,t0,t1,a,b\n" + "".join(lines), TRIP, job="destination", timezone="Europe/Paris"
    )
    assert [row[1][6:] for row in sorted(rows)] == [
        "00:05",
        "00:20",
        "00:50",
        "01:10",
        "01:15",
        "01:30",
        "01:45",
        "02:05",
    ]


def test_hour_ending_labels_and_a_fixed_offset(tmp_path):
    text = "station,day,hour,n\nP,2027-07-02,1,4\nP,2027-07-02,24,5\n"
    rows, _ = import_rows(
        tmp_path, text, 'columns.time = ["day", "hour"]\ntime_shift = "-1h"', timezone="+01:00"
    )
    assert rows == [("P", "07-01T23:00", 4), ("P", "07-02T22:00", 5)]


def test_numeric_marker_does_not_apply_to_ids(tmp_path):
    rows, _ = import_rows(
        tmp_path, "station,time,n\n-1,2027-03-02,4\n7,2027-03-02,-1\n", "", "--missing", "-1"
    )
    assert rows == [("-1", "03-02T00:00", 4), ("7", "03-02T00:00")]


REGISTERS = """station,unit,gate,time,n
P,A,1,2027-03-02 00:00,500100
P,A,1,2027-03-02 04:00,500130
P,A,1,2027-03-02 08:00,500190
P,A,1,2027-03-02 12:00,500290
P,A,2,2027-03-02 12:00,9
P,A,2,2027-03-02 08:00,80012
P,A,2,2027-03-02 04:00,80005
P,A,2,2027-03-02 00:00,80000
Q,B,1,2027-03-02 00:00,7000
Q,B,1,2027-03-02 04:00,7001
"""


def test_running_totals(tmp_path):
    assert "[cumulative]" in get_import_error(tmp_path, REGISTERS, 'columns.n = "n"')
    assert "cumulative.device" in get_import_error(tmp_path, REGISTERS, 'columns.n = "n"\n[cumulative]')
    rows, report = import_rows(tmp_path, REGISTERS, 'cumulative.device = ["unit", "gate"]')
    assert sorted(rows) == [("P", "03-02T00:00", 35), ("P", "03-02T04:00", 67), ("Q", "03-02T00:00", 1)]
    assert "1 intervals have no `n`" in report


def test_rising_values_are_kept_if_declared_not_cumulative(tmp_path):
    text = "station,time,n\n" + "".join(f"P,2027-03-{day:02},{day * day}\n" for day in range(1, 31))
    assert "cumulative = false" in get_import_error(tmp_path, text)
    assert import_rows(tmp_path, text, "", "--set", "cumulative=false")[0][-1] == ("P", "03-30T00:00", 900)
