import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from cityahead.pipeline.recordings.read import LANES, read_columns
from tests.driver import cli, get_cli_error
from tests.recordings.reading import read, save

EXAMPLES = Path(__file__).parents[2] / "examples"
TIMESTAMP = "2027-01-04T08:00:00Z"


def run_import(directory, kind, job, *arguments):
    report = cli("import", kind, *arguments, "--out", directory / "out.parquet").out
    return [list(event.values()) for event in read(directory / "out.parquet", job)[0]], report


def test_tides(tmp_path):
    rows = ["Enter,t1,s1", "Purchase,t1,s1", "Transfer exit,t1,s2", "Enter,NA,s1"]
    fares = "event_timestamp,fare_action,token_id,stop_id\n" + "".join(f"{TIMESTAMP},{row}\n" for row in rows)
    path = save(tmp_path, "fare_transactions.csv", fares)
    events, report = run_import(tmp_path, "tides", "destination", path)
    assert [event[2:] for event in events] == [["s1", "enter"], ["s2", "exit"]] and "2 rejected" in report
    events, _ = run_import(tmp_path, "tides", "flow", path, "--count", "1h")
    assert [event[2:] for event in events] == [[2, 0], [0, 1]]
    activities = f"stop_id,time_period_start,total_entries,total_exits,bike_exits\ns1,{TIMESTAMP},4,NA,1\n"
    events, _ = run_import(tmp_path, "tides", "flow", save(tmp_path, "a.csv", activities))
    assert events == [["s1", 1_799_049_600_000, 4]]


def test_sensorthings(tmp_path):
    def make_observation(result, time=TIMESTAMP):
        return {"phenomenonTime": time, "result": result}

    stream = {"Thing": {"name": "roof"}, "ObservedProperty": {"name": "NO2"}}
    flat = [make_observation("7", f"{TIMESTAMP}/2027-01-04T09:00:00Z"), make_observation({"a": 1})]
    nested = {
        "name": "yard",
        "Datastreams": [{"ObservedProperty": {"name": "O3"}, "Observations": [make_observation(1.5)]}],
    }
    pages = [{"value": [entry | {"Datastream": stream} for entry in flat]}, {"value": [nested]}]
    paths = [save(tmp_path, f"{number}.json", json.dumps(page)) for number, page in enumerate(pages)]
    _, report = run_import(tmp_path, "sensorthings", "sensor", *paths, "--set", "values.channel.NO2=no2")
    assert read(tmp_path / "out.parquet")[0] == [
        {"sensor": "roof", "time": 1_799_049_600_000, "no2": 7},
        {"sensor": "roof", "time": 1_799_049_600_000},
        {"sensor": "yard", "time": 1_799_049_600_000, "O3": 1.5},
    ]
    assert "1 cells of `result` are not numbers" in report
    unexpanded = save(tmp_path, "bare.json", json.dumps({"value": flat}))
    assert "$expand" in get_cli_error("import", "sensorthings", unexpanded, "--out", tmp_path / "out.parquet")


def test_tides_counts_riders_of_actions_in_any_case(tmp_path):
    text = f"event_timestamp,fare_action,stop_id,num_riders\n{TIMESTAMP},ENTER,s1,3\n{TIMESTAMP},enter,s1,\n"
    events, _ = run_import(tmp_path, "tides", "flow", save(tmp_path, "f.csv", text), "--count", "1h")
    assert [event[2:] for event in events] == [[4, 0]]


def test_tides_daily_total_does_not_collide_with_shorter_periods(tmp_path):
    periods = [("04T00:00", "05T00:00", 900), ("04T00:00", "04T00:15", 4), ("04T00:15", "04T00:30", 6)]
    text = "stop_id,time_period_start,time_period_end,total_entries\n" + "".join(
        f"s1,2027-01-{start}Z,2027-01-{end}Z,{count}\n" for start, end, count in periods
    )
    events, report = run_import(tmp_path, "tides", "flow", save(tmp_path, "a.csv", text))
    assert [event[2] for event in events] == [4, 6] and "the period is not 15min" in report


