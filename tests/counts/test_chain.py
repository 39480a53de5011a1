"""From swipes to counts, forecasts and alerts: in a replay, and on Kafka."""

import pyarrow.parquet

from cityahead import forecast
from cityahead.operators.city import TIMEZONE
from cityahead.operators.events import DAY_MS, HOUR_MS
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from tests.alerts.support import make_rule, write_settings
from tests.driver import assert_close, cli, get_cli_error, read_jsonl, simulation, write_recording


def write_swipes(directory):
    """Return three stations' swipes up to an evening's peak, their recording, and the last closed hour."""
    city = simulation("destination")
    events, end_ms = city.events, (city.events["time"][-1] // HOUR_MS - 5) * HOUR_MS
    is_selected = (events["time"] > end_ms - DAY_MS) & (events["time"] < end_ms + 0.9 * HOUR_MS)
    events = events.take(is_selected & (events["station"] <= sorted(set(events["station"]))[2]))
    return events, write_recording(events, directory / "swipes.parquet"), end_ms - HOUR_MS


def test_worker_counts_as_import_does_and_alerts_as_a_replay_does(city, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events, recording, last_ms = write_swipes(tmp_path)
    rule = make_rule("threshold", channel="entries", above=5, within="2h")
    write_settings(tmp_path, [rule])
    zone, [last_time] = ("--timezone", TIMEZONE), format_rfc3339([last_ms])
    cli(
        "import", "table", recording, "--job", "destination", "--count", "1h", *zone, "--out", "flows.parquet"
    )
    cli("replay", "flow", recording, "--count", "1h", *zone, "--out", "out")
    city.publish("destination", events)
    city.start("run", "counts", "flow", "--step", "1h", *zone, grace_ms=1000)

    flows = pyarrow.parquet.read_table("flows.parquet").to_pylist()
    expected = [row | {"time": round(row["time"].timestamp() * 1000)} for row in flows]
    expected = [row for row in expected if row["time"] <= last_ms]
    actual = [
        row | {"time": parse_epoch_ms(row["time"])}
        for row in city.read_messages("station-flows", len(expected))
    ]
    assert len(actual) == len(expected) and all(row in actual for row in expected)
    for output in ("predictions", "alerts"):
        expected = [m for m in read_jsonl(tmp_path / "out" / f"{output}.jsonl") if m["time"] <= last_time]
        actual = city.read_messages(f"flow.{output}", len(expected))
        assert expected
        assert_close(sorted(actual, key=lambda m: (m["time"], m["entity"])), expected, tolerance=0.011)


def test_forecast_of_swipes_is_that_of_their_imported_counts(tmp_path):
    recording, flows, zone = write_swipes(tmp_path)[1], tmp_path / "flows.parquet", ("--timezone", TIMEZONE)
    cli("import", "table", recording, "--job", "destination", "--count", "1h", *zone, "--out", flows)
    assert cli("forecast", recording, "--count", "1h", *zone).out == cli("forecast", flows, *zone).out
    table = pyarrow.parquet.read_table(recording)
    assert forecast(table, count="1h", timezone=TIMEZONE) == forecast(flows, timezone=TIMEZONE)


def test_count_needs_a_step_the_flow_job_and_a_model_of_its_channels(tmp_path, monkeypatch):
    monkeypatch.setattr("cityahead.pipeline.logs.configure_logs", lambda level: None)
    arguments = write_swipes(tmp_path)[1], "--out", tmp_path, "--count", "30min"
    assert "pass --step" in get_cli_error("run", "counts")
    assert "takes the job flow" in get_cli_error("replay", "sensor", *arguments)
    assert "the model reads pickups" in get_cli_error(
        "replay", "flow", *arguments, "--repo", BUNDLED_REPOSITORY
    )
