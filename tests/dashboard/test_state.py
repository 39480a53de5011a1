"""The aggregation, size bounds and k-anonymity of the dashboard state."""

import json
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cityahead.operators.events import HOUR_MS
from cityahead.operators.messages import parse_epoch_ms
from cityahead.operators.registry import JOB_NAMES, find_job
from cityahead.pipeline.dashboard import accuracy, scenes, timeseries
from cityahead.pipeline.dashboard.destinations import MIN_CARD_COUNT, AggregateRow
from cityahead.pipeline.dashboard.entity_list import EntityQuery, list_entities
from cityahead.pipeline.dashboard.state import OUTPUTS, JobState
from cityahead.pipeline.http.errors import RequestError
from tests.dashboard.messages import encode_forecast, format_hour, make_header


def create_job_state(job, max_bytes=None):
    return JobState(find_job(job), max_bytes)


def add_message(job_state, output, **message):
    job_state.add_messages(output, [json.dumps(message).encode()])


def add_trip(job_state, card, origin, destination):
    destinations = [{"station": destination, "p": 0.5}]
    add_message(
        job_state,
        "predictions",
        **make_header(card),
        origin=origin,
        destinations=destinations,
    )
    pattern = {"kind": "pattern", "label": "", "effect": 0.25, "origin": origin, "destination": destination}
    factors = [pattern | {"days": "workdays", "hour": 8, "trips": 3, "flip": False}]
    extras = {"prediction": "", "method": "", "patterns": 1, "patterns_to_flip": None}
    add_message(job_state, "explanations", **make_header(card), **extras, factors=factors)


def test_journey_is_shown_after_five_distinct_cards():
    job_state = create_job_state("destination")
    for card in [*"abcd"] * 10:
        add_trip(job_state, card, "Opera", "Central")
    assert job_state.view.list_origins().origins == {}
    with pytest.raises(RequestError, match="5 cards"):
        job_state.view.get_arrivals("Opera")
    add_trip(job_state, "e", "Opera", "Central")
    for card in "abcde":
        add_trip(job_state, card, "Airport", "Central")
    arrivals = job_state.view.get_arrivals("Opera")
    assert arrivals.destinations == [AggregateRow("Central", 41, 0.5)]
    assert arrivals.routes == [AggregateRow("Opera to Central", 41, 0.25)]
    assert arrivals.hours == [AggregateRow("Workdays at 08h", 41, 0.25)]


@given(st.lists(st.tuples(*map(st.sampled_from, ("abcdefgh", "XY", "XY"))), min_size=60, max_size=120))
def test_sum_changes_only_after_min_card_count_distinct_cards(trips):
    job_state, published_rows, pending_cards = create_job_state("destination"), {}, {}
    for card, origin, destination in trips:
        add_trip(job_state, card, origin, destination)
        pending_cards.setdefault(f"{origin} to {destination}", set()).add(card)
        for name in job_state.view.list_origins().origins:
            for row in job_state.view.get_arrivals(name).routes:
                if published_rows.get(row.label) != row:
                    assert len(pending_cards.pop(row.label)) >= MIN_CARD_COUNT
                    published_rows[row.label] = row
    assert all(len(cards) < MIN_CARD_COUNT for cards in pending_cards.values())


def add_score(job_state, hour, mae, version=1):
    span = {"start": format_hour(hour), "end": format_hour(hour + 1)}
    metrics = {"count": 50, "model": {"mae": mae}, "baseline": {"mae": 2}, "channel": "n", "horizon": 1}
    add_message(job_state, "scores", job="flow", version=version, **span, **metrics)


def test_long_run_fits_max_point_count_and_shows_an_error_increase():
    job_state = create_job_state("flow")
    for hour in range(2000):
        add_score(job_state, hour, mae=1 if hour < 1000 else 5)
    [version] = job_state.accuracy.get_scores("n")
    assert accuracy.MAX_POINT_COUNT / 2 <= len(version.points) <= accuracy.MAX_POINT_COUNT
    assert [version.points[0].model, version.points[-1].model] == [{"mae": 1}, {"mae": 5}]
    assert version.total == accuracy.Means(100_000, {"mae": 3}, {"mae": 2})


def test_error_ratio_uses_the_served_version_not_the_shadow():
    job_state = create_job_state("flow")
    job_state.add_messages("predictions", [encode_forecast("Opera", 0), encode_forecast("New", 0, version=0)])
    add_score(job_state, 0, mae=1)
    add_score(job_state, 0, mae=4, version=2)
    assert job_state.get_status().error_ratio == 0.5
    assert [entry.version for entry in job_state.accuracy.get_scores("n")] == [1, 2]


def test_entity_count_and_retained_bytes_are_bounded(monkeypatch):
    monkeypatch.setattr(timeseries, "MAX_ENTITIES", 3)
    job_state = create_job_state("flow", max_bytes=200_000)
    for hour in range(3000):
        job_state.add_messages(
            "predictions", [encode_forecast(name, hour) for name in ("Opera", f"Stop {hour}")]
        )
    page = list_entities(job_state.view, EntityQuery())
    assert [summary.entity for summary in page.entities] == ["Opera", "Stop 2998", "Stop 2999"]
    retained = [value for _, value in job_state.view.predictions.read_messages("Opera", 0, 2**60)]
    assert 50_000 < sum(map(len, retained)) < 110_000
    assert abs(parse_epoch_ms(job_state.get_status().retained_from) / HOUR_MS - (3000 - len(retained))) <= 1
    with pytest.raises(RequestError, match=f"retained span starts at {job_state.get_status().retained_from}"):
        job_state.view.find_prediction("Opera", None, datetime.fromisoformat(format_hour(5)))


def test_scene_count_is_bounded(monkeypatch):
    monkeypatch.setattr(scenes, "MAX_SCENE_COUNT", 2)
    job_state = create_job_state("motion")
    for scene in "ABCD":
        for hour, agents in enumerate(("ab", "bc")):
            for agent in agents:
                position = {"x": hour, "y": 0, "heading": 0, "modes": []}
                add_message(job_state, "predictions", **make_header(agent, hour), scene=scene, **position)
    assert [summary.scene for summary in job_state.view.list_scenes(slice(None)).scenes] == ["C", "D"]
    frame = job_state.view.build_frame("D", None)
    assert [(agent.entity, agent.x) for agent in frame.agents] == [("b", 1), ("c", 1)]


@pytest.mark.parametrize("job", JOB_NAMES)
def test_invalid_messages_are_counted_and_skipped(job):
    job_state, invalid_messages = create_job_state(job), [b"", b"\xff", b"[]", b"{}", b'{"cause": "card-7"}']
    for output in OUTPUTS:
        job_state.add_messages(output, invalid_messages)
    job_state.add_messages("predictions", [encode_forecast("Opera", 0, low={})])
    assert job_state.get_status().message_counts == {"unreadable": len(OUTPUTS) * len(invalid_messages) + 1}
    assert job_state.get_status().version is None
