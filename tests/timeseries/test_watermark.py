import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cityahead.operators.events import HOUR_MS, MINUTE_MS
from cityahead.operators.timeseries import admission
from cityahead.operators.timeseries.admission import (
    MAX_EVENTS_PER_WATERMARK,
    MAX_FUTURE_STEPS,
    MAX_STREAK_STEPS,
)
from cityahead.operators.timeseries.entities import MAX_ENTITIES
from tests.driver import get_entries
from tests.timeseries.support import WindowHarness, get_time_ms, make_rows

YEAR = 365 * 24
NAMES = "ABCDE"


def test_step_closes_when_a_majority_sends_a_later_step():
    harness = WindowHarness().send_rows(make_rows(NAMES, [0])).send_rows(make_rows("AB", [1]))
    assert harness.hours == []
    assert harness.send_rows([("C", 1)]).hours == [0]


@pytest.mark.parametrize("offset", [-30, -3, 1, 3, 24, YEAR, 72 * YEAR, -55 * YEAR])
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("is_idle", [True, False])
def test_one_skewed_clock_does_not_affect_other_entities(offset, is_first, is_idle):
    harness, hours = WindowHarness(), [*range(10), *range(20, 30)]
    for hour in range(30):
        correct_rows = make_rows(NAMES, [hour]) if hour in hours else []
        harness.send_rows(
            [("X", hour + offset), *correct_rows] if is_first else [*correct_rows, ("X", hour + offset)]
        )
        if is_idle and correct_rows:
            harness.flush_windows()
    harness.end_input()
    for hour in hours:
        assert harness.hours.count(hour) == 1
        assert all(harness.get_context(name, sample=harness.hours.index(hour))[-1] == 1 for name in NAMES)


def test_outlier_is_rejected():
    harness = WindowHarness().send_rows(
        [*make_rows(NAMES, range(3)), ("A", 72 * YEAR), *make_rows(NAMES, [3, 4])]
    )
    assert harness.causes == ["time_jump"]
    assert harness.hours == [0, 1, 2, 3]


def test_repeat_before_the_window_and_event_before_the_history_are_rejected():
    harness = WindowHarness().send_rows(make_rows(NAMES, range(10)))
    assert not harness.send_rows([("A", 6)]).causes
    assert harness.send_rows([("A", 5)]).causes == ["time_jump"]
    assert harness.send_rows([("A", -5), ("A", -YEAR)]).causes == ["time_jump"] * 2
    assert harness.sum_counter("late") == 4


@pytest.mark.parametrize("offset", [-55 * YEAR, 72 * YEAR])
def test_watermark_recovers_from_a_wrong_initial_clock(offset):
    harness = (
        WindowHarness()
        .send_rows(make_rows("X", range(offset, offset + 5)))
        .send_rows(make_rows(NAMES, range(4)))
        .end_input()
    )
    assert harness.list_predicted_hours("E") == [0, 1, 2, 3]
    assert harness.causes == ["time_jump"] * (offset > 0)


def test_watermark_advances_across_long_gaps():
    hours = [0, 1, 70, 71, 5000, 5001]
    harness = WindowHarness().send_rows(make_rows(NAMES, hours)).end_input()
    assert harness.hours == hours and not harness.causes and not harness.sum_counter("late")
    assert harness.get_context("E") == [None, None, 1, 1]


def send_live_rows(harness, rows):
    return harness.send_rows(rows, [row[1] for row in rows])


def test_single_active_entity_advances_watermark_after_4_steps_of_kafka_time():
    harness = send_live_rows(WindowHarness(), make_rows(NAMES, range(3)) + make_rows("A", range(3, 6)))
    assert harness.hours == [0, 1]
    assert send_live_rows(harness, [("A", 6)]).list_predicted_hours("E") == [0, 1, 2, 3, 4, 5]


def test_single_active_entity_loses_no_step_after_an_outage():
    hours = list(range(1000, 1100 + MAX_STREAK_STEPS))
    harness = WindowHarness().send_rows(make_rows(NAMES, range(3))).send_rows(make_rows("A", hours))
    assert harness.hours == [0, 1, 2, *hours[:-1]] and not harness.causes


def test_stuck_clocks_do_not_block_the_other_entity():
    harness = WindowHarness()
    for hour in range(14):
        harness.send_rows([("A", 0), ("B", 0), ("C", hour)], hour)
    assert harness.hours == list(range(12)) and harness.get_context("C") == [1] * 4


def test_idle_timeout_is_zero_after_every_expected_event():
    harness = WindowHarness()
    assert harness.windows.get_idle_timeout_ms() is None
    assert harness.send_rows(make_rows(NAMES, [0])).windows.get_idle_timeout_ms() == 1
    assert harness.send_rows(make_rows("ABCD", [1])).windows.get_idle_timeout_ms() == 1
    assert harness.send_rows([("E", 1, 1, None)]).windows.get_idle_timeout_ms() == 1
    assert harness.send_rows([("E", 1, None, 1)]).windows.get_idle_timeout_ms() == 0
    assert harness.flush_windows().hours == [0, 1]
    assert harness.windows.get_idle_timeout_ms() is None


