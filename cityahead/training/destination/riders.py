"""Synthetic riders of other cities, from which the bundled model learns to predict at any stations.

A rider moves among a few locations, each with nearby stations, an hour of arrival and a length of stay.
Regularity, exploration and the drift of habits vary from rider to rider.
"""

import numpy as np

from cityahead.operators.events import DAY_MS, HOUR_MS, Array, EventBatch

STATION_COUNT = 160
LOCATION_COUNT = 14
"""Location 0 is home, and the last one is replaced at each exploration."""
NEARBY_STATION_COUNT = 3
TRIP_HOURS = 0.2
WEEK_HOURS = 7 * 24


class _Riders:
    """Arrays are [riders] or [riders, locations]. Times are hours since a Monday's local midnight."""

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        self._rng, self._rows, shape = rng, np.arange(count), (count, LOCATION_COUNT)
        self._stations = rng.integers(STATION_COUNT, size=shape)
        ranks = np.maximum(np.arange(LOCATION_COUNT), 1)
        self._log_weights = -rng.uniform(1.2, 3.5, (count, 1)) * np.log(ranks) + rng.normal(0, 0.5, shape)
        self._transition_biases = rng.normal(0, 1, (*shape, LOCATION_COUNT))
        self._weekday_biases = rng.normal(0, 1, (*shape, 7)) * rng.uniform(0, 1.2, (*shape, 1))
        self._weekday_biases[..., 5:] += rng.normal(0, 1.5, (*shape, 1))
        self._weekday_biases[:, 1, 5:] -= 2
        self._arrival_hours = rng.uniform(7, 21, shape)
        self._arrival_hours[:, 1] = rng.normal(8.5, 1.8, count)
        self._stay_hours = rng.lognormal(-0.3, 1.3, shape).clip(max=8)
        self._stay_hours[:, 1] = rng.uniform(3, 10, count)
        self._hour_spreads = rng.lognormal(0.2, 0.7, (count, 1)) * rng.lognormal(0, 0.4, shape)
        # One distribution over the nearby stations for departures, and a similar one for arrivals.
        nearby_biases = rng.normal(0, 1, (*shape, 1, NEARBY_STATION_COUNT))
        nearby_biases = nearby_biases + rng.normal(0, 0.3, (*shape, 2, NEARBY_STATION_COUNT))
        self._nearby_biases = nearby_biases * rng.uniform(2, 10, (count, 1, 1, 1))
        self._return_biases, self._home_biases = rng.normal(1.5, 1, count), rng.normal(1, 1, count)
        self._exploration_rates, self._round_trip_rates = rng.beta(1, 14, count), rng.beta(0.4, 14, count)
        self._drift_rates, self._recorded_rates = rng.uniform(0, 1, count), rng.beta(2, 1.3, count)
        self._daily_rates = rng.beta(2, 1.5, count).clip(min=0.1)
        self._locations, self._previous_locations = np.zeros((2, count), np.int64)
        self._hours = rng.uniform(0, WEEK_HOURS, count)

    def simulate_trip(self) -> tuple[Array, Array, Array, Array]:
        """Return each rider's next trip: its hour, origin and destination, and whether it is recorded."""
        rng, count = self._rng, len(self._rows)
        self._drift_habits()
        self._hours = self._sample_departure_hours()
        targets = self._sample_targets()
        origins, destinations = self._sample_stations(self._locations, 0), self._sample_stations(targets, 1)
        is_round_trip = rng.random(count) < self._round_trip_rates
        self._previous_locations = np.where(is_round_trip, self._previous_locations, self._locations)
        self._locations = np.where(is_round_trip, self._locations, targets)
        is_recorded = rng.random(count) < self._recorded_rates
        return self._hours, origins, np.where(is_round_trip, origins, destinations), is_recorded

    def _drift_habits(self) -> None:
        rng, rates, shape = self._rng, self._drift_rates[:, None], self._stations.shape
        self._log_weights[:, 1:] += rng.normal(0, 0.15, shape)[:, 1:] * rates
        self._nearby_biases += rng.normal(0, 0.4, (*shape, 1, NEARBY_STATION_COUNT)) * rates[..., None, None]
        has_moved = rng.random(shape) < 0.006 * rates
        has_moved[:, -1] = self._locations != LOCATION_COUNT - 1
        self._stations[has_moved] = rng.integers(STATION_COUNT, size=has_moved.sum())

    def _sample_departure_hours(self) -> Array:
        """A rider leaves home for some location's hour, and any other location after its length of stay."""
        rng, rows, count = self._rng, self._rows, len(self._rows)
        spreads = self._hour_spreads[rows, self._locations]
        stays = self._stay_hours[rows, self._locations] * rng.lognormal(0, 0.25 * np.sqrt(spreads))
        purposes = self._sample_indices(self._log_weights[:, 1:]) + 1
        hours = rng.normal(self._arrival_hours[rows, purposes], self._hour_spreads[rows, purposes]).clip(
            5, 23
        )
        days = self._hours // 24
        is_same_day = (days * 24 + hours > self._hours + 0.5) & (rng.random(count) < 0.7)
        days += ~is_same_day * rng.geometric(self._daily_rates)
        days += 2 * ((days % 7 >= 5) & ~is_same_day & (rng.random(count) < 0.55))
        stay_end_hours = self._hours + TRIP_HOURS + 0.01 + stays
        departure_hours: Array = np.where(self._locations == 0, days * 24 + hours, stay_end_hours)
        return departure_hours

    def _sample_targets(self) -> Array:
        rng, rows, hours = self._rng, self._rows, self._hours % 24
        weekdays = (self._hours // 24 % 7).astype(np.int64)
        deviations = (hours[:, None] - self._arrival_hours) / self._hour_spreads
        logits = (
            self._log_weights + self._weekday_biases[rows, :, weekdays] - 1.5 * np.log1p(deviations**2 / 2)
        )
        logits[:, 0] = self._home_biases - 3 + (hours - 6) % 24 / 5
        logits += self._transition_biases[rows, self._locations]
        logits[rows, self._previous_locations] += self._return_biases * (self._locations > 1)
        logits[rows, self._locations] = logits[:, -1] = -np.inf
        is_exploring = rng.random(len(rows)) < self._exploration_rates
        return np.where(is_exploring, LOCATION_COUNT - 1, self._sample_indices(logits))

    def _sample_stations(self, locations: Array, side: int) -> Array:
        offsets = self._sample_indices(self._nearby_biases[self._rows, locations, side])
        stations: Array = (self._stations[self._rows, locations] + offsets) % STATION_COUNT
        return stations

    def _sample_indices(self, logits: Array) -> Array:
        """Return one column per row, drawn from the softmax of `logits`."""
        indices: Array = (logits + self._rng.gumbel(size=logits.shape)).argmax(1)
        return indices


def simulate_other_riders(rider_count: int, trip_count: int, end_ms: int) -> EventBatch:
    """Return the taps of riders who make `trip_count` trips, not all recorded, before `end_ms`.

    Half of the riders live in another time zone than the model's.
    """
    rng = np.random.default_rng(0)
    riders = _Riders(rider_count, rng)
    trips = [riders.simulate_trip() for _ in range(trip_count)]
    hours, origins, destinations, is_recorded = map(np.array, zip(*trips, strict=True))
    hours += rng.integers(-12, 13, rider_count) * (rng.random(rider_count) < 0.5)
    last_monday_ms = end_ms - (end_ms // DAY_MS + 3) % 7 * DAY_MS - end_ms % DAY_MS
    hours -= np.ceil(hours[-1] / WEEK_HOURS) * WEEK_HOURS
    entry_times = last_monday_ms + (hours[is_recorded] * HOUR_MS).astype(np.int64)
    cards = np.array([f"other{index}" for index in range(rider_count)], object)[is_recorded.nonzero()[1]]
    names = np.array([f"Other {index}" for index in range(STATION_COUNT)], object)
    return EventBatch.from_columns(
        card=np.tile(cards, 2),
        time=np.concatenate([entry_times, entry_times + int(TRIP_HOURS * HOUR_MS)]),
        station=names[np.concatenate([origins[is_recorded], destinations[is_recorded]])],
        action=np.repeat(np.array(["enter", "exit"], object), len(cards)),
    )
