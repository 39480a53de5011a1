import numpy as np
import pytest

from cityahead.operators.evaluation import combine_scores
from cityahead.operators.events import HOUR_MS, EventBatch
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.sensor.simulation import DOWNWIND, UPWIND, WEATHER_SERVICE
from cityahead.operators.timeseries.covariates import is_future_covariate
from tests.driver import get_entries, load_bundled_model, run_operator, simulation
from tests.timeseries.support import WindowHarness, convert_nan, get_quantiles, make_rows, replace_values


def get_future_values(harness, name, sample):
    return convert_nan(harness.get_covariates(name, sample))


def test_the_newest_forecast_issued_in_time_is_used():
    forecasts = [
        ("A", 3, 10, None, 0),
        ("A", 3, 30, None, 2.5),
        ("A", 3, 20, None, 2),
        ("A", 4, 40, None, 2.1),
    ]
    harness = WindowHarness().send_rows([*forecasts, *make_rows("A", range(4))]).end_input()
    assert [get_future_values(harness, "A", sample) for sample in (1, 2, 3)] == [
        [None, 10],
        [20, None],
        [40, None],
    ]
    assert harness.get_context("A") == [1] * 4


def test_a_sensor_without_its_own_forecast_takes_the_mean_of_the_others():
    harness = (
        WindowHarness()
        .send_rows([("A", 1, 10, None, 0), ("airport", 1, 20, None, 0), *make_rows("AB", [0])])
        .end_input()
    )
    assert harness.samples[0][0].entities == ["A", "B"]
    assert (get_future_values(harness, "A", 0)[0], get_future_values(harness, "B", 0)[0]) == (10, 15)


def test_forecasts_are_bounded_in_lead_and_dropped_once_past():
    harness = WindowHarness().send_rows([("A", 800, 1, 1, 0), ("A", 3, 1, 1, 0)]).restart_operator()
    assert harness.causes == ["time_jump"] and get_entries(harness.changelog, "outlooks")
    assert not get_entries(
        harness.send_rows(make_rows("A", range(9))).restart_operator().changelog, "outlooks"
    )


def test_weather_forecasts_help():
    city = simulation("sensor")

    def compute_error(events):
        scores = combine_scores(
            run_operator(load_bundled_model("sensor"), [events], prediction_start_ms=city.live_from).scores,
            by_horizon=False,
        )
        return next(score.model["mae"] for score in scores if score.channel == "pm25")

    assert compute_error(city.events) < 0.8 * compute_error(
        city.events.take(~is_future_covariate(city.events))
    )


def test_a_forecast_issued_later_is_not_used_earlier_even_if_it_comes_first():
    city = simulation("sensor")
    events = city.events.take(city.events.available_time < city.live_from + 10 * HOUR_MS)
    issued = city.live_from + 5 * HOUR_MS
    rows = events["issued"] == issued
    early = EventBatch.concatenate(
        [replace_values(events, rows, wind_speed=12).take(rows), events.take(~rows)]
    )
    actual, expected = (
        run_operator(load_bundled_model("sensor"), [e], prediction_start_ms=city.live_from).predictions
        for e in (early, events)
    )
    assert set(events["sensor"][rows]) == {WEATHER_SERVICE}
    for one, other in zip(actual, expected, strict=True):
        assert np.allclose(get_quantiles(one), get_quantiles(other), atol=0.011) == (
            parse_epoch_ms(one.time) < issued
        )


def test_smoke_upwind_is_named_as_the_cause():
    city = simulation("sensor")
    for hours in (4, 30, 55):
        now = city.live_from + hours * HOUR_MS
        events = city.events.take(city.events.available_time <= now)
        events["pm25"][(events["sensor"] == UPWIND) & (events["time"] >= now - HOUR_MS)] += 60
        explanations = run_operator(
            load_bundled_model("sensor"), [events], prediction_start_ms=now, explain=1
        ).explanations
        [cause] = [e.factors[0] for e in explanations if e.entity == DOWNWIND]
        assert (cause.entity, cause.channel) == (UPWIND, "pm25") and cause.effect > 5


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_a_new_sensors_forecast_scales_with_its_readings(scale):
    city = simulation("sensor")
    events = city.events.take(city.events.available_time <= city.live_from)
    rows = events["sensor"] == DOWNWIND

    def predict_scaled(factor):
        scaled = replace_values(events, rows, sensor="new", pm25=events["pm25"][rows] * factor)
        [actual] = [
            p
            for p in run_operator(
                load_bundled_model("sensor"), [scaled], prediction_start_ms=city.live_from
            ).predictions
            if p.entity == "new"
        ]
        return get_quantiles(actual)[:, 0] / factor

    np.testing.assert_allclose(predict_scaled(scale), predict_scaled(1), rtol=5e-3)