def test_idle_timeout_covers_the_rest_of_a_step_with_finer_events():
    harness = WindowHarness("flow").send_rows(make_rows(NAMES, [0, 0.25, 0.5, 0.75, 1, 1.25]))
    assert harness.windows.get_idle_timeout_ms() == 30 * MINUTE_MS
    assert harness.send_rows(make_rows(NAMES, [1.5, 1.75])).windows.get_idle_timeout_ms() == 0


def test_idle_timeout_of_a_minority_lasts_until_its_step_has_ended():
    harness = WindowHarness().send_rows(make_rows(NAMES, [0, 1])).send_rows([("A", 2)]).flush_windows()
    assert harness.hours == [0, 1]
    assert harness.windows.get_idle_timeout_ms() == 2 * HOUR_MS
    assert harness.flush_windows().hours == [0, 1, 2]


def test_entities_over_the_limit_are_rejected():
    names = [f"s{number}" for number in range(MAX_ENTITIES + 3)]
    harness = WindowHarness("flow").send_rows(make_rows(names, [0])).end_input()
    assert harness.causes == ["limit"] * 3
    assert len(harness.samples[0][0].entities) == MAX_ENTITIES
    harness.commit_state()


def test_buffered_events_of_one_entity_are_bounded():
    harness = (
        WindowHarness()
        .send_rows(make_rows(NAMES, [0, 1]))
        .send_rows([("A", 1)] * (MAX_EVENTS_PER_WATERMARK + 5))
    )
    assert harness.causes == ["limit"] * 5
    harness = WindowHarness(prediction_start_ms=get_time_ms(MAX_FUTURE_STEPS))
    hours = range(MAX_FUTURE_STEPS + 5)
    harness.send_rows([row for hour in hours for row in (("A", hour), ("B", hour), ("X", YEAR + hour))])
    assert harness.causes == ["time_jump"] * 5
    assert harness.send_rows([("X", hours[-1], 7)]).flush_windows().get_context("X")[-1] == 7


@pytest.mark.parametrize("job", ["flow", "sensor"])
@pytest.mark.parametrize(("real_hours", "later_hour"), [(3, 5), (3, 400 * 24), (0, 400 * 24)])
def test_junk_names_make_room_for_new_entities(job, real_hours, later_hour, monkeypatch):
    monkeypatch.setattr(admission, "MAX_ENTITIES", 50)
    harness = WindowHarness(job).send_rows(make_rows(NAMES, range(real_hours)))
    harness.send_rows([(f"junk-{number}", 2, 7) for number in range(300)]).restart_operator()
    rejected_count, hours = len(harness.causes), list(range(later_hour, later_hour + 3))
    harness.send_rows(make_rows(["new", *NAMES], hours)).restart_operator().end_input()
    assert harness.list_predicted_hours("new") == hours and len(harness.causes) == rejected_count
    assert [value for value in harness.get_history("new") if value] == [1, 1, 1]
    assert harness.list_predicted_hours("A") == [*range(real_hours), *hours]
    assert len(get_entries(harness.changelog, "entities")) == 6


@pytest.mark.parametrize("job", ["flow", "sensor"])
def test_idle_entities_expire_also_after_a_restart(job):
    harness = (
        WindowHarness(job).send_rows(make_rows([*NAMES, *map(str, range(40))], range(8))).restart_operator()
    )
    send_live_rows(harness, make_rows(NAMES, range(8, 62 * 24 + 8))).restart_operator()
    assert set(get_entries(harness.changelog, "entities")) == set(NAMES)
    assert len(get_entries(harness.changelog, "reports")) <= 5
    harness.send_rows(make_rows([*NAMES, "new"], [62 * 24 + 8])).end_input()
    if job == "flow":
        assert not harness.get_covariates("new").any()
        assert harness.get_covariates("A").any()
    harness.commit_state()
    assert len(get_entries(harness.changelog, "entities")) == 6


@settings(max_examples=30, deadline=None)
@given(
    entity_count=st.sampled_from([1, 2, 5, 30]),
    loss_rate=st.sampled_from([0, 0.05, 0.4]),
    offsets=st.lists(st.sampled_from([-9, -2, 0, 1, 400]), max_size=3),
    seed=st.integers(0, 1000),
)
def test_one_batch_equals_single_events_in_any_entity_order(entity_count, loss_rate, offsets, seed):
    rng, names, hour_count = random.Random(seed), list(map(str, range(entity_count))), 300 // entity_count
    rows = [(name, hour) for hour in range(hour_count) for name in rng.sample(names, entity_count)]
    rows = [row for row in rows if rng.random() >= loss_rate]
    for offset in offsets:
        index = rng.randrange(len(rows))
        rows[index] = rng.choice(["0", "X"]), rows[index][1] + offset
    batched, single = WindowHarness().send_rows(rows), WindowHarness()
    for row in rows:
        single.send_rows([row])
    assert (batched.hours, batched.causes) == (single.hours, single.causes)
    batched, single = (
        harness.restart_operator().windows._admission.watermark for harness in (batched, single)
    )
    assert (batched.state, batched.quorum) == (single.state, single.quorum)
