import numpy as np
import pyarrow as pa
import pytest

from cityahead.operators import counting
from cityahead.operators.events import DAY_MS, HOUR_MS, MINUTE_MS
from cityahead.operators.local_steps import LocalSteps
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.pipeline.importers.counting import count_swipes
from tests.driver import cli
from tests.recordings.reading import read, save

START_MS = parse_epoch_ms("2027-01-04T00:00:00Z")


def count_file(directory, text, step, timezone="UTC"):
    """Return (time, station, entries, exits) for each event, and the report."""
    flags = (
        "--job",
        "destination",
        "--timezone",
        timezone,
        "--count",
        step,
        "--out",
        directory / "out.parquet",
    )
    report = cli("import", "table", save(directory, "in.csv", text), *flags).out
    events = read(directory / "out.parquet", "flow")[0]
    return [(e["time"], e["station"], e["entries"], e["exits"]) for e in events], report


def make_service_times(outage_start_ms, outage_end_ms):
    """Return a swipe a minute from 05:00 to 23:00 on four days, except in the outage."""
    times = np.arange(0, 4 * DAY_MS, MINUTE_MS)
    is_open = (times % DAY_MS >= 5 * HOUR_MS) & (times % DAY_MS < 23 * HOUR_MS)
    return START_MS + times[is_open & ((times < outage_start_ms) | (times >= outage_end_ms))]


def format_entries(times):
    return "time,station,action\n" + "".join(f"{time},A,enter\n" for time in times)


def test_station_has_a_row_in_each_step_from_its_first_swipe(tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "MAX_TABLE_ROWS", 2)
    swipes = [(0, "A", "enter"), (1, "A", "enter"), (61, "B", "exit"), (9000, "A", "exit")]
    text = "time,station,action\n" + "".join(f"{START_MS + m * MINUTE_MS},{s},{a}\n" for m, s, a in swipes)
    rows, _ = count_file(tmp_path, text, "30min")
    assert [((time - START_MS) // MINUTE_MS, *rest) for time, *rest in rows] == [
        (0, "A", 2, 0),
        (30, "A", 0, 0),
        (60, "A", 0, 0),
        (60, "B", 0, 1),
        (9000, "A", 0, 1),
        (9000, "B", 0, 0),
    ]


@pytest.mark.parametrize(
    ("timezone", "step", "local_time", "expected"),
    [
        ("Asia/Kolkata", "1h", "2027-01-04 13:40", "2027-01-04T13:00+05:30"),
        ("Europe/Berlin", "24h", "2027-01-04 23:40", "2027-01-04T00:00+01:00"),
        ("Europe/Berlin", "24h", "2027-07-04 00:10", "2027-07-04T00:00+02:00"),
        ("Europe/Berlin", "24h", "2027-10-31 23:40", "2027-10-31T00:00+02:00"),
        ("Europe/Berlin", "6h", "2027-01-04 11:59", "2027-01-04T06:00+01:00"),
        ("America/Santiago", "24h", "2026-09-06 12:00", "2026-09-06T01:00-03:00"),
    ],
)
def test_steps_are_aligned_to_local_midnight(tmp_path, timezone, step, local_time, expected):
    rows, _ = count_file(tmp_path, format_entries([local_time]), step, timezone)
    assert rows == [(parse_epoch_ms(expected), "A", 1, 0)]


@pytest.mark.parametrize("step_minutes", [15, 40, 60, 90, 120, 1440])
@pytest.mark.parametrize("day", ["2027-03-27", "2027-10-30"])
def test_each_time_is_within_its_step_across_a_clock_change(step_minutes, day):
    steps = LocalSteps(step_minutes * MINUTE_MS, "Europe/Berlin")
    times = parse_epoch_ms(f"{day}T00:00Z") + np.arange(0, 2 * DAY_MS, MINUTE_MS)
    indices = steps.get_indices(times)
    assert (steps.get_start_times(indices) <= times).all() and (
        times < steps.get_start_times(indices + 1)
    ).all()


@pytest.mark.parametrize("day", [0, 2])
def test_feed_outage_is_missing_and_night_is_zero(tmp_path, day):
    start_ms = day * DAY_MS + 8 * HOUR_MS
    text = format_entries(make_service_times(start_ms, start_ms + 10 * HOUR_MS))
    rows, report = count_file(tmp_path, text, "1h")
    assert {(time - START_MS) // HOUR_MS: entries for time, _, entries, _ in rows} == {
        hour: 60 if 5 <= hour % 24 < 23 else 0 for hour in range(5, 95) if not 8 <= hour - 24 * day < 18
    }
    assert "10 steps are missing" in report


def test_step_that_an_outage_covers_in_part_is_missing(tmp_path):
    text = format_entries(make_service_times(2 * DAY_MS + 8 * HOUR_MS, 2 * DAY_MS + 18 * HOUR_MS))
    rows, _ = count_file(tmp_path, text, "24h")
    assert [(format_rfc3339([row[0]])[0][:10], row[2]) for row in rows] == [
        (f"2027-01-0{day}", 1080) for day in (4, 5, 7)
    ]


def test_counts_do_not_depend_on_batch_boundaries():
    times = make_service_times(DAY_MS + 500 * MINUTE_MS, DAY_MS + 800 * MINUTE_MS)
    stations = np.where(times > times[2000], "B", "A")
    swipes = pa.table({"time": times, "station": stations, "action": ["exit"] * len(times)})
    whole, split = (
        pa.concat_tables(count_swipes(counting.SwipeCounter(HOUR_MS, "UTC"), tables))
        for tables in ([swipes], [swipes[start : start + 37] for start in range(0, len(swipes), 37)])
    )
    assert whole.equals(split) and len(whole) > 90


def test_repeated_swipe_counts_once_unless_it_has_no_card(tmp_path):
    text = "card,time,station,action\n" + "".join(
        f"{card},{START_MS},A,enter\n" for card in ("a", "a", "b", "", "")
    )
    rows, report = count_file(tmp_path, text, "1h")
    assert rows == [(START_MS, "A", 4, 0)] and "1 swipes repeat" in report
