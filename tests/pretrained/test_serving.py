"""`replay` and `run` without a model repository."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import cityahead
from cityahead.errors import CityaheadError
from cityahead.operators.durations import format_duration
from cityahead.operators.events import HOUR_MS, MINUTE_MS, EventBatch
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from tests.driver import (
    assert_close,
    cli,
    get_cli_error,
    load_bundled_model,
    read_jsonl,
    run_operator,
    simulation,
    write_recording,
)
from tests.pretrained.series import START_MS, load_pretrained, make_series


@pytest.mark.parametrize("job", ["flow", "sensor"])
def test_replay_gives_the_forecasts_of_the_forecast_command(job, tmp_path):
    path = write_recording(make_series(job, hours=15 * 24), tmp_path / "events.parquet")
    [last_time] = format_rfc3339([START_MS + (15 * 24 - 1) * HOUR_MS])
    options = {"timezone": "Europe/Lisbon", "holidays": "PT", "horizon": "2d", "quantiles": [0.95]}
    cityahead.replay(job, path, tmp_path / "out", start=last_time, **options)
    predictions = read_jsonl(tmp_path / "out/predictions.jsonl")
    assert [(p["entity"], p["model"], p["version"], p["step"]) for p in predictions] == [
        (name, "pretrained", 0, 3600) for name in ("North", "South")
    ]
    expected = cityahead.forecast(path, **options).to_pydict()
    series = list(zip(expected["entity"], expected["channel"], strict=True))[::48]
    for prediction in predictions:
        prediction["q0.95"] = {channel: levels["0.95"] for channel, levels in prediction["quantiles"].items()}
    for column in ("forecast", "low", "high", "q0.95"):
        values = {p["entity"]: p[column] for p in predictions}
        actual = [value for entity, channel in series for value in values[entity][channel]]
        assert actual == pytest.approx(expected[column], abs=0.011)


def test_flags_set_the_step_and_a_horizon_of_1024_steps(tmp_path):
    events = make_series(hours=3, names=["North"], step_ms=15 * MINUTE_MS)
    flags = "--step", "1h", "--horizon", 1024, "--quantiles", "0.05,0.95", "--parquet"
    cli("replay", "flow", write_recording(events, tmp_path / "events.parquet"), "--out", tmp_path, *flags)
    [prediction] = pq.read_table(tmp_path / "predictions.parquet").to_pylist(maps_as_pydicts="strict")
    assert prediction["observed"]["boardings"] == events["boardings"][-4:].sum()
    quantiles = prediction["quantiles"]["boardings"]
    bounds = [quantiles["0.05"], *(prediction[name]["boardings"] for name in ("low", "forecast", "high"))]
    assert np.shape(bounds) == (4, 1024)
    assert (np.diff([*bounds, quantiles["0.95"]], axis=0) >= 0).all()


@pytest.mark.parametrize("job", ["destination", "motion"])
def test_other_jobs_replay_with_their_bundled_model(job, tmp_path):
    path = write_recording(simulation(job).events.take(slice(300)), tmp_path / "events.parquet")
    result = cli("replay", job, path, "--out", tmp_path, "--parquet")
    assert ("timezone is not set" in result.err) == (job == "destination")
    predictions = pq.read_table(tmp_path / "predictions.parquet", columns=["model", "version"]).to_pylist()
    assert {tuple(prediction.values()) for prediction in predictions} == {("pretrained", 0)}


MIXED_EVENTS = EventBatch.concatenate(
    [make_series(hours=24, step_ms=15 * MINUTE_MS), make_series(hours=24, names=["East"])]
)


@pytest.mark.parametrize(
    ("events", "flags", "expected"),
    [
        (make_series(hours=1), [], "too short: no station or sensor has values at two different times"),
        (make_series(hours=2), [], "too short: a series needs values in at least 3 steps of 1h"),
        (MIXED_EVENTS, [], "mixed steps: the step is 15min, but East has a row every 1h"),
        (make_series(), ["--timezone", "Europe/Lisboa"], "'Europe/Lisboa'"),
        (make_series(), ["--horizon", "7w"], "1,176 steps of 1h, and the limit is 1,024"),
        (make_series(), ["--quantiles", "95"], "strictly between 0 and 1"),
        (make_series(), ["--horizon", 13, "--repo", BUNDLED_REPOSITORY], "train with --set horizon=13"),
        (make_series(), ["--step", "2h", "--repo", BUNDLED_REPOSITORY], "was trained at a step of"),
    ],
)
def test_invalid_input_names_the_cause(events, flags, expected, tmp_path):
    path = write_recording(events, tmp_path / "events.parquet")
    assert expected in get_cli_error("replay", "flow", path, "--out", tmp_path, *flags)
    assert not (tmp_path / "predictions.jsonl").exists()


def test_a_slower_sensor_is_forecast_at_the_step_of_the_others(tmp_path):
    slower = make_series("sensor", hours=20, names=["East"], step_ms=2 * HOUR_MS)
    events = EventBatch.concatenate([make_series("sensor", hours=20), slower])
    [start] = format_rfc3339([START_MS + 19 * HOUR_MS])
    cityahead.replay("sensor", write_recording(events, tmp_path / "events.parquet"), tmp_path, start=start)
    steps = {p["entity"]: p["step"] for p in read_jsonl(tmp_path / "predictions.jsonl")}
    assert steps == {"East": 3600, "North": 3600, "South": 3600}


def test_an_explanation_gives_the_effect_of_erasing_each_span():
    events = make_series(hours=9 * 24, names=["North"])
    events["boardings"][-3:] += 40
    options = {"prediction_start_ms": int(events["time"][-1]), "keeps_history": True}
    output = run_operator(load_pretrained(), [events], explain=1, **options)
    [prediction], [explanation] = output.predictions, output.explanations
    assert len(explanation.factors) == 4
    [factor] = [factor for factor in explanation.factors if factor.label.endswith("24 h to 7 days ago")]
    is_erased = (events["time"] >= parse_epoch_ms(factor.start)) & (
        events["time"] < parse_epoch_ms(factor.end)
    )
    [without] = run_operator(load_pretrained(), [events.take(~is_erased)], **options).predictions
    shifts = np.subtract(prediction.forecast[factor.channel], without.forecast[factor.channel])
    assert abs(factor.effect) == pytest.approx(np.abs(shifts).mean(), abs=0.01) != 0


def test_a_trained_version_takes_over_the_state_of_the_pretrained_model():
    trained, events = load_bundled_model("flow"), simulation("flow").events
    step_ms, timezone = trained.metadata.step_ms, trained.metadata.timezone
    switch_ms = int(events["time"][0]) + 40 * step_ms
    events = events.take(events["time"] < switch_ms + 2 * step_ms)
    before, after = (events.take(mask) for mask in (events["time"] < switch_ms, events["time"] >= switch_ms))
    pretrained, changelog = load_pretrained(step=format_duration(step_ms), timezone=timezone), {}
    options = {"changelog": changelog, "prediction_start_ms": switch_ms - 2 * step_ms, "keeps_history": True}
    run_operator(pretrained, [before], flush=False, **options)
    output = run_operator(trained, [after], **options)
    assert {(p.model, p.version, p.coverage) for p in output.predictions} == {("trained", 1, 1.0)}
    assert {score.version for score in output.scores} == {0, 1}
    with pytest.raises(CityaheadError, match="set step and timezone to those"):
        run_operator(load_pretrained(step="2h"), [], **options)


@pytest.mark.parametrize("job", ["flow", "sensor"])
def test_forecast_with_a_repository_gives_the_replays_forecasts(job, tmp_path):
    events = simulation(job).events
    last_ms = int(events["time"][0]) + 40 * load_bundled_model(job).metadata.step_ms
    events = events.take((events["time"] <= last_ms) & (events.available_time == events["time"]))
    path, [last_time] = write_recording(events, tmp_path / "events.parquet"), format_rfc3339([last_ms])
    cityahead.replay(job, path, tmp_path, repo=BUNDLED_REPOSITORY, start=last_time, horizon=3)
    cli(
        "forecast", path, "--repo", BUNDLED_REPOSITORY, "--horizon", 3, "--out", tmp_path / "forecast.parquet"
    )
    actual = {}
    for row in pq.read_table(tmp_path / "forecast.parquet").to_pylist():
        actual.setdefault(row["entity"], {}).setdefault(row["channel"], []).append(row["forecast"])
    assert_close(
        actual, {p["entity"]: p["forecast"] for p in read_jsonl(tmp_path / "predictions.jsonl")}, 0.011
    )


def test_forecast_with_a_repository_rejects_another_step_and_other_channels(tmp_path):
    step_ms = load_bundled_model("flow").metadata.step_ms
    for events, expected in (
        (make_series(step_ms=2 * step_ms), f"trained at a step of {format_duration(step_ms)}"),
        (make_series(step_ms=step_ms), "the table has none of them"),
    ):
        with pytest.raises(CityaheadError, match=expected):
            cityahead.forecast(write_recording(events, tmp_path / "events.parquet"), repo=BUNDLED_REPOSITORY)


def test_a_worker_infers_the_step_keeps_it_across_a_restart_and_uses_triton(city, triton, tmp_path):
    events = make_series(hours=8)
    worker = city.start("run", "flow", "--triton", triton, "--horizon", "3h")
    worker.wait_until(lambda: "reading events to infer the step" in worker.output(), "the task to start")
    city.publish("flow", events)
    predictions = city.read_messages("flow.predictions", at_least=12)
    cityahead.replay("flow", write_recording(events, tmp_path / "events.parquet"), tmp_path, horizon=3)
    assert_close(predictions, read_jsonl(tmp_path / "predictions.jsonl"), 0.011)
    worker.terminate()

    later = make_series(hours=12, step_ms=15 * MINUTE_MS)
    city.publish("flow", later.take(later["time"] >= START_MS + 8 * HOUR_MS))
    city.start("run", "flow")
    assert {p["step"] for p in city.read_messages("flow.predictions", at_least=18)} == {3600}
