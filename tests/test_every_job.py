"""Invariants of every job, on its simulated events."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cityahead.operators.messages import format_rfc3339
from cityahead.operators.registry import JOB_NAMES
from tests.driver import CRASH, assert_close, get_score_totals, load_bundled_model, run_operator, simulation

pytestmark = pytest.mark.parametrize("job", JOB_NAMES)


@cache
def get_reference_run(job):
    """Return events around the demo's start, the run options, and the output of one uninterrupted batch."""
    city = simulation(job)
    start = np.searchsorted(city.events.available_time, city.live_from)
    events = city.events.take(slice(max(0, start - 2000), None))
    events = events.take(events.available_time <= city.events.available_time[start + 1500])
    options = {"prediction_start_ms": city.live_from, "lanes": city.lanes, "explain": 0.02}
    return events, options, run_operator(load_bundled_model(job), [events], **options)


def sort_by_id(predictions):
    return sorted(predictions, key=lambda p: p["id"] if isinstance(p, dict) else p.id)


@settings(max_examples=5)
@given(cuts=st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=2, max_size=8))
def test_output_is_independent_of_batch_boundaries_and_crashes(job, cuts):
    events, options, expected = get_reference_run(job)
    steps, start = [], 0
    for fraction, should_crash in sorted(cuts):
        end = int(fraction * len(events))
        steps += [events.take(slice(start, end)), *[CRASH] * should_crash]
        start = end
    actual = run_operator(load_bundled_model(job), [*steps, events.take(slice(start, None))], **options)
    assert len(expected.predictions) > 100 and expected.scores
    assert_close(sort_by_id(actual.predictions), sort_by_id(expected.predictions), tolerance=0.011)
    assert sorted(e.prediction for e in actual.explanations) == sorted(
        e.prediction for e in expected.explanations
    )
    assert_close(get_score_totals(actual.scores), get_score_totals(expected.scores))


def test_explaining_changes_no_prediction(job):
    events, options, expected = get_reference_run(job)
    assert expected.explanations
    assert (
        run_operator(load_bundled_model(job), [events], **options | {"explain": 0}).predictions
        == expected.predictions
    )


def test_later_events_change_no_earlier_prediction(job):
    events, options, expected = get_reference_run(job)
    truncated_events = events.take(events.available_time < events.available_time[-700])
    earlier = run_operator(load_bundled_model(job), [truncated_events], **options).predictions
    newest = max(p.time for p in earlier)
    earlier = [p for p in earlier if p.time < newest]
    expected_by_id = {p.id: p for p in expected.predictions}
    assert earlier
    assert_close(earlier, [expected_by_id[p.id] for p in earlier], tolerance=0.011)


def test_kafka_and_triton_give_the_replays_predictions(job, city, triton):
    events, options, _ = get_reference_run(job)
    expected = run_operator(
        load_bundled_model(job), [events], prediction_start_ms=options["prediction_start_ms"]
    ).predictions
    city.publish(job, events)
    worker = city.start_worker(
        job,
        "--triton",
        triton,
        "--from",
        format_rfc3339([options["prediction_start_ms"]])[0],
        grace_ms=0,
        calibrate=False,
    )
    actual = city.read_predictions(job, at_least=len(expected))
    assert_close(sort_by_id(actual), sort_by_id(expected), tolerance=0.011)
    assert worker.terminate() == 0