def save_page(directory, thing_id, unit, **fields):
    thing = {"@iot.id": thing_id, "name": "roof"}
    stream = {"Thing": thing, "ObservedProperty": {"name": "NO2"}, "unitOfMeasurement": {"symbol": unit}}
    page = {"value": [{"phenomenonTime": TIMESTAMP, "result": thing_id, "Datastream": stream}], **fields}
    return save(directory, f"{thing_id}.json", json.dumps(page))


def test_sensorthings_keeps_things_and_units_apart_across_pages(tmp_path):
    paths = save_page(tmp_path, 1, "ppb", **{"@iot.nextLink": "2"}), save_page(tmp_path, 2, "mg/l")
    run_import(tmp_path, "sensorthings", "sensor", *paths)
    assert read(tmp_path / "out.parquet")[0] == [
        {"sensor": "roof (1)", "time": 1_799_049_600_000, "NO2 (ppb)": 1},
        {"sensor": "roof (2)", "time": 1_799_049_600_000, "NO2 (mg/l)": 2},
    ]


@pytest.mark.parametrize(
    "fields", [{"@iot.nextLink": "2"}, {"@iot.count": 9}, {"Observations@iot.nextLink": "2"}]
)
def test_sensorthings_page_without_its_successors_needs_a_flag(tmp_path, fields):
    path = save_page(tmp_path, 1, "ppb", **fields)
    assert "--allow-incomplete" in get_cli_error("import", "sensorthings", path, "--out", tmp_path / "o.csv")
    assert len(run_import(tmp_path, "sensorthings", "sensor", path, "--allow-incomplete")[0]) == 1


def test_lanelet_with_an_explicit_centre_line(tmp_path):
    ways = {"left": [(0, 2), (10, 2)], "right": [(0, -2), (10, -2)], "centerline": [(10, 1), (0, 1)]}
    parts, members = [], ""
    for role, points in ways.items():
        for index, (x, y) in enumerate(points):
            parts.append(
                f"<node id='{role}{index}'><tag k='local_x' v='{x}'/><tag k='local_y' v='{y}'/></node>"
            )
        parts.append(f"<way id='{role}'><nd ref='{role}0'/><nd ref='{role}1'/></way>")
        members += f"<member ref='{role}' role='{role}'/>"
    text = f"<osm>{''.join(parts)}<relation id='7'>{members}<tag k='type' v='lanelet'/></relation></osm>"
    cli("import", "lanelet2", save(tmp_path, "yard.osm", text), "--out", tmp_path / "l.csv")
    lanes = read_columns(tmp_path / "l.csv", LANES)
    assert (lanes["x"].tolist(), lanes["y"].tolist()) == ([0, 10], [1, 1])


def test_geojson_lanes(tmp_path):
    line = {"type": "LineString", "coordinates": [[3, 40, 12], [3.0001, 40, 12]]}
    features = [
        {"geometry": line, "properties": {"lane": "a", "turn": "left", "one_way": False}},
        {"geometry": {"type": "Point", "coordinates": [3, 40]}, "properties": None},
    ]
    path = save(tmp_path, "yard.geojson", json.dumps({"type": "FeatureCollection", "features": features}))
    arguments = "import", "geojson", path, "--out", tmp_path / "l.csv"
    assert "--origin" in get_cli_error(*arguments)
    assert "2 rows read, 1 kept" in cli(*arguments, "--origin", "40,3").out
    lanes = read_columns(tmp_path / "l.csv", LANES)
    assert lanes["lane"].tolist() == ["a", "a", "a-back", "a-back"] and lanes["turn"][-1] == "right"
    assert lanes["x"] == pytest.approx([0, 8.536, 8.536, 0], abs=0.01)


