"""Sums the travelling riders' distributions over destinations and times into expected exits."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from cityahead.operators.arrivals.travel_times import OriginTrips
from cityahead.operators.events import Array

MIN_CARD_COUNT = 5
MIN_CONTRIBUTION = 0.01
"""A total rests on a card that adds at least this many expected exits to it."""
SHARE_PRIOR_COUNT = 0.01
MAX_CHUNK_CELLS = 1 << 20


class Trip(msgspec.Struct, array_like=True):
    origin: str
    entry_ms: int
    probabilities: bytes = b""
    """float32, by station index. Empty if the entry was not predicted."""
    destination: str = ""
    exit_ms: int | None = None


class Expectation(NamedTuple):
    exits: Array
    """[steps, stations]"""
    baseline: Array
    """The same with the shares of each origin's earlier trips in place of the riders' distributions."""
    published_origins: dict[int, dict[str, float]]
    """For each station whose total may be published, the totals by origin that may be too."""


def compute_expectation(
    trips: Sequence[Trip], edges_ms: Array, history: Mapping[str, OriginTrips], stations: Mapping[str, int]
) -> Expectation:
    """Return the exits between consecutive `edges_ms` of `trips`, which are unfinished at the first edge."""
    exits, baseline = np.zeros((2, len(edges_ms) - 1, len(stations)))
    card_counts, origins = np.zeros(len(stations), np.int64), defaultdict[int, dict[str, float]](dict)
    trips_by_origin = defaultdict(list)
    for trip in trips:
        trips_by_origin[trip.origin].append(trip)
    for origin, origin_trips in sorted(trips_by_origin.items()):
        times = history.get(origin, OriginTrips()).estimate_times(stations)
        shares = (times.trip_counts + SHARE_PRIOR_COUNT) / (times.trip_counts + SHARE_PRIOR_COUNT).sum()
        totals, origin_card_counts = np.zeros(len(stations)), np.zeros_like(card_counts)
        for entries_ms, probabilities in _stack_trips(origin_trips, len(stations), len(edges_ms)):
            survival = times.compute_survival(edges_ms - entries_ms[:, None])
            # The probability that the model gives to no named station follows the origin's shares.
            unassigned = np.maximum(1 - probabilities.sum(1, keepdims=True), 0)
            rider_exits = _condition_on_travelling(probabilities + unassigned * shares, survival)
            exits += rider_exits.sum(0)
            baseline += _condition_on_travelling(shares, survival).sum(0)
            totals += rider_exits.sum((0, 1))
            origin_card_counts += (rider_exits.sum(1) >= MIN_CONTRIBUTION).sum(0)
        card_counts += origin_card_counts
        for station in np.flatnonzero(origin_card_counts >= MIN_CARD_COUNT).tolist():
            origins[station][origin] = round(float(totals[station]), 2)
    published = np.flatnonzero(card_counts >= MIN_CARD_COUNT).tolist()
    return Expectation(exits, baseline, {station: origins[station] for station in published})


def _stack_trips(trips: Sequence[Trip], station_count: int, edge_count: int) -> Iterator[tuple[Array, Array]]:
    """Yield chunks of entry times [riders] and probabilities [riders, stations]."""
    size = max(1, MAX_CHUNK_CELLS // (station_count * edge_count))
    for start in range(0, len(trips), size):
        chunk = trips[start : start + size]
        rows = b"".join(trip.probabilities.ljust(4 * station_count, b"\0") for trip in chunk)
        yield np.array([trip.entry_ms for trip in chunk]), np.frombuffer(rows, "<f4").reshape(len(chunk), -1)


def _condition_on_travelling(weights: Array, survival: Array) -> Array:
    """Return [riders, steps, stations] exit probabilities, given `survival` [riders, edges, stations].

    A rider who has not left yet is less likely to be bound for a nearby station.
    """
    masses = weights[..., None, :] * survival
    return np.asarray(-np.diff(masses, axis=1) / np.maximum(masses[:, :1].sum(-1, keepdims=True), 1e-300))
