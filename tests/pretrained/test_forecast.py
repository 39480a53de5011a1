"""`cityahead.forecast` and the `forecast` command, with the bundled weights."""

import csv
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import cityahead
from cityahead.errors import CityaheadError
from cityahead.forecasting.diagnostics import ForecastWarning
from tests.driver import cli

pytestmark = pytest.mark.filterwarnings("error::cityahead.forecasting.diagnostics.ForecastWarning")

ZONE = "Europe/Lisbon"
END = datetime(2026, 6, 10, tzinfo=ZoneInfo(ZONE))  # A Wednesday, and a public holiday in Portugal.


def get_hourly_rate(time):
    peak = 400 * np.exp(-((time.hour - 8) ** 2) / 2) if time.weekday() < 5 else 0
    return 5 + 100 * (7 <= time.hour < 22) + peak


def make_rows(station="Central", step_count=24 * 21, minutes=60, end=END):
    rng = np.random.default_rng(0)
    times = [end.astimezone(UTC) - timedelta(minutes=minutes * index) for index in range(step_count, 0, -1)]
    rates = [get_hourly_rate(time.astimezone(ZoneInfo(ZONE))) * minutes / 60 for time in times]
    counts = rng.poisson(rates).tolist()
    return [
        {"station": station, "time": time, "riders": count} for time, count in zip(times, counts, strict=True)
    ]


def run_forecast(rows, horizon="24h", **options):
    return cityahead.forecast(pa.Table.from_pylist(rows), horizon, **{"timezone": ZONE} | options)


def compute_relative_error(result):
    expected = np.array([get_hourly_rate(time) for time in result["time"].to_pylist()])
    return np.abs(result["forecast"].to_numpy() - expected).sum() / expected.sum()


def test_week_ahead_forecast_follows_the_weekly_pattern():
    result = run_forecast(make_rows(), "7d", quantiles=[0.975, 0.025])
    assert result.column_names == ["entity", "channel", "time", "forecast", "low", "high", "q0.025", "q0.975"]
    assert len(result) == 168 and result["time"][0].as_py() == END
    assert compute_relative_error(result) < 0.08
    ordered = np.array([result[name] for name in ("q0.025", "low", "forecast", "high", "q0.975")])
    assert (np.diff(ordered, axis=0) >= 0).all() and ordered.min() >= 0


def test_peak_keeps_its_local_hour_across_a_clock_change():
    result = run_forecast(make_rows(end=END.replace(month=3, day=28)), "3d")
    assert compute_relative_error(result) < 0.1


def test_holiday_has_no_commuter_peak():
    workday, holiday = (
        run_forecast(make_rows(), holidays=code)["forecast"][8].as_py() for code in (None, "PT")
    )
    assert holiday < 250 and workday > 400


def test_daily_steps_stay_at_local_midnight_across_a_clock_change():
    times = [datetime(2026, 9, 1, tzinfo=ZoneInfo(ZONE)) + timedelta(days=day) for day in range(50)]
    result = run_forecast([{"sensor": "a", "time": time, "level": -2.5} for time in times], 10)
    assert result["time"].to_pylist() == [times[-1] + timedelta(days=day) for day in range(1, 11)]
    np.testing.assert_allclose(result["forecast"], -2.5, atol=1e-3)


def test_step_sums_counts_and_forecasts_an_incomplete_last_step():
    with pytest.warns(ForecastWarning, match="only part of the step"):
        result = run_forecast(make_rows(step_count=96 * 14, minutes=15)[:-2], step="1h")
    assert result["time"][0].as_py() == END - timedelta(hours=1)
    assert compute_relative_error(result) < 0.1


def test_step_averages_readings():
    rows = [{"sensor": "a", "time": row["time"], "level": 7.5} for row in make_rows(minutes=10)]
    np.testing.assert_allclose(run_forecast(rows, step="1h")["forecast"], 7.5, atol=1e-3)


def test_change_of_step_before_the_history_window_is_ignored():
    old_rows = make_rows(minutes=15, step_count=3000, end=END - timedelta(days=200))
    assert compute_relative_error(run_forecast(old_rows + make_rows())) < 0.08


def test_order_repeats_jitter_and_empty_rows_do_not_change_the_forecast():
    rows = make_rows()
    jittered = [
        row | {"time": row["time"] + timedelta(seconds=index % 7 - 3)} for index, row in enumerate(rows)
    ]
    empty_row = {"station": "Central", "time": END + timedelta(days=1), "riders": None}
    assert run_forecast([*jittered[::-1], *jittered[:30], empty_row]) == run_forecast(rows)


