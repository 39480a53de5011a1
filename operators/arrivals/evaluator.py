"""Keeps the trips in progress, issues their expected exits at each step, and scores those."""

from collections.abc import Iterator
from hashlib import blake2b

import msgspec
import numpy as np
import pyarrow as pa

from cityahead.operators.arrivals.adapter import unpack_distributions
from cityahead.operators.arrivals.expectation import Trip, compute_expectation
from cityahead.operators.arrivals.messages import NAME, Arrival
from cityahead.operators.arrivals.travel_times import OriginTrips
from cityahead.operators.arrivals.windows import StepStart
from cityahead.operators.columns import Messages, build_messages, build_row_lists
from cityahead.operators.destination.batches import TapInBatch, TapOutBatch
from cityahead.operators.evaluation import MetricSums
from cityahead.operators.events import DAY_MS, HOUR_MS, SECOND_MS, Array
from cityahead.operators.interfaces import Tensors
from cityahead.operators.local_steps import LocalSteps
from cityahead.operators.messages import format_rfc3339
from cityahead.operators.metadata import ModelMetadata, PackedArray
from cityahead.operators.state.object_store import ObjectStore
from cityahead.operators.state.store import StateManager

HORIZON_MS = HOUR_MS
MAX_TRAVEL_MS = 3 * HOUR_MS
"""A rider without an exit after this long is no longer expected."""


class Progress(msgspec.Struct):
    step: int | None = None
    """The newest step that has started."""
    version: int = 0
    stations: dict[str, int] = {}


class IssuedExits(msgspec.Struct):
    version: int
    exits: PackedArray
    """[(model, baseline), steps, stations]"""


