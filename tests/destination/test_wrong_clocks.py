"""A tap with a wrong time costs no card its history."""

from dataclasses import replace

import numpy as np
import pytest

from cityahead.operators.city import DEMO_START
from cityahead.operators.destination.card_store import MAX_TRIPS
from cityahead.operators.destination.expiry import WATERMARK_EVENTS
from cityahead.operators.destination.simulation import swipes
from cityahead.operators.events import DAY_MS, EventBatch
from cityahead.pipeline.batch import InputBatch, Tombstone
from tests.destination.taps import commute, taps, trip
from tests.driver import CRASH, assert_close, get_entries, get_score_totals, load_bundled_model, run_operator

YEAR_HOURS = 365 * 24
HISTORY = commute("Opera", "Central")
NEXT_HOUR = 24 * 14


def run_job(*steps, **arguments):
    return run_operator(load_bundled_model("destination"), steps, **arguments)


def count_trips(prediction):
    return round(prediction.coverage * MAX_TRIPS)


def make_wrong_trips(offset_hours, trip_count):
    return [tap for hour in range(trip_count) for tap in trip(NEXT_HOUR + offset_hours + hour, "A", "B")]


@pytest.mark.parametrize("offset_days", [30, 365, 72 * 365, -365, -27 * 365])
@pytest.mark.parametrize("tap_count", [1, 8])
def test_history_continues_after_taps_with_a_wrong_clock(offset_days, tap_count):
    wrong_taps = make_wrong_trips(24 * offset_days, 4)[:tap_count]
    later_taps = [*trip(NEXT_HOUR + 8, "Opera", "Central"), (NEXT_HOUR + 17, "Central", "enter")]
    output = run_job(taps(*HISTORY, *wrong_taps), CRASH, taps(*later_taps))
    assert [count_trips(prediction) for prediction in output.predictions[-2:]] == [20, 21]
    assert not output.dead_letters


def test_history_outlasts_several_wrong_clocks_in_a_row():
    wrong_taps = [(years * YEAR_HOURS, "A", "enter") for years in (1, -3, 2, 4)]
    output = run_job(taps(*HISTORY, *wrong_taps, (NEXT_HOUR, "Opera", "enter")))
    assert count_trips(output.predictions[-1]) == 20


@pytest.mark.parametrize("offset_years", [-27, 1])
def test_card_whose_first_taps_have_a_wrong_year_is_served(offset_years):
    output = run_job(taps(*make_wrong_trips(offset_years * YEAR_HOURS, 4), *HISTORY))
    assert [count_trips(prediction) for prediction in output.predictions[4:]] == list(range(20))
    assert sum(score.count for score in output.scores) == 24


def test_tap_five_years_after_its_kafka_timestamp_is_a_dead_letter():
    events = taps(*HISTORY, (72 * YEAR_HOURS, "A", "enter"), (NEXT_HOUR, "Opera", "enter"))
    events = replace(events, record_timestamps=np.full(len(events), DEMO_START))
    output = run_job(InputBatch([events], lambda _: ({}, None, None)))
    assert [letter.cause for letter in output.dead_letters] == ["time_jump"]
    assert count_trips(output.predictions[-1]) == 20


def test_erasure_deletes_a_suspended_history():
    changelog = {}
    steps = taps(*HISTORY, (YEAR_HOURS, "A", "enter")), InputBatch([Tombstone("c1")], None)
    run_job(*steps, changelog=changelog)
    assert not [key for key in changelog if b"c1" in key]


def make_depot_upload(first_day, day_count):
    """Return exits, which need no model call, with `WATERMARK_EVENTS` on each day."""
    hours = 24 * (first_day + np.arange(day_count * WATERMARK_EVENTS) / WATERMARK_EVENTS)
    return taps(*((hour, "Depot", "exit", f"bus{index % 500}") for index, hour in enumerate(hours)))


def test_depot_with_a_wrong_year_deletes_no_history():
    steps = taps(*HISTORY), make_depot_upload(12, 2), make_depot_upload(365, 12)
    output = run_job(*steps, taps((NEXT_HOUR, "Opera", "enter")))
    assert count_trips(output.predictions[-1]) == 20


def test_expiry_of_a_wrongly_dated_row_resumes_the_suspended_one():
    changelog = {}
    steps = taps(*HISTORY, (-27 * YEAR_HOURS, "A", "enter")), make_depot_upload(2, 3)
    output = run_job(*steps, taps((24 * 17, "Opera", "enter")), changelog=changelog)
    assert count_trips(output.predictions[-1]) == 20
    assert not get_entries(changelog, "suspended")


@pytest.mark.parametrize("seed", range(3))
def test_minority_of_wrong_clocks_changes_no_prediction_of_other_cards(seed):
    rng, events = np.random.default_rng(seed), swipes(DEMO_START, days=14, riders=150, seed=seed)
    offsets_ms = DAY_MS * np.array([1, 30, 200, 365, 3650, -1, -200, -365, -9862])
    wrong_cards = rng.choice(np.unique(events["card"]), rng.integers(1, 75), replace=False)
    is_wrong = np.isin(events["card"], wrong_cards)
    # Some taps arrive in turn, each with its own offset. Others arrive as one upload, with one offset.
    times = events["time"] + rng.choice(offsets_ms, len(events)) * is_wrong * (rng.random(len(events)) < 0.5)
    disturbed = replace(events, columns=events.columns | {"time": times})
    upload = make_depot_upload(int(rng.choice(offsets_ms)) // DAY_MS, 3)
    split = rng.integers(len(events))
    disturbed = EventBatch.concatenate(
        [disturbed.take(slice(split)), upload, disturbed.take(slice(split, None))]
    )
    expected, actual = (
        [(p.id, p.coverage) for p in run_job(side).predictions if p.entity not in wrong_cards]
        for side in (events, disturbed)
    )
    assert actual == expected
    assert len(expected) > 1000


def test_entry_that_is_paired_twice_in_one_batch_is_scored_twice():
    first, second = trip(1, "Opera", "Central"), trip(3 * YEAR_HOURS, "A", "B")
    rows = [*trip(YEAR_HOURS, "A", "B"), *trip(YEAR_HOURS + 1, "A", "B"), *first, *second, *first]
    expected = run_job(*map(taps, rows))
    assert sum(score.count for score in expected.scores) == 5
    assert_close(get_score_totals(run_job(taps(*rows)).scores), get_score_totals(expected.scores))
