import numpy as np
import pytest

from cityahead.operators.arrivals.expectation import Trip, compute_expectation
from cityahead.operators.arrivals.travel_times import OriginTrips
from cityahead.operators.events import MINUTE_MS

STATIONS = {"near": 0, "far": 1, "rare": 2}
EDGES_MS = 15 * MINUTE_MS * np.arange(5)


def make_history():
    """From `home`, three in four trips go to `near` in 7 minutes, and the others to `far` in 37."""
    history = OriginTrips()
    for jitter_ms in range(-30_000, 30_000, 200):
        for destination, minutes in [("near", 7)] * 3 + [("far", 37)]:
            history.add_trip(destination, minutes * MINUTE_MS + jitter_ms)
    return {"home": history}


def make_trips(rider_count, probabilities, elapsed_minutes=0, origin="home"):
    return [Trip(origin, -elapsed_minutes * MINUTE_MS, np.float32(probabilities).tobytes())] * rider_count


def test_exits_are_the_distributions_spread_over_the_learned_travel_times():
    expected = compute_expectation(make_trips(10, [0.2, 0.8]), EDGES_MS, make_history(), STATIONS)
    assert pytest.approx(np.array([[2, 0, 0, 0], [0, 0, 8, 0]]), abs=0.1) == expected.exits[:, :2].T
    assert expected.baseline.sum(0) == pytest.approx([7.5, 2.5, 0], abs=0.05)
    assert expected.published_origins == {
        0: {"home": pytest.approx(2, abs=0.02)},
        1: {"home": pytest.approx(8, abs=0.02)},
    }


def test_rider_who_outlasts_the_short_trip_is_expected_at_the_far_station():
    expected = compute_expectation(make_trips(1, [0.9, 0.1], 27), EDGES_MS, make_history(), STATIONS)
    assert expected.exits[0] == pytest.approx([0, 1, 0], abs=0.02)


def test_rider_without_a_named_destination_follows_the_shares_of_the_origin():
    expected = compute_expectation(make_trips(1, [0]), EDGES_MS, make_history(), STATIONS)
    assert expected.exits.sum(0) == pytest.approx([0.75, 0.25, 0], abs=0.01)


def test_totals_that_rest_on_fewer_than_five_cards_are_suppressed():
    trips = make_trips(4, [0.5, 0.5]) + make_trips(1, [1, 0, 0], origin="other")
    trips += make_trips(20, [0, 0.001, 0.999], origin="third")
    origins = compute_expectation(trips, EDGES_MS, make_history(), STATIONS).published_origins
    assert {station: list(totals) for station, totals in origins.items()} == {0: [], 2: ["third"]}
