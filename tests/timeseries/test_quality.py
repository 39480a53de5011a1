"""Stuck runs, spikes, the other `quality` flags, and negative forecasts."""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pytest

import cityahead
from cityahead.operators.events import DAY_MS, HOUR_MS, EventBatch
from cityahead.operators.timeseries.faults import find_spikes, find_stuck_steps, mask_faults
from tests.driver import CRASH, assert_close, load_bundled_model, run_operator, simulation
from tests.pretrained.series import load_pretrained, make_series
from tests.timeseries.support import ENTITY_FIELDS, get_quantiles, replace_values

for_both_jobs = pytest.mark.parametrize("job", ["flow", "sensor"])
CHANNELS = {"flow": "pickups", "sensor": "pm25"}


class Scenario:
    """The simulated city up to the evening, in which the first entity can be given other values."""

    def __init__(self, job):
        city, self.job, self.model = simulation(job), job, load_bundled_model(job)
        self.now, self.name = city.live_from + 11 * HOUR_MS, self.model.metadata.stations[0]
        self.events = city.events.take(city.events.available_time <= self.now)

    def select_rows(self, first_age, last_age=0):
        ages = (self.now - self.events["time"]) // self.model.metadata.step_ms
        return (self.events[ENTITY_FIELDS[self.job]] == self.name) & (last_age <= ages) & (ages <= first_age)

    def set_values(self, rows, value):
        return replace_values(self.events, rows, **{CHANNELS[self.job]: value})

    def predict_all(self, events):
        return run_operator(self.model, [events], prediction_start_ms=self.now).predictions

    def predict_entity(self, events):
        return next(p for p in self.predict_all(events) if p.entity == self.name)


@for_both_jobs
def test_healthy_input_has_no_flags(job):
    city = simulation(job)
    events = city.events.take(city.events.available_time <= city.live_from + DAY_MS)
    for p in run_operator(load_bundled_model(job), [events], prediction_start_ms=city.live_from).predictions:
        assert p.quality == (["stale"] if None in p.observed.values() else [])


@for_both_jobs
@pytest.mark.parametrize("step_count", [10, 72])
def test_a_stuck_entity_is_forecast_from_its_neighbours(job, step_count):
    scenario, channel = Scenario(job), CHANNELS[job]
    actual = scenario.predict_entity(scenario.set_values(scenario.select_rows(step_count - 1), 3))
    expected = scenario.predict_entity(scenario.events)
    assert actual.quality == ["stuck"] and actual.observed[channel] == 3
    assert actual.coverage < expected.coverage - 0.1
    assert np.mean(actual.forecast[channel]) == pytest.approx(np.mean(expected.forecast[channel]), rel=0.3)


@for_both_jobs
@pytest.mark.parametrize(("first_age", "last_age"), [(0, 0), (1, 0), (7, 7)])
def test_a_spike_is_treated_as_missing(job, first_age, last_age):
    scenario = Scenario(job)
    rows = scenario.select_rows(first_age, last_age)
    actual, expected = (scenario.predict_all(scenario.set_values(rows, value)) for value in (9999, np.nan))
    assert [p.entity for p in actual if "spike" in p.quality] == [scenario.name]
    for one, other in zip(actual, expected, strict=True):
        assert one.coverage == other.coverage
        assert get_quantiles(one) == pytest.approx(get_quantiles(other), abs=0.011)


@for_both_jobs
def test_repairs_do_not_depend_on_batches_or_restarts(job):
    scenario = Scenario(job)
    events = scenario.set_values(scenario.select_rows(14, 3), 3)
    events = replace_values(events, scenario.select_rows(1, 1), **{CHANNELS[job]: 9999})
    start_ms = scenario.now - 16 * scenario.model.metadata.step_ms
    splits = np.arange(np.searchsorted(events.available_time, start_ms), len(events), 61)
    parts = [events.take(rows) for rows in np.split(np.arange(len(events)), splits)]
    actual, expected = (
        run_operator(scenario.model, steps, prediction_start_ms=start_ms).predictions
        for steps in ([*parts[:3], CRASH, *parts[3:]], [events])
    )
    assert {"stuck", "spike"} <= {flag for p in expected for flag in p.quality}
    assert_close(actual, expected, tolerance=0.011)


@for_both_jobs
def test_missing_and_replaced_values_are_flagged(job):
    scenario = Scenario(job)
    assert scenario.predict_entity(scenario.events.take(~scenario.select_rows(0))).quality == ["stale"]
    rows = scenario.select_rows(2, 2)
    for changed, quality in ((scenario.set_values(rows, 21.5), ["conflicting"]), (scenario.events, [])):
        events = EventBatch.concatenate([scenario.events, changed.take(rows)])
        assert scenario.predict_entity(events).quality == quality


