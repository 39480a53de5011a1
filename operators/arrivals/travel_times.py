"""Travel times by origin and destination, as log-logistic distributions that each trip updates."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from cityahead.operators.events import MINUTE_MS, SECOND_MS, Array

PRIOR_MEAN, PRIOR_VARIANCE = math.log(15 * MINUTE_MS), 0.5
"""Of the logarithm of a duration in milliseconds."""
MEAN_PRIOR_COUNT, VARIANCE_PRIOR_COUNT = 0.5, 2
"""How many trips a prior is worth."""
MAX_COUNT = 500
"""Past this many trips, older ones lose weight."""


class Moments(msgspec.Struct, array_like=True):
    """Of the logarithms of trip durations."""

    count: int = 0
    mean: float = 0
    variance: float = 0

    def add_value(self, value: float) -> None:
        self.count += 1
        weight, difference = 1 / min(self.count, MAX_COUNT), value - self.mean
        self.mean += weight * difference
        self.variance = (1 - weight) * (self.variance + weight * difference**2)


class TravelTimes(NamedTuple):
    """[destinations] arrays for one origin."""

    trip_counts: Array
    means: Array
    variances: Array

    def compute_survival(self, elapsed_ms: Array) -> Array:
        """Return [..., destinations]: the probability that a trip lasts longer than `elapsed_ms` [...]."""
        scales = np.sqrt(3 * self.variances) / np.pi
        scores = (np.log(np.maximum(elapsed_ms, SECOND_MS))[..., None] - self.means) / scales
        return np.asarray(1 / (1 + np.exp(scores.clip(max=80))))


class OriginTrips(msgspec.Struct):
    """The finished trips from one station."""

    total: Moments = msgspec.field(default_factory=Moments)
    by_destination: dict[str, Moments] = {}

    def add_trip(self, destination: str, duration_ms: int) -> None:
        for moments in (self.total, self.by_destination.setdefault(destination, Moments())):
            moments.add_value(math.log(max(duration_ms, SECOND_MS)))

    def estimate_times(self, station_indices: Mapping[str, int]) -> TravelTimes:
        """A pair with few trips is near its origin's distribution, and an origin with few near the prior."""
        columns = np.zeros((3, len(station_indices)))
        columns.T[[station_indices[name] for name in self.by_destination]] = np.reshape(
            list(map(msgspec.structs.astuple, self.by_destination.values())), (-1, 3)
        )
        origin = _shrink_moments(np.array(msgspec.structs.astuple(self.total)), PRIOR_MEAN, PRIOR_VARIANCE)
        return TravelTimes(columns[0], *_shrink_moments(columns, *origin))


def _shrink_moments(
    moments: Array, prior_mean: Array | float, prior_variance: Array | float
) -> tuple[Array, Array]:
    count, mean, variance = moments
    return (
        (count * mean + MEAN_PRIOR_COUNT * prior_mean) / (count + MEAN_PRIOR_COUNT),
        (count * variance + VARIANCE_PRIOR_COUNT * prior_variance) / (count + VARIANCE_PRIOR_COUNT),
    )
