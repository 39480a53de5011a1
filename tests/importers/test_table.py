import numpy as np
import pytest
from pyproj import Proj

from cityahead.operators.messages import parse_epoch_ms
from cityahead.pipeline.importers.geometry import project
from tests.driver import get_cli_error
from tests.importers.support import run_import
from tests.recordings.reading import save

START_MS = parse_epoch_ms("2027-01-04T08:00:00Z")
MINUTE_MS = 60_000


def test_columns_values_aliases_and_filters(tmp_path):
    text = "No,Day,Clock,Stop,Kind\n02,04/01/2027,16:05,Opera N,出\n01,04/01/2027,16:00,Zoo,入\n"
    text += "03,,,,bus\n04,04/01/2027,16:00,Zoo,?\n"
    mapping = """
        job = "destination"
        timezone = "Asia/Shanghai"
        day_first = true
        columns = {card = "no", time = ["Day", "Clock"], station = "Stop", action = "Kind"}
        values = {action = {"入" = "enter", "出" = "exit"}, station = {"Opera N" = "Opera"}}
        drop.Kind = "bus"
    """
    events, rejected, report = run_import(tmp_path, "destination", text, mapping)
    assert events == [
        {"card": "01", "time": START_MS, "station": "Zoo", "action": "enter"},
        {"card": "02", "time": START_MS + 5 * MINUTE_MS, "station": "Opera", "action": "exit"},
    ]
    assert [(row["row"], row["cause"]) for row in rejected] == [(4, "filtered"), (5, "invalid")]
    assert '"No":"04"' in rejected[1]["text"] and "4 rows read, 2 kept, 2 rejected" in report


def test_flags_are_equivalent_to_a_mapping_file(tmp_path):
    flags = (
        "--job flow --column station=id --column riders=n --set keep.line=[1,2] --missing -9 --timezone UTC"
    )
    text = "id,time,n,line\na,2027-01-04 08:00,5,1\nb,2027-01-04 08:00,-9.0,2\nc,2027-01-04 08:00,5,3\n"
    events, _, _ = run_import(tmp_path, "flow", text, "", *flags.split())
    assert events == [{"station": "a", "time": START_MS, "riders": 5}, {"station": "b", "time": START_MS}]


def test_column_missing_from_all_json_rows_is_an_error(tmp_path):
    path = save(tmp_path, "in.jsonl", '{"station": "a", "time": 1799928120000, "count": 2}\n')
    flags = "--job", "flow", "--column", "riders=cuont", "--out", tmp_path / "out.parquet"
    assert "no column `cuont`" in get_cli_error("import", "table", path, *flags)


def test_trip_becomes_two_swipes_or_is_rejected(tmp_path):
    mapping = 'job = "destination"\ntrip = {start = "t0", end = "t1", origin = "a", destination = "b"}'
    text = "card,t0,t1,a,b\nc,1,5,A,B\nc,5,9,B,C\nd,2,3,,\ne,4,3,A,B\n"
    events, rejected, _ = run_import(tmp_path, "destination", text, mapping, "--time-format", "ms")
    swipes = [(event["time"], event["station"], event["action"]) for event in events]
    assert swipes == [(1, "A", "enter"), (5, "B", "exit"), (5, "B", "enter"), (9, "C", "exit")]
    assert [row["detail"] for row in rejected] == [
        "the trip has neither an origin nor a destination with a time",
        "the trip ends before it starts",
    ]


def test_wide_table_distinguishes_zero_from_missing(tmp_path):
    mapping = (
        'job = "flow"\nmissing = [-1]\nwide = {channel = "n", ignore = ["total"]}\nvalues.station.02 = "Zoo"'
    )
    events, rejected, _ = run_import(
        tmp_path, "flow", "time,01,02,total\n1,0,-1,0\n2,,4,4\n3,-1,,0\n", mapping, "--time-format", "ms"
    )
    assert events == [{"station": "01", "time": 1, "n": 0}, {"station": "Zoo", "time": 2, "n": 4}]
    assert [row["row"] for row in rejected] == [4]


def test_date_parts_and_wind(tmp_path):
    mapping = """
        job = "sensor"
        timezone = "UTC"
        constants.sensor = "roof"
        columns.time = ["y", "m", "d", "h"]
        wind = {direction = "wd", speed = "v"}
    """
    text = "y;m;d;h;wd;v\n2027;1;4;8;N;2,5\n2027;1;4;9;ene;1\n2027;1;4;10;270;3\n2027;1;4;11;NA;0\n"
    events, _, _ = run_import(tmp_path, "sensor", text, mapping)
    assert events[0]["time"] == START_MS
    winds = [(event["wind_east"], event["wind_north"]) for event in events]
    assert winds == [(0, -2.5), (-0.9239, -0.3827), (3, 0), (0, 0)]


def test_position_is_projected_to_metres(tmp_path):
    mapping = 'job = "motion"\nposition = {latitude = "lat", longitude = "lon", origin = [0, 3]}'
    text = "agent,time,lat,lon\na,1,0.001,3.002\nb,1,45,120\n"
    [event], [rejected], _ = run_import(
        tmp_path, "motion", text, mapping, "--scene", "s", "--time-format", "ms"
    )
    assert (event["x"], event["y"]) == pytest.approx((222.550, 110.530), abs=0.002)
    assert "1,000 km" in rejected["detail"]


@pytest.mark.parametrize(
    ("origin", "epsg"), [((50.78, 6.07), 32632), ((60.39, 5.32), 32632), ((78.9, 11.9), 32633)]
)
def test_projection_matches_the_utm_zone(origin, epsg):
    latitude, longitude = np.add(origin[0], [0.01, 0]), np.add(origin[1], [0.02, 0])
    x, y = Proj(epsg)(longitude, latitude)
    actual = project(latitude[:1], longitude[:1], origin)
    assert np.ravel(actual) == pytest.approx([x[0] - x[1], y[0] - y[1]], abs=0.001)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--job"),
        ("--job destination", "--timezone"),
        ("--job destination --timezone Mars", "no time zone"),
        ("--job destination --set colums.card=a", "unknown field `colums`"),
        ("--job destination --column rider=card", "the job's fields are card"),
        ("--job destination --column card=rider", "no column `rider`"),
        ("--job destination --set wide.channel=n", "flow and sensor"),
        ("--job destination --set keep.station=B", "no row was kept"),
        ("--job destination --count 7min", "divides a day"),
        ("--job destination --timezone UTC --out IN", "overwrite"),
        ("--job destination --timezone UTC --out CSV", "formula"),
    ],
)
def test_failed_import_names_the_cause_and_keeps_the_old_recording(tmp_path, flags, message):
    path = save(tmp_path, "in.csv", "card,time,station,action\nc,2027-01-04 08:00,=A1,enter\n")
    old = save(tmp_path, "out.parquet", "old")
    arguments = [
        {"IN": path, "CSV": tmp_path / "out.csv"}.get(argument, argument) for argument in flags.split()
    ]
    assert message in get_cli_error("import", "table", path, "--out", old, *arguments)
    assert old.read_text() == "old" and not list(tmp_path.glob("*.partial"))