def make_history(entity_count=4):
    """Return two weeks of hourly values [steps, entities] with a daily cycle around 50."""
    rng = np.random.default_rng(0)
    return 50 + 30 * np.sin(np.arange(336)[:, None] * np.pi / 12) + rng.normal(0, 3, (336, entity_count))


def test_episodes_and_surges_are_no_spikes():
    shared, rising, surge = make_history(), make_history(), make_history().round()
    shared[-1], rising[-2:, 0], surge[-1, 0] = [900, 800, 950, 700], [300, 1500], 400
    assert not len(find_spikes(shared, 0, is_count=False))
    assert not len(find_spikes(rising, 0, is_count=False))
    assert not len(find_spikes(surge, 0, is_count=True))


def test_nights_of_zeros_dry_spells_and_detection_limits_are_not_stuck():
    nights, limit = (make_history().round() - 45).clip(0), make_history().clip(35)
    rainfall = make_history() * (np.random.default_rng(0).random((336, 4)) < 0.05)
    for values, is_count in ((nights, True), (nights, False), (limit, False), (rainfall, False)):
        assert not len(find_stuck_steps(values, 0, is_count)[0])


@pytest.mark.parametrize("value", [0, 3])
def test_the_estimate_keeps_a_sensors_own_level_and_spans_gaps(value):
    values = make_history() * [10, 1, 1, 1]
    expected = values[-30:, 0].copy()
    values[-30:, 0], values[-3, 0] = value, np.nan
    steps, estimates = find_stuck_steps(values, 0, is_count=False)
    assert len(steps) == 29 and estimates == pytest.approx(expected[steps - 306], abs=100)


def test_faults_of_a_lone_series_are_masked():
    values = make_history(2)
    values[100:130, 0], values[200, 1] = 3, -5000
    mask_faults(values, is_count=False)
    assert np.argwhere(np.isnan(values)).tolist() == [*([step, 0] for step in range(100, 130)), [200, 1]]


def test_only_a_channel_that_has_been_negative_gets_negative_forecasts():
    scenario = Scenario("sensor")

    async def shift_forecasts(inputs):
        return {"forecast": (await scenario.model.infer(inputs))["forecast"] - 1000}

    metadata = scenario.model.metadata
    metadata = msgspec.structs.replace(metadata, facts=metadata.facts | {"signed_channels": ["wind_speed"]})
    model = replace(scenario.model, metadata=metadata, run=shift_forecasts)
    events = replace_values(scenario.events, scenario.select_rows(200, 200), temperature=-0.5)
    for p in run_operator(
        model, [events], prediction_start_ms=scenario.now, quantile_levels=(0.01,)
    ).predictions:
        for series in (p.low, p.forecast, p.high, {name: q["0.01"] for name, q in p.quantiles.items()}):
            assert {name for name, values in series.items() if min(values) < 0} == {
                "temperature",
                "wind_speed",
            }


@for_both_jobs
def test_the_pretrained_model_gets_the_same_repairs(job):
    events = make_series(job, hours=144, names=("North", "South", "West"))
    now, is_north = int(events["time"][-1]), events[ENTITY_FIELDS[job]] == "North"
    ages = (now - events["time"]) // HOUR_MS
    faulty = replace_values(events, is_north & (ages < 30), boardings=3)
    faulty = replace_values(faulty, is_north & np.isin(ages, [0, 48]), Ausstiege=9999)
    actual, expected = (
        run_operator(load_pretrained(job), [batch], prediction_start_ms=now, keeps_history=True)
        for batch in (faulty, events)
    )
    actual, expected = actual.predictions[0], expected.predictions[0]
    assert actual.quality == ["stuck", "spike"] and expected.quality == []
    for channel, values in expected.forecast.items():
        assert np.abs(np.subtract(actual.forecast[channel], values)).mean() < 0.1 * np.mean(values)


def test_the_forecast_function_ignores_a_spike():
    events = make_series(names=("North",))
    table = pa.table(
        {"station": events["station"], "time": pa.array(events["time"], pa.timestamp("ms", "UTC"))}
    )
    table = table.append_column("boardings", [np.append(events["boardings"][:-1], 9999)])
    assert max(cityahead.forecast(table, horizon=24, timezone="UTC")["forecast"].to_pylist()) < 150


def test_first_ferry_after_a_short_night_is_no_spike():
    night = np.array([4, 8, 6, 2, 3, 3, 4, 6, 7, 7, 5], np.float32)
    assert not len(find_spikes(np.append(night, 234)[:, None], 0, is_count=True))
    assert find_spikes(np.append(np.tile(night, 5), 234)[:, None], 0, is_count=True).tolist() == [55]