class ArrivalEvaluator:
    """A trip's key is a digest, and a trip stays until a step starts after its exit."""

    def __init__(self, metadata: ModelMetadata, state: StateManager, store_name: str) -> None:
        step_ms = metadata.step_ms
        self._steps, self._step_count = LocalSteps(step_ms, metadata.timezone), -(-HORIZON_MS // step_ms)
        store = state.open_store(store_name)
        self._trips = ObjectStore(store, "trip", Trip, state.is_logged)
        self._history = ObjectStore(store, "origin", OriginTrips, state.is_logged)
        self._issued = ObjectStore(store, "issued", IssuedExits, state.is_logged)
        self._progress_store = ObjectStore(store, "progress", Progress, state.is_logged)
        self._progress = self._progress_store.values.get("", Progress())
        self._arrivals: list[pa.RecordBatch] = []

    def take_aggregates(self) -> Messages:
        """Return the messages since the previous call."""
        arrivals, self._arrivals = self._arrivals, []
        return pa.concat_batches(arrivals) if arrivals else []

    def discard_predictions(self) -> None:
        """Only a shadow version's are discarded, and this job runs none."""

    def store_predictions(
        self, metadata: ModelMetadata, samples: TapInBatch, outputs: Tensors, predictions: pa.RecordBatch
    ) -> None:
        names, probabilities = unpack_distributions(predictions)
        self._register_stations(samples.stations.take(samples.origins).to_pylist())
        self._progress.version, columns = metadata.version, self._register_stations(names)
        rows = np.zeros((len(samples), len(self._progress.stations)), "<f4")
        rows[:, columns] = probabilities
        for (key, trip), row in zip(_build_trips(samples), rows, strict=True):
            if key not in self._trips.values:
                trip.probabilities = row.tobytes()
                self._trips.put(key, trip)

    def join_labels(self, labels: TapOutBatch | StepStart) -> list[MetricSums]:
        if isinstance(labels, StepStart):
            return list(self._advance_to_step(labels.step))
        destinations = labels.entries.stations.take(labels.destinations).to_pylist()
        self._register_stations(list(filter(None, destinations)))
        for (key, trip), destination, exit_ms in zip(
            _build_trips(labels.entries), destinations, labels.times.tolist(), strict=True
        ):
            trip = self._trips.values.get(key, trip)
            if trip.exit_ms is None and destination:
                trip.destination, trip.exit_ms = destination, exit_ms
                self._trips.put(key, trip)
            elif trip.exit_ms is None:
                self._trips.pop(key)
        return []

    def _register_stations(self, names: list[str]) -> list[int]:
        stations = self._progress.stations
        indices = [stations.setdefault(name, len(stations)) for name in names]
        self._progress_store.put("", self._progress)
        return indices

    def _advance_to_step(self, step: int) -> Iterator[MetricSums]:
        """Start each step up to `step`. After a jump of a day in either direction, only `step` starts."""
        previous_step, day_steps = self._progress.step, DAY_MS // self._steps.step_ms
        if previous_step is None or abs(step - previous_step) > day_steps:
            previous_step = step - 1
        for next_step in range(previous_step + 1, step + 1):
            edges_ms = self._steps.get_start_times(next_step + np.arange(1 + self._step_count))
            yield from self._score_step(next_step - 1, self._finish_trips(int(edges_ms[0])))
            self._issue_exits(next_step, edges_ms)
            self._progress.step = next_step
        self._progress_store.put("", self._progress)

    def _finish_trips(self, time_ms: int) -> list[Trip]:
        """Learn and return the trips that ended before `time_ms`. Delete them, and those that will not."""
        finished = []
        for key, trip in sorted(self._trips.values.items()):
            if trip.exit_ms is not None and trip.exit_ms < time_ms:
                history = self._history.values.setdefault(trip.origin, OriginTrips())
                history.add_trip(trip.destination, trip.exit_ms - trip.entry_ms)
                finished.append(trip)
                self._trips.pop(key)
            elif not -DAY_MS < time_ms - trip.entry_ms < MAX_TRAVEL_MS:
                self._trips.pop(key)
        for origin in {trip.origin for trip in finished}:
            self._history.put(origin, self._history.values[origin])
        return finished

    def _issue_exits(self, step: int, edges_ms: Array) -> None:
        progress = self._progress
        trips = [
            t for _, t in sorted(self._trips.values.items()) if t.probabilities and t.entry_ms < edges_ms[0]
        ]
        if not trips:
            return
        expected = compute_expectation(trips, edges_ms, self._history.values, progress.stations)
        exits = np.stack([expected.exits, expected.baseline], dtype=np.float32)
        self._issued.put(str(step), IssuedExits(progress.version, PackedArray.from_array(exits)))
        names = list(progress.stations)
        if stations := sorted(expected.published_origins, key=names.__getitem__):
            origins = [expected.published_origins[station] for station in stations]
            messages = build_messages(
                Arrival,
                job=NAME,
                entity=pa.array(names).take(stations),
                time=format_rfc3339(edges_ms[:1])[0],
                version=progress.version,
                step=self._steps.step_ms // SECOND_MS,
                exits=build_row_lists(expected.exits.T[stations].round(2)),
                origins=pa.array(origins, pa.map_(pa.string(), pa.float64())),
            )
            self._arrivals.append(messages)

    def _score_step(self, step: int, finished: list[Trip]) -> Iterator[MetricSums]:
        """Score every known station, also the suppressed ones, on the exits of `finished` in `step`."""
        start_ms, stations = int(self._steps.get_start_times(np.array(step))), self._progress.stations
        trips = [trip for trip in finished if trip.probabilities and (trip.exit_ms or 0) >= start_ms]
        entries_ms = np.array([trip.entry_ms for trip in trips], np.int64)
        destinations = np.array([stations[trip.destination] for trip in trips], np.int64)
        for issue_step in sorted(map(int, self._issued.values)):
            issued, offset = self._issued.values[str(issue_step)], step - issue_step
            if not 0 <= offset < self._step_count - 1:
                self._issued.pop(str(issue_step))
            if 0 <= offset < self._step_count:
                was_travelling = entries_ms < self._steps.get_start_times(np.array(issue_step))
                errors = np.tile(
                    np.bincount(destinations[was_travelling], minlength=len(stations)), (2, 1)
                ).astype(float)
                expected = issued.exits.unpack()[:, offset]
                errors[:, : expected.shape[1]] -= expected
                model, baseline = (
                    {"mae": float(np.abs(row).sum()), "rmse": float(row @ row)} for row in errors
                )
                yield MetricSums(
                    issued.version, start_ms, len(stations), model, baseline, "exits", offset + 1
                )


def _build_trips(entries: TapInBatch) -> Iterator[tuple[str, Trip]]:
    origins = entries.stations.take(entries.origins).to_pylist()
    for card, time_ms, origin in zip(entries.keys.tolist(), entries.times.tolist(), origins, strict=True):
        yield blake2b(f"{time_ms}:{card}".encode(), digest_size=8).hexdigest(), Trip(origin, time_ms)
