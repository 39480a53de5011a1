"""Expected arrivals of the simulated city: in batches, in a replay, and on Kafka."""

from functools import cache

import msgspec
import numpy as np

from cityahead.operators.evaluation import combine_scores
from cityahead.operators.events import DAY_MS, HOUR_MS
from cityahead.operators.messages import format_rfc3339
from cityahead.pipeline.arrivals import convert_model
from cityahead.pipeline.batch import InputBatch, Tombstone
from cityahead.pipeline.inference.repository import BUNDLED_REPOSITORY
from cityahead.pipeline.settings import Settings
from tests.driver import (
    CRASH,
    assert_close,
    cli,
    get_score_totals,
    load_bundled_model,
    read_jsonl,
    run_operator,
    simulation,
    write_recording,
)


@cache
def get_swipes():
    """Return three days of swipes, which end in a morning's peak, and the first predicted time."""
    city = simulation("destination")
    end_ms = city.live_from + 9 * HOUR_MS
    events = city.events.take((city.events["time"] > end_ms - 3 * DAY_MS) & (city.events["time"] < end_ms))
    return events, city.live_from


def run_arrivals(steps, **arguments):
    model = convert_model(load_bundled_model("destination"), Settings())
    return run_operator(model, steps, prediction_start_ms=get_swipes()[1], explain=1, **arguments)


@cache
def get_reference_output():
    return run_arrivals([get_swipes()[0]])


def test_arrivals_name_no_card_and_beat_the_shares_by_origin():
    output = get_reference_output()
    assert len(output.predictions) > 10 and not output.explanations
    assert get_swipes()[0]["card"][-1].encode() not in msgspec.json.encode(output.predictions)
    [score] = combine_scores(output.scores, by_horizon=False)
    assert score.model["rmse"] < score.baseline["rmse"]


def test_arrivals_are_independent_of_batch_boundaries_and_crashes():
    events, expected = get_swipes()[0], get_reference_output()
    ends = np.linspace(0.8, 1, 7) * len(events)
    parts = np.split(np.arange(len(events)), ends[:-1].astype(int))
    actual = run_arrivals([step for rows in parts for step in (events.take(rows), CRASH)])
    assert_close(actual.predictions, expected.predictions, tolerance=0.011)
    assert_close(get_score_totals(actual.scores), get_score_totals(expected.scores))


def test_erasure_removes_a_travelling_card_from_the_state():
    events, changelog = get_swipes()[0], {}
    entry = events.take(np.flatnonzero(events["action"] == "enter")[-1:])
    run_arrivals([entry], changelog=changelog, flush=False)
    card = entry["card"][0]
    assert [key for key in changelog if b"trip:" in key or card.encode() in key]
    run_arrivals([InputBatch([Tombstone(card)], None)], changelog=changelog, flush=False)
    assert not [key for key in changelog if b"trip:" in key or card.encode() in key]


def test_worker_publishes_the_arrivals_of_a_replay(city, tmp_path):
    events, start_ms = get_swipes()
    start, recording = (
        ("--from", format_rfc3339([start_ms])[0]),
        write_recording(events, tmp_path / "in.parquet"),
    )
    cli("replay", "arrivals", recording, "--repo", BUNDLED_REPOSITORY, *start, "--out", tmp_path)
    replayed = read_jsonl(tmp_path / "predictions.jsonl")
    expected = [message for message in replayed if message["time"] < replayed[-1]["time"]]
    city.publish("destination", events)
    city.start_worker("arrivals", *start)
    actual = city.read_messages("destination.arrivals", len(replayed))
    actual.sort(key=lambda message: (message["time"], message["entity"]))
    assert expected
    assert_close(actual[: len(expected)], expected, tolerance=0.011)
