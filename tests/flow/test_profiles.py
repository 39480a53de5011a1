from dataclasses import replace
from itertools import pairwise

import msgspec
import numpy as np
import pytest

from cityahead.operators.evaluation import combine_scores
from cityahead.operators.events import DAY_MS, HOUR_MS, EventBatch
from cityahead.operators.flow.profiles import MEAN, WEIGHT, SlotCalendar
from cityahead.operators.flow.windows import FlowWindows
from cityahead.operators.interfaces import Options
from cityahead.operators.messages import format_rfc3339, parse_epoch_ms
from cityahead.operators.state.store import StateManager
from cityahead.operators.timeseries.settings import Timeline
from tests.driver import CRASH, load_bundled_model, run_operator, simulation
from tests.timeseries.support import WindowHarness, make_metadata


def get_profile(harness, name):
    """Return [weekly and daily, mean and weight] for the step after the newest sample."""
    return harness.get_covariates(name)[harness.metadata.settings["window"]]


def test_a_profile_is_the_mean_of_its_slot_and_skips_gaps():
    rows = [("A", 24 * day + hour, hour + 100 * (day % 7 > 4)) for day in range(15) for hour in range(7, 20)]
    harness = WindowHarness("flow").send_rows([row for row in rows[:-5] if row[1] != 24 + 15]).end_input()
    assert get_profile(harness, "A")[:, MEAN] == pytest.approx([15, 15])
    assert get_profile(harness, "A")[:, WEIGHT] == pytest.approx([1 - 0.92**2, 1 - 0.9**9])


def test_profile_is_robust_to_an_outlier_and_follows_a_level_shift():
    def learn_means(counts):
        rows = [("A", 24 * day + hour, count) for day, count in enumerate(counts) for hour in (8, 9)]
        return get_profile(WindowHarness("flow").send_rows(rows[:-1]).end_input(), "A")[:, MEAN]

    assert (learn_means([100] * 28 + [1e9] + [100] * 7) < 115).all()
    assert learn_means([0] * 7 + [300] * 43)[1] > 250


@pytest.mark.parametrize(
    ("day", "hours"), [("2027-03-14T00:00:00-05:00", 23), ("2027-11-07T00:00:00-04:00", 25)]
)
def test_slots_follow_the_wall_clock_on_short_and_long_days(day, hours):
    metadata = make_metadata("flow", timezone="America/New_York")
    weekly = SlotCalendar(metadata).get_slots(
        Timeline(metadata).get_steps(parse_epoch_ms(day) + np.arange(hours + 1) * HOUR_MS)
    )[:, 0]
    assert (weekly[:-1] // 24 == 6).all() and weekly[-2:].tolist() == [6 * 24 + 23, 0]


def test_a_holiday_takes_the_slots_of_a_day_off():
    metadata = make_metadata("flow", holidays=["2027-01-04"])
    sunday, holiday, tuesday = SlotCalendar(metadata).get_slots(
        Timeline(metadata).get_steps(parse_epoch_ms("2027-01-03T08:00:00Z") + np.arange(3) * DAY_MS)
    )
    assert (sunday == holiday).all() and (sunday != tuesday).all()


@pytest.mark.parametrize("overlap_hours", [0, 3, 72])
def test_history_that_overlaps_the_training_data_keeps_the_trained_profiles(overlap_hours):
    model = load_bundled_model("flow")
    end_ms = parse_epoch_ms(model.metadata.trained_until)
    unseeded = replace(model, metadata=msgspec.structs.replace(model.metadata, arrays={}))
    assert compute_error([model], end_ms - overlap_hours * HOUR_MS) < 1.03 * compute_error(
        [model], end_ms + 1
    )
    assert compute_error([model], end_ms + 1) < 0.8 * compute_error([unseeded], end_ms + 1)


def compute_error(steps, start_ms):
    """Return the MAE on the day after the training data, from the model `steps[0]` and then `steps[1:]`."""
    events, end_ms = simulation("flow").events, parse_epoch_ms(steps[0].metadata.trained_until)
    history, day = (
        events.take((events["time"] >= first_ms) & (events["time"] < last_ms))
        for first_ms, last_ms in pairwise([start_ms, end_ms + 3 * HOUR_MS, end_ms + DAY_MS])
    )
    output = run_operator(steps[0], [history, *steps[1:], day], prediction_start_ms=end_ms + 3 * HOUR_MS)
    return combine_scores(output.scores, by_horizon=False)[0].model["mae"]


def test_a_promoted_version_merges_its_profiles_once():
    model = load_bundled_model("flow")
    start_ms = parse_epoch_ms(model.metadata.trained_until) - 12 * HOUR_MS
    unseeded = replace(model, metadata=msgspec.structs.replace(model.metadata, arrays={}))
    promoted = compute_error([unseeded, model], start_ms)
    assert promoted == pytest.approx(compute_error([model], start_ms), rel=0.02)
    assert compute_error([unseeded, model, CRASH, unseeded, CRASH, model], start_ms) == pytest.approx(
        promoted
    )


def test_a_replay_of_the_training_data_sees_no_trained_profiles():
    events, metadata = simulation("flow").events, load_bundled_model("flow").metadata
    [trained_from] = format_rfc3339([events["time"][0]])
    windows = FlowWindows(
        msgspec.structs.replace(metadata, trained_from=trained_from), StateManager(), Options()
    )
    samples = next(windows.process_batch(events.take(slice(500)))).samples
    assert not samples.covariates[samples.covariate_rows[0], WEIGHT].any()


def test_nights_without_rows_leave_the_forecasts_good():
    city = simulation("flow")
    events = city.events.take(city.events["time"] < city.live_from + 2 * DAY_MS)
    events = EventBatch.from_columns(**events.take(events["time"] % DAY_MS >= 6 * HOUR_MS).columns)
    output = run_operator(load_bundled_model("flow"), [events], prediction_start_ms=city.live_from)
    assert all(parse_epoch_ms(p.time) % DAY_MS >= 6 * HOUR_MS for p in output.predictions)
    assert all(
        s.model["mae"] < 0.5 * s.baseline["mae"] for s in combine_scores(output.scores, by_horizon=False)
    )
