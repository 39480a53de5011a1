"""The rules that need all rows of a file, through the reader of `train`, `replay` and `publish`."""

from pathlib import Path

import pytest

from cityahead.errors import CityaheadError
from cityahead.operators.messages import format_rfc3339
from cityahead.operators.registry import find_job
from cityahead.pipeline.recordings import csv_rows
from cityahead.pipeline.recordings.read import read_events
from tests.driver import get_cli_error
from tests.recordings.reading import read, save

FARES = """station,time,fare,n
P,2027-03-02T10:00Z,adult,30
Q,2027-03-02T10:00Z,adult,5
P,2027-03-02T10:00Z,child,6
"""


@pytest.mark.parametrize(("repeats", "expected"), [("sum", 36), ("mean", 18), ("last", 6)])
def test_repeats_are_combined_as_declared(tmp_path, monkeypatch, repeats, expected):
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", 40)
    events, _ = read(save(tmp_path, "f.csv", FARES), "flow", repeats=repeats)
    assert [(event["station"], event["n"]) for event in events] == [("P", expected), ("Q", 5)]


@pytest.mark.parametrize("command", ["import table --job flow", "train flow", "replay flow", "forecast"])
def test_undeclared_repeats_are_refused(tmp_path, command):
    path = save(tmp_path, "f.csv", FARES.replace(",n\n", ",pickups\n"))
    output = ("--repo", tmp_path / "repo") if "train" in command else ("--out", tmp_path / "out.csv")
    error = get_cli_error(*command.split(), path, *output, *["--repo", "model_repo"] * ("replay" in command))
    assert (
        "1 rows repeat a station and time" in error and "pickups=30 in row 2 and pickups=6 in row 4" in error
    )
    assert 'repeats = "sum"' in error and 'repeats = "last"' in error


def test_repeats_across_files_are_refused(tmp_path):
    header, *lines = FARES.splitlines()
    paths = [save(tmp_path, f"{index}.csv", f"{header}\n{line}\n") for index, line in enumerate(lines)]
    with pytest.raises(CityaheadError, match="repeat a station"):
        read_events(paths, find_job("flow"), find_job("flow").schema)


@pytest.mark.parametrize("text", [FARES.replace("fare", "source"), FARES.replace(",6\n", ",30\n")])
def test_other_sources_and_equal_values_are_no_conflict(tmp_path, text):
    assert len(read(save(tmp_path, "f.csv", text), "flow")[0]) == 3


@pytest.mark.parametrize(
    ("valid_count", "invalid_count", "is_refused"), [(1, 20, False), (400, 21, False), (390, 21, True)]
)
def test_many_invalid_rows_need_a_flag(tmp_path, valid_count, invalid_count, is_refused):
    text = (
        "card,time,station,action\n"
        + "c,2027-03-02T10:00Z,P,enter\n" * valid_count
        + "c,soon,P,enter\n" * invalid_count
    )
    path = save(tmp_path, "s.csv", text)
    if is_refused:
        with pytest.raises(CityaheadError, match=r"21 of the 411 rows.*is not a time.*--allow-invalid"):
            read(path, "destination")
    assert len(read(path, "destination", allow_invalid=is_refused)[0]) == valid_count


def test_text_in_a_channel_loses_only_its_cell(tmp_path, capsys):
    cells = [("<0.5", "Ice"), ("2", "Ice"), ("3", "Ice"), ("1", "7")]
    text = "sensor,time,a,b,note\n" + "".join(
        f"s,2027-03-0{i + 1}T00:00Z,{a},{b},dry\n" for i, (a, b) in enumerate(cells)
    )
    events, dead_letters = read(save(tmp_path, "s.csv", text))
    assert [(e.get("a"), e.get("b")) for e in events] == [(None, None), (2, None), (3, None), (1, 7)]
    assert not dead_letters and "3 cells of `b` are not numbers, most often 'Ice'" in capsys.readouterr().err


def test_columns_that_are_constant_for_each_sensor_are_left_out(tmp_path, capsys):
    lines = (f"{s},2027-03-0{day}T00:00Z,{50 + s},0,{day * s}\n" for day in (1, 2, 3) for s in (0, 1))
    path = save(tmp_path, "s.csv", "sensor,time,height,rain,v\n" + "".join(lines))
    assert set(read(path)[0][0]) == {"sensor", "time", "rain", "v"}
    assert "left out: `height`" in capsys.readouterr().err
    assert read(path, channels=["height"])[0][0]["height"] == 50
    assert "not read: `rain`, `v`" in capsys.readouterr().err


def test_flow_training_on_swipes_names_count(tmp_path):
    path = save(tmp_path, "s.csv", "card,time,station,action\n17,2027-03-02T10:00Z,P,enter\n")
    assert "--count" in get_cli_error("train", "flow", path, "--repo", tmp_path / "repo")


@pytest.mark.parametrize(
    "order",
    [[0, 1, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0], [0, 1, 3, 2, 4, 5], [0, 2, 3, 4, 5]],
    ids=["ascending", "descending", "sorted-by-label", "gap"],
)
@pytest.mark.parametrize("block_bytes", [60, 1 << 20])
def test_both_passes_of_a_repeated_hour(tmp_path, monkeypatch, order, block_bytes):
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", block_bytes)
    clocks = ["01:30", "02:00", "02:30", "02:00", "02:30", "03:00"]
    lines = (f"{station},2027-10-31 {clocks[index]},{index}\n" for index in order for station in "PQ")
    events, _ = read(
        save(tmp_path, "f.csv", "station,time,n\n" + "".join(lines)), "flow", timezone="Europe/Paris"
    )
    times = ["23:30", "00:00", "00:30", "01:00", "01:30", "02:00"]
    actual = sorted((e["n"], e["station"], format_rfc3339([e["time"]])[0][11:16]) for e in events)
    assert actual == [(index, station, times[index]) for index in sorted(order) for station in "PQ"]


def test_fare_classes_are_not_taken_for_passes_of_a_repeated_hour(tmp_path):
    text = "station,time,fare,n\nP,2027-10-31 02:00,adult,30\nP,2027-10-31 02:00,child,6\n"
    [event], _ = read(save(tmp_path, "f.csv", text), "flow", timezone="Europe/Paris", repeats="sum")
    assert event["n"] == 36


def test_offsets_of_a_recording_are_reported(tmp_path):
    path = save(tmp_path, "f.csv", "station,time,n\nP,2027-03-02T10:00+01:00,1\nP,2027-07-02T10:00+02:00,1\n")
    offsets, job = {}, find_job("flow")
    events = read_events([path], job, job.schema, on_offsets=lambda _, found: offsets.update(found))
    assert offsets == {3_600_000: events["time"][0], 7_200_000: events["time"][1]}


def test_recording_of_the_first_release_opens_whole(capsys):
    """It has a conflicting repeat, a running total, a constant, channels named like times, and 1970."""
    events, dead_letters = read(Path(__file__).with_name("imported-flow-1.parquet"), "flow")
    assert not dead_letters and "The last one counts" in capsys.readouterr().err
    assert events == [
        {"station": "P", "time": time, "07:00": 50_000 + index, "08:00": 7}
        for index, time in enumerate([0, 1, 2, 3, 4, 5, 5])
    ]
