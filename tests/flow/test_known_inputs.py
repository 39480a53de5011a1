"""Events with `issued` in the flow job: closures, weather and crowds."""

import json

import numpy as np
import pytest

from cityahead.operators.events import ABSENT_TIME, DAY_MS, HOUR_MS, EventBatch
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.recordings.batches import to_event_dicts
from tests.driver import (
    CRASH,
    assert_close,
    cli,
    load_bundled_model,
    read_jsonl,
    run_operator,
    simulation,
)
from tests.timeseries.support import WindowHarness, convert_nan, get_quantiles, make_rows, replace_values

STATION = "Airport"


def add_columns(events, **defaults):
    columns = {name: np.full(len(events), value) for name, value in defaults.items()}
    return EventBatch.from_columns(**columns | events.columns)


def make_closure():
    """Return the events of a day on which `STATION` is closed for 8 hours, those rows, and the notices."""
    city = simulation("flow")
    events = city.events.take(np.abs(city.events["time"] - city.live_from) <= 1.5 * DAY_MS)
    events = add_columns(events, issued=ABSENT_TIME, closed=np.nan)
    hours = (events["time"] - city.live_from) / HOUR_MS
    is_closed = (events["station"] == STATION) & (hours >= 1) & (hours < 9)
    notices = replace_values(
        events, is_closed, issued=city.live_from, closed=1, pickups=np.nan, dropoffs=np.nan
    )
    return replace_values(events, is_closed, pickups=0, dropoffs=0), is_closed, notices.take(is_closed)


def predict_station(steps):
    start_ms = simulation("flow").live_from
    output = run_operator(load_bundled_model("flow"), steps, prediction_start_ms=start_ms)
    assert not output.dead_letters
    assert all("closed" not in p.quality for p in output.predictions if p.entity != STATION)
    return {
        (parse_epoch_ms(p.time) - start_ms) / HOUR_MS: p for p in output.predictions if p.entity == STATION
    }


def test_a_closed_station_is_forecast_as_zero_and_reopens_as_usual():
    events, is_closed, notices = make_closure()
    actual = predict_station([EventBatch.concatenate([notices, events]).sort_by_time()])
    expected = predict_station([events.take(~is_closed)])
    assert actual[0].quality == ["closed"] and actual[24].quality == []
    assert get_quantiles(actual[0])[..., 0].all() and not get_quantiles(actual[0])[..., 1:].any()
    assert not get_quantiles(actual[8])[..., 0].any()
    assert actual[8].forecast["pickups"][1] == pytest.approx(actual[32].forecast["pickups"][1], rel=0.5)
    for hour in (9, 24):
        assert get_quantiles(actual[hour]) == pytest.approx(get_quantiles(expected[hour]), rel=0.05)


def test_closures_do_not_depend_on_batches_or_restarts():
    events, _, notices = make_closure()
    # The notices arrive four hours after their `issued`.
    split = np.searchsorted(events["time"], notices["issued"][0] + 4 * HOUR_MS)
    events = EventBatch.concatenate([events.take(slice(split)), notices, events.take(slice(split, None))])
    parts = [events.take(rows) for rows in np.array_split(np.arange(len(events)), 23)]
    actual, expected = predict_station([*parts[:13], CRASH, *parts[13:]]), predict_station([events])
    assert expected[2].quality == [] and expected[5].quality == ["closed"]
    assert_close(actual, expected, tolerance=0.011)


@pytest.mark.parametrize("repo", [["--repo", BUNDLED_REPOSITORY], []])
def test_closed_is_read_from_a_file_under_every_model(tmp_path, repo):
    events, _, notices = make_closure()
    now = int(notices["issued"][0])
    rows = to_event_dicts(EventBatch.concatenate([events.take(events["time"] <= now), notices]))
    (path := tmp_path / "events.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    cli("replay", "flow", path, *repo, "--from", format_rfc3339([now])[0], "--out", tmp_path / "out")
    for prediction in read_jsonl(tmp_path / "out" / "predictions.jsonl"):
        assert prediction["high"].keys() == {"pickups", "dropoffs"}
        assert any(prediction["high"]["pickups"][1:]) == (prediction["entity"] != STATION)


def test_closed_on_an_observation_keeps_it_out_of_the_profile():
    events, is_closed, _ = make_closure()
    actual = predict_station([replace_values(events, is_closed, closed=1)])
    expected = predict_station([events.take(~is_closed)])
    assert actual[3].quality == ["closed"]
    assert get_quantiles(actual[24]) == pytest.approx(get_quantiles(expected[24]), rel=0.05)


def test_a_stations_covariate_is_its_own_and_any_other_name_serves_all():
    covariates = [("A", 1, 5000, None, 0), ("Weather", 1, None, -3, 0), ("B", 1, None, 4, 0)]
    [(samples, _)] = WindowHarness("flow").send_rows([*covariates, *make_rows("AB", [0])]).end_input().samples
    values = samples.get_known_values(["a", "b"], 0, 1)[0, 0]
    assert list(map(convert_nan, values)) == [[5000, -3], [None, 4]]


@pytest.mark.parametrize("job", ["flow", "sensor"])
def test_a_covariate_that_the_model_cannot_read_is_a_dead_letter_and_no_observation(job):
    harness = WindowHarness(job, facts={"outlook": ["b"]})
    harness.send_rows([("A", 0, 1, 1), ("A", 0, 7, None, 0), ("A", 1, 7, 7, 0)]).end_input()
    assert harness.causes == ["invalid"] and harness.hours == [0] and harness.get_context("A")[-1] == 1