def test_stale_and_new_stations_are_reported():
    rows = make_rows() + make_rows("Late")[:-5] + make_rows("Closed")[:100] + make_rows("New")[-2:]
    with pytest.warns(ForecastWarning) as caught:
        result = run_forecast(rows, 2)
    assert [str(warning.message).rpartition(": ")[2] for warning in caught] == [
        "Closed (riders)",
        "New (riders)",
        "Late (riders)",
    ]
    assert result["entity"].to_pylist() == ["Central", "Central", "Late", "Late"]
    assert result["time"].to_pylist() == [END, END + timedelta(hours=1)] * 2


def test_local_times_with_a_repeated_hour_give_the_forecast_of_times_with_offsets():
    rows = make_rows(end=END.replace(month=10, day=27))
    local_rows = [row | {"time": f"{row['time'].astimezone(ZoneInfo(ZONE)):%F %T}"} for row in rows]
    assert run_forecast(local_rows) == run_forecast(rows)


def test_sources_of_a_station_add_up():
    rows = make_rows()
    gates = [row | {"source": gate, "riders": row["riders"] / 2} for row in rows for gate in ("east", "west")]
    assert run_forecast(gates) == run_forecast(rows)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (make_rows(step_count=1), {}, "history is too short"),
        (make_rows(step_count=2), {}, "too short: a series needs values in at least 3 steps of 1h"),
        (make_rows() + make_rows("Opera", 100, 15), {}, "mixed steps: the step is 1h, but Opera has rows at"),
        (make_rows(minutes=15) + make_rows("Opera", 50), {}, "mixed steps: .* Opera has a row every 1h"),
        (make_rows(), {"step": "15min"}, "mixed steps: .* Central has a row every 1h"),
        ([*make_rows(), make_rows()[0] | {"riders": 999}], {}, "repeat a .* riders=999 in row 505"),
        (make_rows(minutes=7 * 1440, step_count=9), {}, "7d apart, and the longest step is 1d"),
        (make_rows(), {"timezone": "Europe/Lisboa"}, "no time zone 'Europe/Lisboa'"),
        (make_rows(), {"horizon": "soon"}, "horizon must be a duration"),
        (make_rows(), {"horizon": "7w"}, "1,176 steps of 1h, and the limit is 1,024"),
        (make_rows(), {"step": "10s"}, "step must be a duration from 1min to 1d"),
        (make_rows(), {"quantiles": [95]}, "between 0 and 1"),
        ([{"stop": "a", "time": END, "riders": 1}], {}, "no column `station` or `sensor` among stop"),
        ([{"station": "a", "time": END, "state": "open"}], {}, "holds numbers to forecast"),
    ],
)
def test_invalid_input_names_its_cause(rows, options, message):
    with pytest.raises(CityaheadError, match=message):
        run_forecast(rows, **options)


def test_command_writes_csv_parquet_and_a_plot(tmp_path):
    rows = make_rows("=1+1") + make_rows("007")
    pa.csv.write_csv(pa.Table.from_pylist(rows), tmp_path / "counts.csv")
    arguments = ("forecast", tmp_path / "counts.csv", "--timezone", ZONE)
    cli(*arguments, "--out", tmp_path / "out.parquet", "--plot", tmp_path / "out.png")
    cli(*arguments, "--out", tmp_path / "out.csv")
    assert pa.parquet.read_table(tmp_path / "out.parquet") == run_forecast(rows)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert cli(*arguments).out == (tmp_path / "out.csv").read_text()
    written = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert {row["entity"] for row in written} == {"007", "'=1+1"}
    assert written[0]["time"] == "2026-06-10T00:00:00+01:00"
    assert "would overwrite" in cli(*arguments, "--out", tmp_path / "counts.csv", check=False).err


def test_command_applies_a_mapping_and_reports_invalid_rows(tmp_path):
    lines = ["time;North;South", *(f"2026-06-09 {hour:02}:00;{hour};-1" for hour in range(24)), "later;1;1"]
    (tmp_path / "wide.csv").write_text("\n".join(lines))
    (tmp_path / "wide.toml").write_text(
        f'job = "flow"\ntimezone = "{ZONE}"\nmissing = [-1]\nwide.channel = "people"'
    )
    result = cli("forecast", tmp_path / "wide.csv", "--mapping", tmp_path / "wide.toml", "--horizon", 1)
    assert result.out.splitlines()[1].startswith('"North","people","2026-06-10T00:00:00+01:00"')
    assert "warning: skipped invalid rows" in result.err and "row 26" in result.err


def test_package_imports_lazily_and_forecasts_without_torch():
    script = (
        "import sys, cityahead; assert 'numpy' not in sys.modules; cityahead.forecast; "
        "assert not {'torch', 'faust', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
