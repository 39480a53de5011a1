"""Wrong clocks and late uploads, in each kind of stream."""

import random
from itertools import pairwise

import numpy as np
import pytest

from cityahead.operators.timeseries.flush_policy import STREAK_IDLE_TIMEOUT_MS
from tests.timeseries.support import WindowHarness, make_rows

YEAR = 365 * 24
SEED_COUNT = 15
NAMES = [f"s{number:02}" for number in range(24)]
KAFKA_HOURS = {
    "file": lambda hour: None,
    "live": lambda hour: hour,
    "history": lambda hour: 3 * YEAR + hour / 1e5,
    "accelerated": lambda hour: hour / 60,
}
"""From the true hour of an event to its Kafka timestamp."""
for_every_stream = pytest.mark.parametrize("stream", KAFKA_HOURS)


def send_hours(harness, stream, hours, names=NAMES):
    for hour in hours:
        harness.send_rows([(name, hour, 10 + hour % 24) for name in names], KAFKA_HOURS[stream](hour))
    return harness


@for_every_stream
@pytest.mark.parametrize(("name", "offset"), [("s00", 24), ("new", 8)])
@pytest.mark.parametrize("is_idle", [False, True])
def test_burst_of_future_reports_costs_the_others_nothing(stream, name, offset, is_idle):
    harness = send_hours(WindowHarness(window=24), stream, range(6))
    harness.send_rows(make_rows([name], range(6 + offset, 10 + offset)), KAFKA_HOURS[stream](5.5))
    if is_idle:
        harness.flush_windows()
    send_hours(harness.restart_operator(), stream, range(6, 42)).end_input()
    assert harness.list_predicted_hours("s07") == list(range(42))
    assert harness.get_history("s07") == [10 + hour % 24 for hour in range(42)]
    assert harness.causes == ["time_jump"] * 4 * (stream == "live")


@for_every_stream
@pytest.mark.parametrize("job", ["flow", "sensor"])
@pytest.mark.parametrize("is_idle", [False, True])
def test_watermark_comes_back_after_a_majority_was_a_year_ahead(stream, job, is_idle):
    harness = send_hours(WindowHarness(job), stream, range(10))
    harness.send_rows(make_rows(NAMES[:13], [10 + YEAR]), KAFKA_HOURS[stream](10))
    send_hours(harness, stream, [10], NAMES[13:])
    if is_idle:
        harness.flush_windows()
    send_hours(harness.restart_operator(), stream, [11])
    send_hours(harness.restart_operator(), stream, range(12, 20))
    assert harness.list_predicted_hours("s20") == list(range(19))
    assert harness.get_history("s20") == list(range(10, 29))
    assert harness.get_history("s00") == [*range(10, 20), None, *range(21, 29)]


def test_live_stream_ignores_a_majority_that_stays_in_the_future():
    harness = send_hours(WindowHarness(), "live", range(6))
    for hour in range(6, 30):
        send_hours(harness.send_rows(make_rows(NAMES[:13], [hour + 8]), hour), "live", [hour], NAMES[13:])
    assert harness.list_predicted_hours("s20") == list(range(29))
    assert harness.causes == ["time_jump"] * 13 * 24


@pytest.mark.parametrize("stream", ["history", "accelerated"])
@pytest.mark.parametrize("first_hour", [-20, 0, 3 * YEAR - 15])
def test_published_recording_may_pass_its_kafka_timestamps(stream, first_hour):
    hours = [first_hour + hour for hour in range(72) if hour % 24 < 12]
    harness = send_hours(WindowHarness(), stream, hours).end_input()
    assert harness.hours == hours and not harness.causes


@for_every_stream
@pytest.mark.parametrize("station_count", [3, 24, 25])
def test_uploads_in_turn_after_an_outage_give_the_undisturbed_samples(stream, station_count):
    names = [f"s{number}" for number in range(station_count)]
    expected = send_hours(WindowHarness("flow"), stream, range(34), names).end_input()
    harness = send_hours(WindowHarness("flow"), stream, range(6), names)
    for name in names:
        harness.send_rows([(name, hour, 10 + hour % 24) for hour in range(6, 30)], KAFKA_HOURS[stream](30))
    send_hours(harness, stream, range(30, 34), names).end_input()
    assert harness.hours == expected.hours and not harness.causes
    for sample in range(34):
        assert harness.get_context(names[-1], sample=sample) == expected.get_context(names[-1], sample=sample)


