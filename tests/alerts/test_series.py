"""The three kinds of rule on given forecasts, with a restart before every step."""

from math import nan
from statistics import NormalDist

import pytest

from cityahead.operators.events import HOUR_MS
from tests.alerts.support import SeriesHarness, make_rule


@pytest.mark.parametrize("median", [85, 95, 100, 112])
@pytest.mark.parametrize("direction", ["above", "below"])
def test_probability_of_one_step_is_that_of_the_forecast_distribution(direction, median):
    rule = make_rule("threshold", probability=0.01, **{direction: 100})
    [alert] = SeriesHarness(rule).close_step(100, median).alerts
    below = NormalDist(median, 10).cdf(100)
    assert alert.probability == pytest.approx(below if direction == "below" else 1 - below, abs=0.006)


def test_probability_grows_with_within_and_less_for_the_correlated_errors_of_sensors():
    def get_probability(job, within):
        rule = make_rule("threshold", job=job, above=110, within=within, probability=0.01)
        return SeriesHarness(rule).close_step(100, 100).alerts[0].probability

    single = get_probability("flow", "1h")
    assert single < get_probability("sensor", "4h") < get_probability("flow", "4h") <= 4 * single


def test_episode_is_raised_once_and_cleared_once_while_the_probability_oscillates():
    medians = [50, 105, 99, 104, 98, 50, 103, 50, 50, 50, 105]
    harness = SeriesHarness(make_rule("threshold", above=100, probability=0.6))
    harness.close_steps([50] * len(medians), medians)
    assert harness.changes == [(1, "raised"), (8, "cleared"), (10, "raised")]
    first, cleared, second = harness.alerts
    assert first.id == cleared.id != second.id
    assert first.message == "x: 69% probability of a above 100 within 1h."
    assert [(score.outcome, score.alert) for score in harness.scores] == [("false_alarm", first.id)]


def test_hit_has_its_lead_time_and_the_episode_lasts_while_the_limit_is_passed():
    harness = SeriesHarness(make_rule("threshold", above=100, within="3h"))
    harness.close_steps([50, 50, 120, 50, 120, 120, 120, 50, 50], [[50, 150, 50, 50], 150, 150, *[50] * 6])
    assert harness.changes == [(0, "raised"), (8, "cleared")]
    assert [(score.outcome, score.lead_time) for score in harness.scores] == [("hit", 2 * HOUR_MS / 1000)]


def test_exceedance_before_its_alert_is_one_miss_even_across_a_missing_value():
    harness = SeriesHarness(make_rule("threshold", above=100))
    harness.close_steps([50, 120, nan, 120, 50, 50], [50, 150, 150, 150, 50, 50])
    assert harness.changes == [(1, "raised"), (5, "cleared")]
    assert [score.outcome for score in harness.scores] == ["miss"]


def test_limits_apply_per_entity_with_an_optional_default():
    rules = [
        make_rule("threshold", name="listed", limits={"x": 100, "y": 200}),
        make_rule("threshold", name="default", limits={"x": 200}, above=100),
        make_rule("threshold", name="lower", limits={"x": 100, "y": 200}, direction="below"),
    ]
    values = dict.fromkeys("xyz", 150)
    assert [(a.rule, a.entity, a.limit) for a in SeriesHarness(*rules).close_step(values, values).alerts] == [
        ("listed", "x", 100),
        ("default", "y", 100),
        ("default", "z", 100),
        ("lower", "y", 200),
    ]


