"""The training task of the destination network: every completed trip is a sample."""

import math
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from cityahead.errors import CityaheadError
from cityahead.operators.destination.adapter import IS_SIMULATED, DestinationAdapter
from cityahead.operators.destination.batches import TapIn, TapInBatch, TapOutBatch
from cityahead.operators.destination.card_store import MAX_TRIPS, TRIP, TRIP_DTYPE
from cityahead.operators.destination.evaluator import compute_baseline_ranks, compute_hits
from cityahead.operators.destination.settings import Settings
from cityahead.operators.destination.windows import CardWindows
from cityahead.operators.events import HOUR_MS, SECOND_MS, Array, EventBatch
from cityahead.operators.interfaces import Options, Tensors
from cityahead.operators.messages import format_rfc3339
from cityahead.operators.metadata import ModelMetadata
from cityahead.operators.state.store import StateManager
from cityahead.training.destination.network import DestinationNetwork, compute_log_likelihood
from cityahead.training.destination.riders import simulate_other_riders
from cityahead.training.task import Batch, TrainingConfig, TrainingSchedule, TrainingTask

BATCH_SIZE = 256
MIN_TRAINING_TRIPS = 20
MAX_TRAINING_TRIPS = 2_000_000
MAX_VALIDATION_TRIPS = 40_000
VALIDATION_FRACTION = 0.06
OTHER_RIDER_COUNT, TRIPS_PER_OTHER_RIDER = 1100, 240


def collect_trips(events: EventBatch, metadata: ModelMetadata) -> TapOutBatch:
    """Return the completed trips of `events`, sampled down to about `MAX_TRAINING_TRIPS`."""
    rng, sample_rate = np.random.default_rng(0), 2 * MAX_TRAINING_TRIPS / len(events)
    # Histories are most of the memory. A bytearray grows in place, where concatenation would hold them twice.
    batches, history_bytes = [], bytearray()
    for output in CardWindows(metadata, StateManager(is_logged=False), Options()).process_batch(events):
        if labels := output.labels:
            trips = labels.take(
                np.flatnonzero((labels.destinations > 0) & (rng.random(len(labels)) < sample_rate))
            )
            history_bytes += trips.entries.histories.tobytes()
            batches.append(replace(trips, entries=replace(trips.entries, histories=np.empty(0))))
    if (trip_count := sum(map(len, batches))) < MIN_TRAINING_TRIPS:
        raise CityaheadError(
            f"the recording has {trip_count} trips (an enter, then an exit); "
            f"training needs {MIN_TRAINING_TRIPS}"
        )
    trips, histories = TapOutBatch.concatenate(batches), np.frombuffer(history_bytes, TRIP_DTYPE)
    return replace(trips, entries=replace(trips.entries, histories=histories.reshape(-1, MAX_TRIPS)))