@for_every_stream
@pytest.mark.parametrize("late_names", [NAMES[:3], NAMES])
def test_upload_after_the_stream_has_resumed_enters_the_history_and_the_profiles(stream, late_names):
    expected = send_hours(WindowHarness("flow"), stream, range(36)).end_input()
    harness = send_hours(WindowHarness("flow"), stream, range(6))
    send_hours(harness, stream, range(6, 30), NAMES[len(late_names) :])
    send_hours(harness, stream, range(30, 32))
    for name in late_names:
        harness.send_rows([(name, hour, 10 + hour % 24) for hour in range(6, 30)], KAFKA_HOURS[stream](31))
    send_hours(harness.restart_operator(), stream, range(32, 36)).end_input()
    assert not harness.causes and len(set(harness.hours)) == len(harness.hours)
    assert harness.get_history("s01") == expected.get_history("s01")
    np.testing.assert_allclose(harness.get_covariates("s01"), expected.get_covariates("s01"), rtol=1e-5)


def test_idle_stream_follows_the_few_stations_at_the_end_of_published_history():
    harness = send_hours(WindowHarness(), "history", range(6))
    send_hours(harness, "history", range(6, 200), NAMES[:2])
    assert harness.windows.get_idle_timeout_ms() == STREAK_IDLE_TIMEOUT_MS
    assert harness.flush_windows().list_predicted_hours("s01") == list(range(200))


def draw_reports(rng, names, wrong_names, hours):
    """Return (true hour, row) pairs. A wrong clock is off for a while, and may send a burst of reports."""
    reports = [(hour, (name, hour)) for hour in hours for name in rng.sample(names, len(names))]
    for name in wrong_names:
        offset = rng.choice([1, 2, 3, 8, 24, YEAR, 50 * YEAR]) * rng.choice([-1, 1])
        start = rng.choice([0, rng.choice(hours)])
        end, burst_length = start + rng.choice([1, 4, 99]), rng.choice([1, 1, 4, 20])
        for index in reversed(range(len(reports))):
            hour, row = reports[index]
            if row[0] == name and start <= hour < end:
                length = burst_length if hour == max(start, 1) else 1
                reports[index : index + 1] = [(hour, (name, hour + offset + n)) for n in range(length)]
    return reports


@pytest.mark.parametrize("stream", [*KAFKA_HOURS, "sorted file"])
@pytest.mark.parametrize("job", ["flow", "sensor"])
def test_any_minority_of_wrong_clocks_changes_no_other_prediction_ids(stream, job):
    for seed in range(SEED_COUNT):
        rng, hours = random.Random(f"{stream} {job} {seed}"), list(range(20))
        names = NAMES[: rng.choice([3, 4, 5, 9, 24])]
        wrong_names = rng.sample(names, rng.randint(1, (len(names) - 1) // 2))
        reports, harness = draw_reports(rng, names, wrong_names, hours), WindowHarness(job)
        if stream == "sorted file":
            reports.sort(key=lambda report: report[1][1])
        cuts = [0, *sorted(rng.sample(range(1, len(reports)), 3)), len(reports)]
        for start, end in pairwise(cuts):
            true_hours, rows = zip(*reports[start:end], strict=True)
            kafka_hours = None if "file" in stream else KAFKA_HOURS[stream](np.array(true_hours))
            harness.send_rows(rows, kafka_hours).restart_operator()
        harness.end_input()
        for name in set(names) - set(wrong_names):
            assert harness.list_predicted_hours(name) == hours, f"seed={seed}"
            assert [harness.get_context(name, sample=harness.hours.index(hour))[-1] for hour in hours] == [
                1
            ] * 20