@pytest.mark.parametrize(
    ("values", "within", "limit", "is_raised"),
    [
        ([900, 40, 80, 120], "1h", 99, True),  # (40 + 80 + 120 + 160) / 4 = 100
        ([900, 40, 80, 120], "1h", 101, False),
        ([900, 40, 80, 120], "2h", 129, True),  # (80 + 120 + 160 + 160) / 4 = 130
        ([900, 40, 80, 120], "2h", 131, False),
        ([900, 40, nan, 100], "1h", 99, True),  # (40 + 100 + 160) / 3 = 100
        ([900, nan, nan, 100], "1h", 1, False),  # Half of the values are too few.
    ],
)
def test_running_mean_joins_observed_and_forecast_steps(values, within, limit, is_raised):
    harness = SeriesHarness(make_rule("threshold", above=limit, within=within, mean_over="4h"))
    harness.close_steps(values[:-1], [None] * 3).close_step(values[-1], 160, deviation=0.1)
    assert bool(harness.alerts) == is_raised


def test_running_mean_shorter_than_within_drops_early_forecast_steps():
    rules = [make_rule("threshold", name=f"{n}", above=n, within="4h", mean_over="2h") for n in (149, 151)]
    harness = SeriesHarness(*rules).close_step(0, [100, 0, 100, 200], deviation=0.1)
    assert [alert.rule for alert in harness.alerts] == ["149"]


@pytest.mark.parametrize(
    ("values", "medians", "changes"),
    [
        ([100, 0, 100, 100, 100], [100] * 5, [(1, "raised"), (4, "cleared")]),
        ([100, 145, 100, 100], [100] * 4, []),
        ([100, 145, 145], [100, 145, 145], [(2, "raised")]),  # The second forecast has adapted.
        ([100, 145, 55], [100] * 3, []),
        ([100, nan, 100], [100] * 3, []),
    ],
)
def test_anomaly_is_one_large_error_or_two_smaller_ones_of_one_sign(values, medians, changes):
    assert SeriesHarness(make_rule("anomaly", job="sensor")).close_steps(values, medians).changes == changes


def test_anomaly_uses_later_steps_of_a_thinned_forecast():
    harness = SeriesHarness(make_rule("anomaly", job="sensor"), forecast_stride=3)
    harness.close_steps([100, 100, 300, 0], [[100, 300, 100, 100], None, None, 100])
    assert harness.changes == [(3, "raised")]
    assert harness.alerts[0].message == "x: a is 0, and was forecast as 100."


def test_small_count_is_no_anomaly_under_an_interval_without_width():
    assert not SeriesHarness(make_rule("anomaly")).close_step(0, 0, deviation=0).close_step(3).alerts


@pytest.mark.parametrize(
    ("values", "changes"),
    [
        ([1, nan, nan, nan, 2, 3], [(2, "raised"), (5, "cleared")]),
        ([1, nan, 2, nan, 3], []),
        ([nan, nan, nan, 1], []),
        ([1, 5, 5, 5, 5, 6, 7], [(3, "raised"), (6, "cleared")]),
        ([0] * 25, [(23, "raised")]),
    ],
)
def test_quality_finds_silent_and_stuck_entities(values, changes):
    harness = SeriesHarness(make_rule("quality", silent_for="2h", stuck_for="3h"))
    assert harness.close_steps(values, [None] * len(values)).changes == changes


def test_new_entity_leaves_the_state_of_others_in_place():
    harness = SeriesHarness(make_rule("quality", stuck_for="3h")).close_step(5).close_step(5)
    assert [alert.entity for alert in harness.close_step({"w": 5, "x": 5}).alerts] == ["x"]


def test_episode_is_cleared_when_its_entity_expires_or_its_rule_is_removed():
    values = {"x": 50, "y": 50}
    harness = SeriesHarness(make_rule("threshold", above=100)).close_step(values, dict.fromkeys(values, 150))
    for _ in range(2):
        harness.step += 20 * 24
        harness.close_step({"y": 50})
    harness.rules = [make_rule("quality")]
    harness.close_step({"y": 50})
    assert [alert.message for alert in harness.alerts[2:]] == [
        "x expired after 30 days of silence.",
        "The rule threshold was removed.",
    ]
    assert not [key for key, value in harness.changelog.items() if value and b"threshold" in key]