class DestinationTask(TrainingTask):
    outputs = ("attention", "evidence")

    def __init__(self, request: TrainingConfig) -> None:
        if request.events is None:
            raise CityaheadError("training the destination model needs a recording")
        settings = request.metadata.convert_settings(Settings)
        events, facts = request.events, {}
        if request.is_simulated:
            others = simulate_other_riders(OTHER_RIDER_COUNT, TRIPS_PER_OTHER_RIDER, int(events["time"][-1]))
            events, facts = EventBatch.concatenate([events, others]).sort_by_time(), {IS_SIMULATED: True}
        self._trips = collect_trips(events, request.metadata)
        entry_times = self._trips.entries.times
        split_time = request.validate_from or int(np.quantile(entry_times, 1 - VALIDATION_FRACTION))
        self._training_rows = np.flatnonzero(entry_times < split_time)
        later_rows = np.flatnonzero(entry_times >= split_time)
        if not len(self._training_rows) or not len(later_rows):
            raise CityaheadError("--validate-from must have trips both before and after it")
        self._validation_rows = later_rows[:: math.ceil(len(later_rows) / MAX_VALIDATION_TRIPS)]
        initial_stations = request.init_metadata.stations if request.init_metadata else []
        new_stations = set(request.events["station"]) - set(initial_stations)
        stations = [*initial_stations, *sorted(new_stations)]
        self.metadata = msgspec.structs.replace(
            request.metadata, stations=stations, facts=facts, validated_from=format_rfc3339([split_time])[0]
        )
        self._adapter = DestinationAdapter(self.metadata, Options())
        self.network = self._network = DestinationNetwork(len(stations), settings)
        if request.init:
            self._load_initial_weights(load_file(request.init / "weights.safetensors"))
        steps = max(200, int(settings.epochs * len(self._training_rows) / BATCH_SIZE))
        self.schedule = TrainingSchedule(steps, minutes=13, learning_rate=8e-3, weight_decay=0.02)

    def _load_initial_weights(self, weights: dict[str, Tensor]) -> None:
        """Rows of stations that `weights` lacks keep their random initialisation."""
        parameters = self.network.state_dict()
        if parameters.keys() != weights.keys() or any(
            parameters[name].shape[1:] != weight.shape[1:] for name, weight in weights.items()
        ):
            raise CityaheadError("--init has another preset or width than these settings")
        for name, weight in weights.items():
            parameters[name][: len(weight)] = weight

    def _build_targets(self, trips: TapOutBatch) -> Array:
        return self._adapter.stations.map_stations(trips.entries.stations)[0].take(trips.destinations)

    def batches(self, rng: np.random.Generator) -> Iterator[Tensors]:
        while True:
            order = rng.permutation(self._training_rows)
            for rows in np.array_split(order, max(1, len(order) // BATCH_SIZE)):
                trips = self._trips.take(rows)
                yield {**self._adapter.build_inputs(trips.entries), "target": self._build_targets(trips)}

    def loss(self, batch: Batch) -> Tensor:
        targets = batch.pop("target")
        attention, evidence = self.network(**batch)
        return -compute_log_likelihood(
            batch, attention, evidence, targets, self._network.has_copy_head
        ).mean()

    def _generate_validation_batches(self) -> Iterator[TapOutBatch]:
        for start in range(0, len(self._validation_rows), BATCH_SIZE):
            yield self._trips.take(self._validation_rows[start : start + BATCH_SIZE])

    def validate(self) -> dict[str, float]:
        ranks, likelihoods = [], []
        for trips in self._generate_validation_batches():
            inputs = self._adapter.build_inputs(trips.entries)
            probabilities = self._adapter.build_mixture(inputs, self.infer(inputs)).compute_probabilities()
            targets = self._build_targets(trips)
            probabilities = np.pad(probabilities, ((0, 0), (0, targets.max())))  # For stations of no window.
            likelihoods.append(probabilities[np.arange(len(trips)), targets])
            ranks.append((probabilities > likelihoods[-1][:, None]).sum(1))
        return {"loss": float(-np.log(np.concatenate(likelihoods) + 1e-9).mean()), **_compute_accuracy(ranks)}

    def finish(self) -> None:
        ranks = [compute_baseline_ranks(trips) for trips in self._generate_validation_batches()]
        self.metadata.baseline = _compute_accuracy(ranks)

    def samples(self) -> tuple[Tensors, Tensors]:
        rng, now_s, stations = np.random.default_rng(0), 1_800_000_000, self._trips.entries.stations

        def make_synthetic_sample(trip_count: int) -> TapIn:
            endpoints = rng.integers(1, len(stations), (trip_count, 2)).tolist()
            trips = (
                TRIP.pack(now_s - (trip_count - i) * 7 * 3607, *pair) for i, pair in enumerate(endpoints)
            )
            return TapIn("", now_s * SECOND_MS + HOUR_MS, 1, b"".join(trips))

        export_inputs, probe_inputs = (
            self._adapter.build_inputs(
                TapInBatch.from_rows(list(map(make_synthetic_sample, counts)), stations)
            )
            for counts in ((3, MAX_TRIPS), (0, 9, MAX_TRIPS))
        )
        return export_inputs, probe_inputs


def _compute_accuracy(ranks: list[Array]) -> dict[str, float]:
    return {name: float(hits.mean()) for name, hits in compute_hits(np.concatenate(ranks)).items()}


TASK = DestinationTask