def test_argoverse1_frames_are_aligned_to_100_ms(tmp_path):
    text = "TIMESTAMP,TRACK_ID,X,Y\n" + "".join(
        f"315968203.{t},a,1,2\n" for t in ("049", "151", "248", "452")
    )
    events, _ = run_import(tmp_path, "argoverse1", "motion", save(tmp_path, "26.csv", text))
    assert [(event[0], event[2] % 1000) for event in events] == [("26", t) for t in (0, 100, 200, 400)]


def test_argoverse2_scenario_and_map(tmp_path):
    row = {"scenario_id": "ab", "track_id": "1", "object_type": "bus", "position_x": 1.0, "position_y": 2.0}
    rows = [row | {"timestep": step, "start_timestamp": 3.15986559459579e17} for step in (0, 1)]
    pa.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "scenario_ab.parquet")
    line = [{"x": x, "y": y, "z": 0} for x, y in ((0, 0), (5, 0), (5, 5))]
    archive = json.dumps({"lane_segments": {"9": {"centerline": line, "is_intersection": True}}})
    files = tmp_path / "scenario_ab.parquet", save(tmp_path, "log_map_archive_ab.json", archive)
    events, _ = run_import(tmp_path, "argoverse2", "motion", *files)
    assert events == [["ab", "1", time, 1, 2, "bus"] for time in (315_986_559_500, 315_986_559_600)]
    lanes = read_columns(tmp_path / "out-lanes.parquet", LANES)
    assert (lanes["scene"][0], lanes["turn"][0], lanes["y"].tolist()) == ("ab", "left", [0, 0, 5])


@pytest.mark.parametrize("left", ["12", "21"])
@pytest.mark.parametrize("right", ["34", "43"])
def test_lanelet_direction_follows_its_edges(tmp_path, left, right):
    corners = {1: (40.00002, 3), 2: (40.00002, 3.0001), 3: (39.99998, 3), 4: (39.99998, 3.0001)}
    parts = [f"<node id='{name}' lat='{lat}' lon='{lon}'/>" for name, (lat, lon) in corners.items()]
    parts += [f"<way id='{way}'><nd ref='{way[0]}'/><nd ref='{way[1]}'/></way>" for way in (left, right)]
    for name, edge in ((7, right), (8, "gone")):
        members = f"<member ref='{left}' role='left'/><member ref='{edge}' role='right'/>"
        parts.append(f"<relation id='{name}'>{members}<tag k='type' v='lanelet'/></relation>")
    arguments = (
        "import",
        "lanelet2",
        save(tmp_path, "yard.osm", f"<osm>{''.join(parts)}</osm>"),
        "--out",
        tmp_path / "l.csv",
    )
    assert "--origin" in get_cli_error(*arguments)
    assert "2 rows read, 1 kept" in cli(*arguments, "--origin", "40,3").out
    lanes = read_columns(tmp_path / "l.csv", LANES)
    assert set(lanes["scene"]) == {"yard"} and np.abs(lanes["y"]).max() < 0.01
    assert lanes["x"][[0, -1]] == pytest.approx([0, 8.536], abs=0.01)


@pytest.mark.parametrize(
    ("kind", "files", "flags", "accepted_count"),
    [
        ("table", "shenzhen-taps*", "--mapping shenzhen-taps.toml", 17_346),
        ("table", "mibici*", "--mapping mibici-trips.toml", 34_863),
        ("table", "melbourne*", "--mapping melbourne-pedestrians.toml", 16_054),
        ("table", "beijing-air/*", "--mapping beijing-air.toml", 70_128),
        ("table", "sind/*.csv", "--mapping sind-tracks.toml --scene xian", 3419),
        ("lanelet2", "sind/*.osm", "--scene xian", 52),
        ("argoverse1", "argoverse1/*", "", 1800),
        ("argoverse2", "argoverse2/*", "", 2434),
    ],
)
def test_public_exports(tmp_path, data, monkeypatch, kind, files, flags, accepted_count):
    paths = list((data.resolve() / "exports").glob(files))
    monkeypatch.chdir(EXAMPLES)
    assert (
        f" {accepted_count:,} kept"
        in cli("import", kind, *paths, *flags.split(), "--out", tmp_path / "o.parquet").out
    )
