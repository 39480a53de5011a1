import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cityahead.operators.timeseries.entities import MAX_ENTITIES
from tests.timeseries.support import WindowHarness, get_time_ms, make_rows

for_both_jobs = pytest.mark.parametrize("job", ["flow", "sensor"])


@for_both_jobs
def test_missing_is_not_zero(job):
    harness = WindowHarness(job).send_rows([("A", 0, 0), ("A", 1, None), ("A", 3, 5)]).end_input()
    assert harness.get_context("A") == [0, None, None, 5]


@for_both_jobs
def test_a_repeat_replaces_and_channels_merge(job):
    harness = (
        WindowHarness(job).send_rows([("A", 0, 3, None), ("A", 0, None, 4), ("A", 0, 9, None)]).end_input()
    )
    assert (harness.get_context("A")[-1], harness.get_context("A", "b")[-1]) == (9, 4)
    assert harness.sum_counter("repeats") == 1


@pytest.mark.parametrize(("job", "expected"), [("flow", 12), ("sensor", 4)])
def test_finer_flows_add_up_and_readings_are_averaged(job, expected):
    harness = (
        WindowHarness(job)
        .send_rows([("A", 0.1, 2), ("A", 0.5, 100), ("A", 0.9, 7), ("A", 0.5, 3)])
        .end_input()
    )
    assert harness.hours == [0] and harness.get_context("A")[-1] == expected


@for_both_jobs
def test_a_late_value_enters_later_windows_only(job):
    harness = WindowHarness(job).send_rows([*make_rows("AB", [0, 1, 2]), ("A", 1, 8), *make_rows("AB", [3])])
    assert harness.get_context("A", sample=1)[-1] == 1
    assert harness.get_context("A", sample=2) == [None, 1, 8, 1]
    assert harness.sum_counter("late") == 1


@pytest.mark.parametrize(
    ("job", "sentinel"), [("flow", -1), ("flow", 1e30), ("sensor", -9999), ("sensor", -1e300)]
)
def test_sentinel_value_is_missing(job, sentinel):
    harness = (
        WindowHarness(job).send_rows([("A", 0, sentinel, 2), ("A", 1, 4), ("A", 1.5, sentinel)]).end_input()
    )
    assert harness.get_context("A") == [None, None, None, 4] and harness.get_context("A", "b")[2] == 2


@for_both_jobs
def test_first_sample_is_the_step_that_contains_prediction_start(job):
    harness = WindowHarness(job, prediction_start_ms=get_time_ms(5.5)).send_rows(make_rows("AB", range(8)))
    assert harness.hours == [5, 6] and harness.get_context("A", sample=0) == [1] * 4


@for_both_jobs
def test_restart_with_another_version_keeps_the_state(job):
    harness = WindowHarness(job).send_rows([("A", hour, hour, 10 * hour) for hour in range(9)])
    harness.restart_operator(channels=("b", "c"), window=6).send_rows([("A", 9, 9, 90)]).end_input()
    assert harness.get_context("A", "b") == [40, 50, 60, 70, 80, 90]
    assert harness.get_context("A", "c") == [None] * 6


@for_both_jobs
def test_a_commit_writes_only_what_changed(job):
    harness = WindowHarness(job).send_rows(make_rows("ABCDE", range(30)))
    harness.commit_state()
    assert harness.commit_state() == []
    keys = harness.send_rows([("A", 30)]).commit_state()
    assert sorted(key.split(b":")[0] for key in keys) == [b"entities", b"reports"]


def list_contents(harness):
    """Return the context and covariates of each sample, for the entities with a value."""
    return [
        (batch.times[row], name, context, str(harness.get_covariates(name, sample).round(3).tolist()))
        for sample, (batch, row) in enumerate(harness.samples)
        for name in batch.entities
        if (context := [harness.get_context(name, channel, sample) for channel in "ab"]) != [[None] * 4] * 2
    ]


@for_both_jobs
def test_later_events_do_not_change_a_sample(job):
    harness = WindowHarness(job).send_rows(
        [("A", 31, 5, 5, 28)] * (job == "sensor") + make_rows("AB", range(31))
    )
    expected = list_contents(harness)
    harness.send_rows([("A", 28, 7), ("A", 31, 6, 6, 29), *make_rows("ABC", range(31, 90))])
    assert list_contents(harness)[: len(expected)] == expected


@for_both_jobs
@settings(max_examples=50, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from("ABCD"),
            st.sampled_from([0, 0, 0, 0.5, 1, 1, 1, 24, 600]),
            st.sampled_from([0] * 8 + [-1, -2, -9, 1, 5, 300, 60_000]),
            st.sampled_from([None, 0, 1, 2, 3]),
            st.sampled_from([None] * 4 + [-3, -2, -1]),
            st.sampled_from(["", "", "cut", "crash"]),
        ),
        min_size=20,
        max_size=70,
    )
)
def test_samples_do_not_depend_on_batches_or_restarts(job, script):
    unsplit, split, rows, start, now = WindowHarness(job), WindowHarness(job), [], 0, 0
    for name, advance, error, value, lead, action in script:
        now += advance
        issued = now + error + lead if lead and job == "sensor" else None
        rows.append((name, now + error, value, 1, issued))
        if action:
            split.send_rows(rows[start:])
            start = len(rows)
        if action == "crash":
            split.restart_operator()
    unsplit.send_rows(rows).end_input()
    split.send_rows(rows[start:]).end_input()
    assert list_contents(split) == list_contents(unsplit)
    assert (split.causes, split.sum_counter("late")) == (unsplit.causes, unsplit.sum_counter("late"))


def test_one_event_among_the_maximum_number_of_stations_logs_two_records():
    names = [f"s{index}" for index in range(MAX_ENTITIES)]
    harness = WindowHarness("flow").send_rows(make_rows(names, range(2)))
    harness.commit_state()
    records = dict(harness.send_rows([("s7", 2)]).state.drain_changelog())
    assert len(records) == 2 and sum(map(len, records.values())) < 300
